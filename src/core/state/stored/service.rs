//! What is remembered of one service.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{Definition, Revision, Settings};
use crate::{
    analysis::{Counts, Reading},
    base::{ImageId, InstanceId, Moment, RevisionId, VersionName},
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ServiceMemory {
    /// The last good definition, in force while the source has none to offer.
    pub definition: Definition,
    /// The definition from which `asks` were last derived, which spares hashing it in every pass.
    #[serde(skip)]
    pub resolved: Definition,
    /// Since when a source with no rejected file has lacked the service.
    pub absent_since: Option<Moment>,
    /// What each version of the definition asks for.
    pub asks: BTreeMap<VersionName, Ask>,
    pub revisions: BTreeMap<RevisionId, Revision>,
    /// Who carries the default's share.
    pub default_lane: Lane,
    /// Who carries each other version's share and header.
    pub lanes: BTreeMap<VersionName, Lane>,
    /// Earlier defaults, the latest last.
    pub history: Vec<RevisionId>,
    /// The manifest brought the default back from standby, so the latest in `history` is suspect.
    pub was_reverted: bool,
    pub standby: Option<Standby>,
    pub rollout: Option<Progress>,
    pub failure: Option<Failure>,
    pub pin: Option<Pin>,
    /// Since when Envoy has sent each retiring instance nothing new. After a restart the time begins
    /// again: one that was stored could be from before the instance last got traffic.
    #[serde(skip)]
    pub draining: BTreeMap<InstanceId, Moment>,
    /// When each instance that is warming up began to.
    pub warming: BTreeMap<InstanceId, Moment>,
    /// Containers that may have been told to stop. Stored first, so that none is ever revived.
    pub stopping: BTreeSet<InstanceId>,
    /// Images that this controller brought to the host, the latest last.
    pub pulled: Vec<PulledImage>,
}

impl ServiceMemory {
    /// The revision that the default last settled on.
    pub fn stable(&self) -> Option<&RevisionId> {
        self.default_lane.first()
    }

    /// The revisions that have a share or stand by.
    pub fn holders(&self) -> impl Iterator<Item = &RevisionId> {
        let standby = self.standby.iter().map(|standby| &standby.revision);
        self.default_lane
            .iter()
            .chain(self.lanes.values().flatten())
            .chain(standby)
    }

    /// Whether any version asks for it.
    pub fn asks_for(&self, id: &RevisionId) -> bool {
        self.asks
            .values()
            .any(|ask| ask.revision.as_ref() == Some(id))
    }

    pub fn default_ask(&self) -> Option<&Ask> {
        self.asks.get(&self.definition.as_ref()?.default)
    }
}

/// The revision that holds a share, then any that have part of it during a gradual handover.
pub type Lane = Vec<RevisionId>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ask {
    pub settings: Settings,
    pub since: Moment,
    /// Known once the image's id is.
    pub revision: Option<RevisionId>,
}

impl Ask {
    pub fn is_same_as(&self, other: &Self) -> bool {
        let images_differ =
            matches!((&self.revision, &other.revision), (Some(a), Some(b)) if a != b);
        self.settings == other.settings && !images_differ
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Standby {
    pub revision: RevisionId,
    pub until: Moment,
}

/// A revision that was turned back, and is not tried again while the manifest asks for it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub ask: Ask,
    pub message: String,
}

/// `cutover rollback`: `to` serves for as long as the manifest asks for `instead_of`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Pin {
    pub to: RevisionId,
    pub instead_of: Ask,
}

/// Where a rollout stands.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Progress {
    pub candidate: RevisionId,
    /// Counted from 0. Past the last step, the candidate takes over.
    pub step: usize,
    /// Set once Envoy has confirmed the step's weight.
    pub hold: Option<Hold>,
    /// What the serving revision did in the steps before this one.
    pub serving_before: Counts,
    pub paused_at: Option<Moment>,
    pub restarts: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Hold {
    pub since: Moment,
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
