//! A pure model of the host, on which the real planner is run: forward as if all goes well for a
//! [`preview`], and through every kind of fault in the simulation.

pub(crate) mod envoy;
pub(crate) mod host;
mod preview;
#[cfg(test)]
mod tests;

pub use preview::{Forecast, Preview, from_nothing, preview};
