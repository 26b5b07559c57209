//! What the controller must know and cannot observe. It is stored, so a new field needs a default.

mod backends;
mod objects;
mod revision;
mod service;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

pub use backends::*;
pub use objects::*;
pub use revision::*;
use serde::{Deserialize, Serialize};
pub use service::*;

use crate::{
    base::ServiceName,
    manifest::{HostFacts, Service},
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct StoredState {
    pub host: Arc<HostState>,
    pub services: BTreeMap<ServiceName, Arc<ServiceState>>,
}

/// A part of [`StoredState`] that has changed. `None` forgets a service.
#[derive(Clone, Debug)]
pub enum Update {
    Host(Arc<HostState>),
    Service(ServiceName, Option<Arc<ServiceState>>),
}

impl StoredState {
    pub fn apply(&mut self, update: Update) {
        match update {
            Update::Host(host) => self.host = host,
            Update::Service(name, Some(memory)) => drop(self.services.insert(name, memory)),
            Update::Service(name, None) => drop(self.services.remove(&name)),
        }
    }

    /// The last good definition of each service.
    pub fn definitions(&self) -> Vec<Arc<Service>> {
        self.services
            .values()
            .filter_map(|memory| memory.definition.clone())
            .collect()
    }
}

/// A service's definition, or its absence.
pub type Definition = Option<Arc<Service>>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct HostState {
    /// The source that the last controller watched.
    pub source: Option<std::path::PathBuf>,
    /// The name and the labels with which it read that source.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<HostFacts>,
    /// What the latest change of the desired state replaced. Edits count as one change until the
    /// host comes to rest.
    pub before: BTreeMap<ServiceName, Definition>,
    /// The host has come to rest since that change, so the next edit begins another.
    pub settled: bool,
    /// The services that came to rest short of that change. What they had before it stays known.
    #[serde(rename = "fellShort")]
    pub unconverged: BTreeSet<ServiceName>,
    /// The host has come to rest at some time before that change.
    #[serde(rename = "hasPast")]
    pub has_settled_before: bool,
    /// The pins of `rollback --all`.
    pub overrides: BTreeMap<ServiceName, Override>,
    /// What each backend API has been given.
    pub backends: BTreeMap<ServiceName, Backends>,
    /// `cutover drain` has taken the host out.
    pub drained: bool,
    pub objects: ObjectState,
}

impl HostState {
    /// Notes that the desired state is changing, and says whether what it replaces is worth keeping.
    pub fn begin_change(&mut self) -> bool {
        if std::mem::take(&mut self.settled) {
            let fell_short = std::mem::take(&mut self.unconverged);
            self.before.retain(|name, _| fell_short.contains(name));
            // A gateway's change may have been waiting for one of those.
            self.objects.before.retain(|_, _| !fell_short.is_empty());
            self.has_settled_before = true;
        }
        self.has_settled_before
    }
}

/// `restored` stands in for `refused`, until the source asks for something else.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Override<T = Service> {
    #[serde(rename = "refused")]
    pub rolled_back: Option<Arc<T>>,
    pub restored: Option<Arc<T>>,
}

impl<T: PartialEq> Override<T> {
    /// That the source lacks a definition means nothing unless it `is_whole`.
    pub fn still_applies(&self, asked: Option<&Arc<T>>, is_whole: bool) -> bool {
        self.rolled_back.as_ref() == asked || (asked.is_none() && !is_whole)
    }
}
