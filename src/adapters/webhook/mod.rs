//! Calls to the user's own systems: a rollout's checks, and its notices.
//!
//! A URL or a header may hold a token, so messages and logs name the host alone.

mod check;
mod client;
mod notify;
mod prometheus;
#[cfg(test)]
mod tests;

pub use check::Subject;
pub use client::Client;
pub use notify::{Notice, Notifier};
