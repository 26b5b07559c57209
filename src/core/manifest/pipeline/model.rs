//! A validated Pipeline.
//!
//! These types are stored in the state directory, so a new field needs `#[serde(default)]`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::steps::StepAction;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pipeline {
    /// Never empty, and each can be reached.
    pub steps: Vec<PipelineStep>,
}

impl Pipeline {
    /// Whether a request can pass the last step unanswered, which only `before` allows.
    pub fn falls_through(&self) -> bool {
        self.steps.last().is_some_and(|step| !step.action.answers())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PipelineStep {
    pub name: String,
    pub action: StepAction,
    /// From a result to the index of a later step. A jump to `END` is the same as none.
    pub jumps: BTreeMap<String, usize>,
}
