//! Canary analysis: decides whether a rollout's candidate does worse than the serving revision.
//!
//! 1. A [`Reading`] is a snapshot of Envoy's statistics for one revision.
//! 2. The difference between two readings gives [`Counts`]: requests, errors and a latency
//!    [`Histogram`].
//! 3. [`judge`] compares the counts of the two revisions with the manifest's limits, and gives a
//!    [`Verdict`].
//! 4. If the candidate is over a limit, the statistical test in `sequential.rs` decides whether
//!    that is more than chance.
//!
//! `docs/analysis.md` describes the method for users, and `simulation.rs` measures how well it
//! works.

mod counts;
mod histogram;
mod judge;
mod reading;
mod sequential;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;

pub use counts::Counts;
pub use histogram::{Histogram, LATENCY_BUCKETS_MS};
pub use judge::{CheckResult, Evidence, Verdict, crashes, judge};
pub use reading::Reading;
