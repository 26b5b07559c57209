//! The requests that one revision handled: how many, how many failed, and how long they took.

use serde::{Deserialize, Serialize};

use super::Histogram;

/// The requests of one revision over some period. This is part of the stored format.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    /// How many requests have finished.
    pub requests: u64,
    /// How many of `requests` failed.
    pub errors: u64,
    /// How long they took. Envoy updates its histograms a little later than its counters, so the
    /// total here can differ from `requests`.
    #[serde(default, skip_serializing_if = "Histogram::is_empty")]
    pub latency: Histogram,
}

impl Counts {
    pub fn plus(&self, other: &Self) -> Self {
        Self {
            requests: self.requests.saturating_add(other.requests),
            errors: self.errors.saturating_add(other.errors),
            latency: self.latency.plus(&other.latency),
        }
    }

    /// What was added since `earlier`. `None` if any number has fallen, which means that Envoy has
    /// started counting again from zero.
    pub(super) fn growth_from(&self, earlier: &Self) -> Option<Self> {
        let requests = self.requests.checked_sub(earlier.requests)?;
        let errors = self.errors.checked_sub(earlier.errors)?;
        Some(Self {
            requests,
            errors,
            latency: self.latency.growth_from(&earlier.latency)?,
        })
    }

    /// The fraction of requests that failed, from 0 to 1. It is 0 if there were no requests.
    pub fn error_rate(&self) -> f64 {
        self.errors.min(self.requests) as f64 / self.requests.max(1) as f64
    }
}
