//! The stored state of gateways and pipelines, which the code calls objects.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};

use super::Override;
use crate::{
    base::Timestamp,
    manifest::{Object, ObjectName},
};

/// The stored state of all gateways and pipelines.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ObjectState {
    /// Each object that the host has, including those that are waiting to be removed.
    pub kept: BTreeMap<ObjectName, StoredObject>,
    /// Each object's definition before the latest change, like
    /// [`HostState::before`](super::HostState::before) for services.
    pub before: BTreeMap<ObjectName, Option<Arc<Object>>>,
    /// The pins that `rollback --all` has set, by object.
    pub overrides: BTreeMap<ObjectName, Override<Object>>,
}

/// The stored state of one gateway or pipeline.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct StoredObject {
    /// The last good definition, which is used while the source has no valid one.
    pub definition: Arc<Object>,
    /// When the object was first missing from a source that had no rejected file. It is removed
    /// once `--remove-after` has passed since then.
    pub absent_since: Option<Timestamp>,
}

impl ObjectState {
    /// The last good definition of each object.
    pub fn definitions(&self) -> Vec<Arc<Object>> {
        self.kept
            .values()
            .map(|kept| kept.definition.clone())
            .collect()
    }

    /// Pins each object that the latest change touched to its definition before that change.
    pub fn roll_back(&mut self) {
        for (name, restored) in &self.before {
            let kept = self
                .kept
                .get(name)
                .filter(|kept| kept.absent_since.is_none());
            let current = kept.map(|kept| kept.definition.clone());
            if current != *restored {
                self.overrides.entry(name.clone()).or_insert(Override {
                    rolled_back: current,
                    restored: restored.clone(),
                });
            }
        }
    }
}
