//! A snapshot of Envoy's statistics for one revision.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Counts;

/// The cumulative counts of one revision, by the name of the Envoy statistic that they come from.
///
/// They are kept apart because each statistic can start again from zero on its own: Envoy evicts
/// one that has long been idle, such as the count of a rare error.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Reading(BTreeMap<String, Counts>);

impl Reading {
    pub fn insert(&mut self, stat: &str, counts: Counts) {
        self.0.insert(stat.to_owned(), counts);
    }

    /// The sum over all statistics.
    pub fn total(&self) -> Counts {
        self.since(&Self::default())
    }

    /// The requests between an earlier reading and this one. A statistic that has fallen has
    /// started again from zero, so all of its count is new.
    ///
    /// Such a reset is visible only until the new count overtakes the old one. So a caller should
    /// add up the differences between consecutive readings, and not compare with one old baseline.
    pub fn since(&self, earlier: &Self) -> Counts {
        self.0
            .iter()
            .fold(Counts::default(), |sum, (stat, counts)| {
                let growth = earlier
                    .0
                    .get(stat)
                    .and_then(|earlier| counts.growth_from(earlier));
                sum.plus(growth.as_ref().unwrap_or(counts))
            })
    }
}

#[cfg(any(test, feature = "test-util"))]
impl<const N: usize> From<[(&str, Counts); N]> for Reading {
    fn from(stats: [(&str, Counts); N]) -> Self {
        Self(
            stats
                .into_iter()
                .map(|(stat, counts)| (stat.to_owned(), counts))
                .collect(),
        )
    }
}
