//! What is remembered of one service.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{Definition, Revision, Settings};
use crate::{
    analysis::{Counts, Reading},
    base::{ImageId, InstanceId, RevisionId, Timestamp, VersionName},
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ServiceState {
    /// The last good definition, in force while the source has none to offer.
    pub definition: Definition,
    /// The definition from which `asks` were last derived, which spares hashing it in every pass.
    #[serde(skip)]
    pub resolved: Definition,
    /// Since when a source with no rejected file has lacked the service.
    pub absent_since: Option<Timestamp>,
    /// What each version of the definition asks for.
    #[serde(rename = "asks")]
    pub desired: BTreeMap<VersionName, DesiredRevision>,
    pub revisions: BTreeMap<RevisionId, Revision>,
    /// Who carries the default's share.
    #[serde(rename = "defaultLane")]
    pub default_slot: VersionSlot,
    /// Who carries each other version's share and header.
    #[serde(rename = "lanes")]
    pub version_slots: BTreeMap<VersionName, VersionSlot>,
    /// Earlier defaults, the latest last.
    pub history: Vec<RevisionId>,
    /// The manifest brought the default back from standby, so the latest in `history` is suspect.
    pub was_reverted: bool,
    pub standby: Option<Standby>,
    pub rollout: Option<RolloutProgress>,
    pub failure: Option<Failure>,
    pub pin: Option<Pin>,
    /// Since when Envoy has sent each retiring instance nothing new. After a restart the time begins
    /// again: one that was stored could be from before the instance last got traffic.
    #[serde(skip)]
    pub draining: BTreeMap<InstanceId, Timestamp>,
    /// When each instance that is warming up began to.
    pub warming: BTreeMap<InstanceId, Timestamp>,
    /// Containers that may have been told to stop. Stored first, so that none is ever revived.
    pub stopping: BTreeSet<InstanceId>,
    /// Images that this controller brought to the host, the latest last.
    pub pulled: Vec<PulledImage>,
}

impl ServiceState {
    /// The revision that the default last settled on.
    pub fn stable(&self) -> Option<&RevisionId> {
        self.default_slot.first()
    }

    /// The revisions that have a share or stand by.
    pub fn active_revisions(&self) -> impl Iterator<Item = &RevisionId> {
        let standby = self.standby.iter().map(|standby| &standby.revision);
        self.default_slot
            .iter()
            .chain(self.version_slots.values().flatten())
            .chain(standby)
    }

    /// Whether any version asks for it.
    pub fn is_desired(&self, id: &RevisionId) -> bool {
        self.desired
            .values()
            .any(|ask| ask.revision.as_ref() == Some(id))
    }

    pub fn desired_default(&self) -> Option<&DesiredRevision> {
        self.desired.get(&self.definition.as_ref()?.default)
    }
}

/// The revision that holds a share, then any that have part of it during a gradual handover.
pub type VersionSlot = Vec<RevisionId>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DesiredRevision {
    pub settings: Settings,
    pub since: Timestamp,
    /// Known once the image's id is.
    pub revision: Option<RevisionId>,
}

impl DesiredRevision {
    pub fn is_same_as(&self, other: &Self) -> bool {
        let images_differ =
            matches!((&self.revision, &other.revision), (Some(a), Some(b)) if a != b);
        self.settings == other.settings && !images_differ
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Standby {
    pub revision: RevisionId,
    pub until: Timestamp,
}

/// A revision that was turned back, and is not tried again while the manifest asks for it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    #[serde(rename = "ask")]
    pub desired: DesiredRevision,
    pub message: String,
}

/// `cutover rollback`: `to` serves for as long as the manifest asks for `instead_of`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Pin {
    pub to: RevisionId,
    pub instead_of: DesiredRevision,
}

/// Where a rollout stands.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RolloutProgress {
    pub candidate: RevisionId,
    /// Counted from 0. Past the last step, the candidate takes over.
    pub step: usize,
    /// Set once Envoy has confirmed the step's weight.
    pub hold: Option<Hold>,
    /// What the serving revision did in the steps before this one.
    pub serving_before: Counts,
    pub paused_at: Option<Timestamp>,
    pub restarts: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Hold {
    pub since: Timestamp,
    pub candidate: Tally,
    pub serving: Tally,
    /// The step has passed, and needs only a person's word.
    pub awaits_approval: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PulledImage {
    pub reference: String,
    pub id: ImageId,
}

/// Sums the growth of Envoy's stats, which can start again from zero.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tally {
    pub sum: Counts,
    last: Option<Reading>,
}

impl Tally {
    pub fn take(&mut self, reading: &Reading) {
        if let Some(last) = self.last.replace(reading.clone()) {
            self.sum = self.sum.plus(&reading.since(&last));
        }
    }
}
