//! A Pipeline as users write it. The keys of its steps are in `steps/`.
//!
//! The doc comments here become the descriptions in the JSON Schema, which users read in their
//! editors.

use schemars::JsonSchema;
use serde::Deserialize;

use super::steps::RawStep;
use crate::{
    manifest::values::{ApiVersion, Word, closed},
    yaml::{Field, List},
};

/// Steps that a request passes in order, with jumps on their results.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = closed, extend("required" = ["kind", "name", "steps"]))]
pub struct Pipeline {
    /// The version of the format.
    pub api_version: Field<ApiVersion>,
    /// What this document describes.
    pub kind: Field<PipelineKind>,
    /// Unique among the host's pipelines.
    pub name: Field<Word>,
    /// In the order in which they run.
    pub steps: Field<List<RawStep>>,
}

/// The kind of a Pipeline.
#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
pub enum PipelineKind {
    Pipeline,
}
