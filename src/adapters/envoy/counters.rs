//! Reads each revision's requests, errors and latencies from Envoy's stats.
//!
//! A cluster's own stats miss gRPC trailers and answers that break off, and count some requests twice. So
//! the listeners have stats loggers (`envoy.access_loggers.stats`), which count a request once, when it ends:
//!
//! - `cutover.requests.entry.entry_KEY.outcome.STATUS_ATTEMPTS_GRPC_FLAGS`, a counter;
//! - `cutover.latency.entry.entry_KEY`, a histogram of the time to the start of the answer;
//! - `cutover.pipelines.outcome.PIPELINE/STEP:RESULT`, a counter.
//!
//! Envoy evicts the first two once they are idle, so those of a revision that has gone do not pile up.
//!
//! Mirrored requests pass no logger. They are the only ones that Envoy calls internal, as long as no listener
//! has an `internal_address_config`, and come from `cluster.entry_KEY.internal.*`.

use std::collections::BTreeMap;

use bytes::Bytes;
use cutover_core::{
    analysis::{Counts, Histogram, Reading},
    xds::FAILOVER_STAT_PREFIX,
};
use serde::Deserialize;

pub const PIPELINES_QUERY: &str =
    "/stats?usedonly&format=json&type=Counters&filter=%5Ecutover.pipelines";

/// Keeps a filter well within what Envoy's regex engine accepts.
const KEYS_PER_QUERY: usize = 32;

/// Envoy's response flags for an upstream that is missing, full, too slow or cut off.
const UPSTREAM_FAULTS: &[&str] = &["UH", "UF", "UO", "URX", "UT", "UC", "UR", "UPE", "LR"];

/// UNKNOWN, DEADLINE_EXCEEDED, UNIMPLEMENTED, INTERNAL, UNAVAILABLE and DATA_LOSS.
const GRPC_SERVER_FAULTS: &[&str] = &["2", "4", "12", "13", "14", "15"];

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read Envoy's request stats")]
    Json(#[from] serde_json::Error),
    #[error("cannot read the outcome in the name of Envoy's stat {0:?}")]
    Outcome(String),
}

/// The admin paths to GET for the revisions with these keys, each of which is `[a-z0-9]+`.
pub fn queries(keys: &[&str]) -> Vec<String> {
    let mut keys = keys.to_vec();
    // A key that two queries asked for would be counted twice.
    keys.sort_unstable();
    keys.dedup();
    let paths = keys.chunks(KEYS_PER_QUERY).flat_map(|keys| {
        let entry = format!("{FAILOVER_STAT_PREFIX}(?:{})", keys.join("|"));
        let counters = format!(
            r"^(?:cutover\.requests\.entry|cluster)\.{entry}\.(?:outcome\.|internal\.upstream_rq_(?:completed|5xx)$)"
        );
        let histograms = format!(r"^cutover\.latency\.entry\.{entry}$");
        [("Counters", counters), ("Histograms&histogram_buckets=cumulative", histograms)]
    });
    paths
        .map(|(kind, filter)| {
            let filter = String::from_iter(url::form_urlencoded::byte_serialize(filter.as_bytes()));
            // Not `usedonly`: that hides a stat which is marked for eviction, though it may yet go on.
            format!("/stats?format=json&type={kind}&filter={filter}")
        })
        .collect()
}

/// Readings by key, from the answers to [`queries`]. A revision with no requests yet is left out.
pub fn parse(bodies: &[Bytes]) -> Result<BTreeMap<String, Reading>, Error> {
    let mut by_key = BTreeMap::<String, Reading>::new();
    let mut add = |entry: &str, stat: &str, counts: Counts| {
        if let Some(key) = entry.strip_prefix(FAILOVER_STAT_PREFIX) {
            by_key
                .entry(key.to_owned())
                .or_default()
                .insert(stat, counts);
        }
    };
    for body in bodies {
        for stat in serde_json::from_slice::<Stats>(body)?.stats {
            match stat {
                Stat::Counter { name, value } => {
                    if let Some((entry, stat, counts)) = read_counter(&name, value)? {
                        add(entry, stat, counts);
                    }
                }
                Stat::Histograms { histograms } => {
                    for Latencies { name, buckets } in histograms {
                        if let Some(entry) = name.strip_prefix("cutover.latency.entry.") {
                            let latency = read_buckets(&buckets);
                            add(
                                entry,
                                "latency",
                                Counts {
                                    latency,
                                    ..Counts::default()
                                },
                            );
                        }
                    }
                }
            }
        }
    }
    Ok(by_key)
}

/// Cumulative counts by a pipeline's outcome, from the answer to [`PIPELINES_QUERY`].
pub fn parse_pipelines(body: &[u8]) -> Result<BTreeMap<String, u64>, Error> {
    let count = |stat| match stat {
        Stat::Counter { name, value } => Some((
            name.strip_prefix("cutover.pipelines.outcome.")?.to_owned(),
            value,
        )),
        Stat::Histograms { .. } => None,
    };
    Ok(serde_json::from_slice::<Stats>(body)?
        .stats
        .into_iter()
        .filter_map(count)
        .collect())
}

#[derive(Deserialize)]
struct Stats {
    stats: Vec<Stat>,
}

#[derive(Deserialize)]
#[serde(
    untagged,
    expecting = "expected a counter, or histograms with cumulative buckets"
)]
enum Stat {
    Counter { name: String, value: u64 },
    Histograms { histograms: Vec<Latencies> },
}

#[derive(Deserialize)]
struct Latencies {
    name: String,
    buckets: Vec<Bucket>,
}

#[derive(Deserialize)]
struct Bucket {
    upper_bound: f64,
    /// Since the histogram was made, and with all lower buckets.
    cumulative: u64,
}

/// The entry cluster that a counter is about, the end of its name, and what it adds to that cluster's counts.
fn read_counter(name: &str, value: u64) -> Result<Option<(&str, &str, Counts)>, Error> {
    let (entry, stat, requests, errors) = match name.split('.').collect::<Vec<_>>()[..] {
        ["cutover", "requests", "entry", entry, "outcome", outcome] => {
            match Outcome::read(outcome).ok_or_else(|| Error::Outcome(name.to_owned()))? {
                Outcome::NeverSent => return Ok(None),
                Outcome::Answered => (entry, outcome, value, 0),
                Outcome::Failed => (entry, outcome, value, value),
            }
        }
        ["cluster", entry, "internal", stat @ "upstream_rq_completed"] => (entry, stat, value, 0),
        ["cluster", entry, "internal", stat @ "upstream_rq_5xx"] => (entry, stat, 0, value),
        _ => return Ok(None),
    };
    Ok(Some((
        entry,
        stat,
        Counts {
            requests,
            errors,
            ..Counts::default()
        },
    )))
}

fn read_buckets(buckets: &[Bucket]) -> Histogram {
    let mut histogram = Histogram::default();
    let mut below = 0;
    for bucket in buckets {
        histogram.record(bucket.upper_bound, bucket.cumulative.saturating_sub(below));
        below = bucket.cumulative;
    }
    histogram
}

#[derive(Debug, PartialEq)]
enum Outcome {
    /// Envoy turned the request down before it tried the revision.
    NeverSent,
    Answered,
    Failed,
}

impl Outcome {
    fn read(text: &str) -> Option<Self> {
        let mut fields = text.splitn(4, '_');
        let status: u16 = fields.next()?.parse().ok()?;
        let attempts: u32 = fields.next()?.parse().ok()?;
        let (grpc_status, flags) = (fields.next()?, fields.next()?);
        if attempts == 0 {
            return Some(Self::NeverSent);
        }
        // A server's closing of a WebSocket is flagged like a reset.
        let cut_off = status != 101 && flags.split(',').any(|flag| UPSTREAM_FAULTS.contains(&flag));
        // Envoy makes up a gRPC status for a call that the client cancelled, but flags that call.
        let grpc_fault = flags == "-" && GRPC_SERVER_FAULTS.contains(&grpc_status);
        Some(if status >= 500 || attempts > 1 || cut_off || grpc_fault {
            Self::Failed
        } else {
            Self::Answered
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn body(stats: serde_json::Value) -> Bytes {
        json!({ "stats": stats }).to_string().into()
    }

    /// The outcomes are as Envoy 1.39 wrote them.
    #[test]
    fn only_the_revisions_own_faults_are_errors() {
        for (what, text, outcome) in [
            ("success", "200_1__-", Outcome::Answered),
            ("not found", "404_1__-", Outcome::Answered),
            ("client hangs up", "200_1__DC", Outcome::Answered),
            ("server closes a WebSocket", "101_1__UC", Outcome::Answered),
            ("gRPC NOT_FOUND", "200_1_5_-", Outcome::Answered),
            ("gRPC client cancels", "200_1_2_DR", Outcome::Answered),
            ("server error", "500_1__-", Outcome::Failed),
            ("rescued", "200_3__-", Outcome::Failed),
            ("answer breaks off", "200_1__UPE", Outcome::Failed),
            ("answer times out", "200_1__UT", Outcome::Failed),
            ("gRPC INTERNAL in trailers", "200_1_13_-", Outcome::Failed),
            ("gRPC reset", "200_1_2_UR", Outcome::Failed),
            (
                "gRPC with nothing to connect to",
                "200_4_14_URX,UF",
                Outcome::Failed,
            ),
            ("no route", "404_0__NR", Outcome::NeverSent),
        ] {
            assert_eq!(Outcome::read(text), Some(outcome), "{what}");
        }
    }

    #[test]
    fn counters_and_histograms_are_summed_by_key() {
        let counters = body(json!([
            {"name": "cutover.requests.entry.entry_a.outcome.200_1__-", "value": 7},
            {"name": "cutover.requests.entry.entry_a.outcome.500_3__-", "value": 2},
            {"name": "cutover.requests.entry.entry_a.outcome.401_0__-", "value": 50},
            {"name": "cluster.entry_b.internal.upstream_rq_completed", "value": 4},
            {"name": "cluster.entry_b.internal.upstream_rq_5xx", "value": 3},
        ]));
        let histograms = body(
            json!([{"histograms": [{"name": "cutover.latency.entry.entry_a", "buckets": [
                {"upper_bound": 0.5, "interval": 0, "cumulative": 3},
                {"upper_bound": 99.5, "interval": 0, "cumulative": 3},
                {"upper_bound": 119.5, "interval": 1, "cumulative": 9},
            ]}]}]),
        );
        let routed = Counts {
            requests: 9,
            errors: 2,
            latency: vec![(1, 3), (120, 6)].into(),
        };
        let mirrored = Counts {
            requests: 4,
            errors: 3,
            ..Counts::default()
        };
        let expected = BTreeMap::from([("a".into(), routed), ("b".into(), mirrored)]);
        let readings = parse(&[counters, histograms, body(json!([]))])
            .unwrap()
            .into_iter();
        assert_eq!(
            BTreeMap::from_iter(readings.map(|(key, reading)| (key, reading.total()))),
            expected
        );
    }

    #[test]
    fn an_answer_that_cannot_be_read_is_an_error_and_not_zero_requests() {
        assert!(matches!(
            parse(&["Invalid re2 regex".into()]),
            Err(Error::Json(_))
        ));
        let odd = body(json!([{"name": "cutover.requests.entry.entry_a.outcome.200", "value": 1}]));
        assert!(matches!(parse(&[odd]), Err(Error::Outcome(_))));
    }

    #[test]
    fn each_key_is_asked_for_once() {
        assert!(queries(&[]).is_empty());
        let expected = "/stats?format=json&type=Histograms&histogram_buckets=cumulative\
                        &filter=%5Ecutover%5C.latency%5C.entry%5C.entry_%28%3F%3Aa%7Cb%29%24";
        assert_eq!(queries(&["b", "a", "b"])[1], expected);
    }
}
