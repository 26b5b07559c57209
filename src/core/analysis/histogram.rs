//! A histogram of request latencies, with the same buckets as Envoy is configured to use.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The exclusive upper edge of each bucket. Envoy records a latency with two significant digits, so
/// no edge has more than two.
const EDGES_MS: [u32; 74] = [
    1,
    2,
    3,
    4,
    5,
    6,
    7,
    8,
    10,
    12,
    14,
    16,
    18,
    20,
    23,
    26,
    30,
    35,
    40,
    45,
    50,
    57,
    65,
    75,
    87,
    100,
    120,
    140,
    160,
    180,
    200,
    230,
    260,
    300,
    350,
    400,
    450,
    500,
    570,
    650,
    750,
    870,
    1_000,
    1_200,
    1_400,
    1_600,
    1_800,
    2_000,
    2_300,
    2_600,
    3_000,
    3_500,
    4_000,
    4_500,
    5_000,
    6_000,
    7_000,
    8_500,
    10_000,
    12_000,
    14_000,
    17_000,
    20_000,
    24_000,
    29_000,
    35_000,
    42_000,
    50_000,
    60_000,
    75_000,
    100_000,
    150_000,
    300_000,
    MAX_LATENCY_MS,
];

/// The edge of the last bucket, which also counts every longer latency.
pub(super) const MAX_LATENCY_MS: u32 = 3_600_000;

/// The bucket bounds for Envoy's bootstrap configuration.
///
/// Each is just under one of our edges. Envoy records 100 to 109 ms as one value, and a bound of
/// 100 would count all of those as within it. A bound of 99.5 counts exactly those under 100.
pub const LATENCY_BUCKETS_MS: &[f64] = &{
    let mut bounds = [0.0; EDGES_MS.len()];
    let mut index = 0;
    while index < bounds.len() {
        bounds[index] = EDGES_MS[index] as f64 - 0.5;
        index += 1;
    }
    bounds
};

/// The number of requests in each bucket, by the bucket's upper edge. The requests in a bucket are
/// taken to be spread evenly over it. It is serialized as `[edge, count]` pairs, without the empty
/// buckets.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<(u32, u64)>", into = "Vec<(u32, u64)>")]
pub struct Histogram(BTreeMap<u32, u64>);

impl Histogram {
    /// Adds `count` requests that each took `millis`.
    pub fn record(&mut self, millis: f64, count: u64) {
        if count > 0 {
            let total = self.0.entry(first_edge(|edge| edge > millis)).or_default();
            *total = total.saturating_add(count);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The number of requests in all buckets.
    pub fn count(&self) -> u64 {
        self.0
            .values()
            .fold(0, |sum, count| sum.saturating_add(*count))
    }

    /// The latency in milliseconds that this fraction of the requests stayed within, such as the
    /// p95 for 0.95. `None` if there were no requests.
    pub fn quantile(&self, fraction: f64) -> Option<f64> {
        let mut rank = fraction * self.count() as f64;
        for (start, end, count) in self.buckets() {
            if rank <= count {
                return Some(start + (end - start) * rank / count);
            }
            rank -= count;
        }
        self.0.keys().next_back().map(|edge| f64::from(*edge))
    }

    /// An estimate of how many requests took longer than `millis`. A bucket that contains `millis`
    /// counts in proportion.
    pub(super) fn slower_than(&self, millis: f64) -> f64 {
        self.buckets()
            .map(|(start, end, count)| count * ((end - millis) / (end - start)).clamp(0.0, 1.0))
            .sum()
    }

    pub(super) fn plus(&self, other: &Self) -> Self {
        self.0
            .iter()
            .chain(&other.0)
            .map(|(edge, count)| (*edge, *count))
            .collect::<Vec<_>>()
            .into()
    }

    /// What was added since `earlier`, or `None` if any bucket has shrunk.
    pub(super) fn growth_from(&self, earlier: &Self) -> Option<Self> {
        let mut growth = self.0.clone();
        for (edge, count) in &earlier.0 {
            let later = growth.get_mut(edge)?;
            *later = later.checked_sub(*count)?;
        }
        growth.retain(|_, count| *count > 0);
        Some(Self(growth))
    }

    /// The lower edge, the upper edge and the count of each bucket that is not empty.
    fn buckets(&self) -> impl Iterator<Item = (f64, f64, f64)> {
        self.0.iter().map(|(end, count)| {
            let before = EDGES_MS.partition_point(|edge| edge < end).checked_sub(1);
            let start = before
                .and_then(|index| EDGES_MS.get(index))
                .copied()
                .unwrap_or(0);
            (f64::from(start), f64::from(*end), *count as f64)
        })
    }
}

/// The nearest bucket edge at or above `millis`. A threshold is rounded up like this so that a
/// request which was faster than it cannot appear slower, through being spread over its bucket.
pub(super) fn round_up(millis: f64) -> f64 {
    f64::from(first_edge(|edge| edge >= millis))
}

/// The lowest edge that satisfies the predicate, or the last edge if none does.
fn first_edge(is_far_enough: impl Fn(f64) -> bool) -> u32 {
    let index = EDGES_MS.partition_point(|edge| !is_far_enough(f64::from(*edge)));
    EDGES_MS.get(index).copied().unwrap_or(MAX_LATENCY_MS)
}

impl From<Vec<(u32, u64)>> for Histogram {
    fn from(pairs: Vec<(u32, u64)>) -> Self {
        let mut histogram = Self::default();
        for (edge, count) in pairs {
            histogram.record(f64::from(edge) - 0.5, count);
        }
        histogram
    }
}

impl From<Histogram> for Vec<(u32, u64)> {
    fn from(histogram: Histogram) -> Self {
        histogram.0.into_iter().collect()
    }
}
