//! Health probes: straight to each instance, and through Envoy before a route moves.

mod check;
mod grpc;
mod http;
mod link;
mod pace;
mod prober;
mod resolve;
mod tally;
mod watch;

pub use check::{once, through_envoy};
pub use prober::{OwnSocket, Prober};

#[cfg(test)]
mod tests;
