//! Judges a new revision against the serving one. `docs/analysis.md` states the method.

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
