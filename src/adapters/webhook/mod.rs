//! HTTP calls to the user's own systems: the `checks` of a rollout (Prometheus queries and
//! webhooks), and the delivery of notices.
//!
//! A URL or a header may hold a token, so messages and logs name only the host.

mod check;
mod client;
mod notify;
mod prometheus;
#[cfg(test)]
mod tests;

pub use check::Subject;
pub use client::Client;
pub use notify::{Notice, Notifier};
