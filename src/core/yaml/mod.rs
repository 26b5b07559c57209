//! YAML with positions, limits, and every error at once.

mod de;
mod edit;
pub(crate) mod excerpt;
pub(crate) mod finding;
mod node;
mod problem;
mod scalar;
mod shapes;
mod syntax;
pub(crate) mod text;
mod tree;
mod write;

pub use de::deserialize;
pub use finding::Finding;
pub use node::{Node, Value};
pub use problem::Problem;
pub use scalar::{boolean, float, integer};
pub use shapes::{Entries, Field, Hidden, List, ListOr, ScalarOr};
pub use text::decode;
pub use tree::{Bulk, parse};
pub use write::Output;

use crate::yaml::finding::{Findings, Span};

/// What reading a file leaves behind, beside its result.
#[derive(Debug, Default)]
pub struct Notes {
    pub findings: Findings,
    /// What an excerpt may show.
    pub harmless: Vec<Span>,
    pub bulk: Bulk,
}
