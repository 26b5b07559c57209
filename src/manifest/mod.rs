//! Manifests: what users write, and the checked form that the rest of the program reads.
//!
//! A file's bytes become a tree (`yaml`), then the types that users write (`written`), then
//! services (`check`). Last, `admit` decides which files can be in force together.

mod address;
mod admit;
#[cfg(test)]
pub mod arbitrary;
mod check;
pub mod compose;
mod container;
mod env_file;
mod excerpt;
mod file;
mod finding;
mod gateway;
mod host;
mod name;
mod object;
mod outline;
mod pattern;
mod pipeline;
mod problem;
mod remote;
mod rollout;
mod schema;
mod service;
mod share;
#[cfg(test)]
mod tests;
mod text;
mod traffic;
mod unchanged;
mod written;
mod yaml;

pub use address::overlap;
pub use admit::{Candidate, Outside, admit};
pub use check::{Draft, FileUse, ObjectDraft, Reference};
pub use container::*;
pub use env_file::parse_env_file;
pub use file::ManifestFile;
#[cfg(test)]
pub use file::{objects_from, services_from};
pub use finding::Finding;
pub use gateway::*;
pub use host::{HostFacts, Labels};
pub use name::*;
pub use object::*;
pub use outline::{Outline, Texts, View};
pub use pattern::*;
pub use pipeline::*;
pub use problem::Problem;
pub use remote::*;
pub use rollout::*;
pub use schema::schema;
pub use service::*;
pub use share::*;
pub use text::decode;
pub use traffic::*;
