//! Envoy: its process, its logs and its admin interface.

mod admin;
mod counters;
mod lag;
pub mod logs;
mod monitor;
pub mod process;
mod reasons;

pub use admin::{Admin, Error as AdminError};
pub use monitor::{EnvoySnapshot, Interest, Monitor};
