//! The part of the status that only a host of a fleet has.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{base::ServiceName, state::observed::FleetHook};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FleetStatus {
    pub node: String,
    /// The release that the rest of the status is about.
    pub release: Option<u64>,
    pub release_id: Option<String>,
    /// Why that is not the latest release.
    pub message: String,
    /// Of each service that has `listen`.
    #[serde(skip)]
    pub ports: BTreeMap<ServiceName, u16>,
    #[serde(skip)]
    pub hooks: Vec<FleetHook>,
}
