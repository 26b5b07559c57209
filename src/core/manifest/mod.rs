//! Manifests: what users write, and the checked form that the rest of the program reads.
//!
//! A file's bytes become a tree (`yaml`), then the types that users write (`written`), then
//! services (`check`). Last, `admit` decides which files can be in force together.

mod admit;
#[cfg(any(test, feature = "test-util"))]
pub mod arbitrary;
mod check;
pub mod compose;
mod container;
mod env_file;
mod file;
mod gateway;
mod host;
mod object;
mod outline;
mod pattern;
mod pipeline;
mod remote;
mod rollout;
mod schema;
mod service;
#[cfg(test)]
mod tests;
mod traffic;
mod unchanged;
mod written;

pub use admit::{Candidate, OtherManifests, admit};
pub use check::{Draft, FileUse, ObjectDraft, Reference};
pub use container::*;
pub use env_file::parse_env_file;
pub use file::ManifestFile;
#[cfg(any(test, feature = "test-util"))]
pub use file::{objects_from, services_from};
pub use gateway::*;
pub use host::{HostFacts, Labels};
pub use object::*;
pub use outline::{Outline, Texts, View};
pub use pattern::*;
pub use pipeline::*;
pub use remote::*;
pub use rollout::*;
pub use schema::schema;
pub use service::*;
pub use traffic::*;
