//! Docker: fresh observations, and effects that are safe to repeat.
//!
//! Nothing here decides anything, and only what carries the ownership label is ever changed.

mod credentials;
mod engine;
mod error;
mod exec;
mod image;
mod inspect;
mod inventory;
mod labels;
mod launch;
mod logs;
mod network;
mod own_socket;
mod progress;
mod reference;
mod remove;
mod run_dir;
mod start;
mod subnet;
mod sweep;
mod terminal;
mod version;

pub use engine::{Engine, socket_paths};
pub use error::{Error, Result};
pub use inventory::{Inventory, InventorySnapshot};
pub use labels::OWNER as OWNER_LABEL;
pub use launch::Launch;
pub use logs::{LogChunk, LogStream};
