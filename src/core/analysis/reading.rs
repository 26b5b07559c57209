//! What Envoy's stats say of one revision at one moment.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Counts;

/// Cumulative figures by the stat that they come from. Each can start again from zero by itself,
/// since Envoy evicts a stat that has long been idle, such as the count of a rare error.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Reading(BTreeMap<String, Counts>);

impl Reading {
    pub fn insert(&mut self, stat: &str, counts: Counts) {
        self.0.insert(stat.to_owned(), counts);
    }

    pub fn total(&self) -> Counts {
        self.since(&Self::default())
    }

    /// What happened between two readings.
    ///
    /// A fresh start shows only until the new figures overtake the old, so sum the differences of
    /// consecutive readings instead of keeping one old baseline.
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
