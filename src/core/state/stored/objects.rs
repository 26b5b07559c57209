//! What is remembered of gateways and pipelines.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};

use super::Override;
use crate::{
    base::Timestamp,
    manifest::{Object, ObjectName},
};

/// `before` and `overrides` are as in [`HostMemory`](super::HostMemory).
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ObjectState {
    pub kept: BTreeMap<ObjectName, KeptObject>,
    pub before: BTreeMap<ObjectName, Option<Arc<Object>>>,
    pub overrides: BTreeMap<ObjectName, Override<Object>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct KeptObject {
    /// The last good one.
    pub definition: Arc<Object>,
    /// When a source that was whole first lacked it.
    pub absent_since: Option<Timestamp>,
}

impl ObjectState {
    pub fn definitions(&self) -> Vec<Arc<Object>> {
        self.kept
            .values()
            .map(|kept| kept.definition.clone())
            .collect()
    }

    /// Pins each object that the latest change touched to what it was before.
    pub fn roll_back(&mut self) {
        for (name, restored) in &self.before {
            let kept = self
                .kept
                .get(name)
                .filter(|kept| kept.absent_since.is_none());
            let refused = kept.map(|kept| kept.definition.clone());
            if refused != *restored {
                self.overrides.entry(name.clone()).or_insert(Override {
                    rolled_back: refused,
                    restored: restored.clone(),
                });
            }
        }
    }
}
