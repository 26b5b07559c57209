//! What is known of Envoy.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use crate::{
    base::InstanceId,
    xds::{ConfigVersion, FileId},
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ObservedEnvoy {
    pub process: EnvoyProcess,
    /// The last that any Envoy told. It stays true of a later one, which starts from later files.
    pub loaded: Option<Arc<Loaded>>,
    /// Requests that may be on each instance, counted no earlier than `loaded` was read.
    pub in_flight: Option<Arc<HashMap<InstanceId, u64>>>,
    /// Why its admin interface does not answer.
    pub admin_error: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum EnvoyProcess {
    #[default]
    Unknown,
    Absent,
    /// Something else runs it.
    External,
    Running {
        pid: u32,
        /// Its binary or bootstrap is not the one asked for, or it has lost its admin socket.
        outdated: bool,
        predecessor: Option<ObservedPredecessor>,
    },
}

/// The Envoy that a hot restart replaced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ObservedPredecessor {
    pub busy: bool,
    pub since: crate::base::Timestamp,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Loaded {
    /// A route table is here only while a listener uses it.
    pub files: BTreeMap<FileId, ConfigVersion>,
    /// The names of the listeners that accept connections.
    pub listening: BTreeSet<String>,
}
