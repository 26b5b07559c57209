//! What the planner and the fleet agent tell each other about a hook with `scope: fleet`.
//!
//! Such a hook, for example a database migration, runs on only one host of the fleet. The planner
//! reports a [`FleetHook`] that it needs, and the agent replies with a [`HookClaim`].

use std::collections::BTreeMap;

use crate::base::{ImageId, RevisionId, ServiceName, VersionName};

/// From the planner to the agent: a hook that this host needs, or has run.
#[derive(Clone, Debug, PartialEq)]
pub struct FleetHook {
    /// The service that has the hook.
    pub service: ServiceName,
    /// The version that waits for it.
    pub version: VersionName,
    /// The revision of that version on this host.
    pub revision: RevisionId,
    /// The image that the hook runs in.
    pub image_id: ImageId,
    /// Whether it succeeded, or why it failed. `None` while it is due or running.
    pub result: Option<Result<(), String>>,
}

/// From the agent to the planner: which host has the right to run a hook that is due.
#[derive(Clone, Debug, PartialEq)]
pub enum HookClaim {
    /// This host has claimed the hook, and must run it.
    Ours,
    /// The named host is running it, so this host waits.
    Theirs(String),
    /// Some host has run it, with this result.
    Ended(Result<(), String>),
}

/// The claim on each revision's hook. A revision has no entry until the agent has a reply from the
/// fleet's store.
pub type HookClaims = BTreeMap<RevisionId, HookClaim>;
