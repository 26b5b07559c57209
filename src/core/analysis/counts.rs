//! What one revision did with its requests.

use serde::{Deserialize, Serialize};

use super::Histogram;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    pub requests: u64,
    /// Those of `requests` that failed.
    pub errors: u64,
    /// Envoy publishes this a little later than the two counters, so its total can differ from `requests`.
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

    /// `None` if any figure fell.
    pub(super) fn growth_from(&self, earlier: &Self) -> Option<Self> {
        let requests = self.requests.checked_sub(earlier.requests)?;
        let errors = self.errors.checked_sub(earlier.errors)?;
        Some(Self {
            requests,
            errors,
            latency: self.latency.growth_from(&earlier.latency)?,
        })
    }

    /// From 0 to 1, and 0 with no requests.
    pub fn error_rate(&self) -> f64 {
        self.errors.min(self.requests) as f64 / self.requests.max(1) as f64
    }
}
