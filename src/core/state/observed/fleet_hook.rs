//! What the planner and the fleet tell each other about a hook with `scope: fleet`.

use std::collections::BTreeMap;

use crate::base::{ImageId, RevisionId, ServiceName, VersionName};

/// A revision's hook, as this host has it.
#[derive(Clone, Debug, PartialEq)]
pub struct FleetHook {
    pub service: ServiceName,
    pub version: VersionName,
    pub revision: RevisionId,
    pub image_id: ImageId,
    /// `None` while it is due or running.
    pub result: Option<Result<(), String>>,
}

/// The fleet's word on a hook that is due.
#[derive(Clone, Debug, PartialEq)]
pub enum HookClaim {
    Ours,
    /// The named host is running it.
    Theirs(String),
    Ended(Result<(), String>),
}

/// A revision that is not here has had no answer yet.
pub type HookClaims = BTreeMap<RevisionId, HookClaim>;
