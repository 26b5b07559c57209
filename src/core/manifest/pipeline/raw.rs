//! A Pipeline as users write it. The keys of its steps are in `steps/`.
//!
//! The doc comments here become the descriptions in the JSON Schema, which users read in their
//! editors.

use schemars::JsonSchema;
use serde::Deserialize;

use super::steps::RawStep;
use crate::{
    manifest::values::{ApiVersion, Word, deny_unknown_keys},
    yaml::{Field, List},
};

/// A list of steps that a request passes through in order. A step's result can make it jump to a
/// later step.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = deny_unknown_keys, extend("required" = ["kind", "name", "steps"]))]
pub struct Pipeline {
    /// The version of the manifest format.
    pub api_version: Field<ApiVersion>,
    /// The kind of this document.
    pub kind: Field<PipelineKind>,
    /// The pipeline's name, which must be unique among the host's pipelines.
    pub name: Field<Word>,
    /// The steps, in the order in which they run.
    pub steps: Field<List<RawStep>>,
}

/// The kind of a Pipeline.
#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
pub enum PipelineKind {
    Pipeline,
}
