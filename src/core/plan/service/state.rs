//! The stored state of a service, taken apart so that each stage can be given only its own part.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    release::{ReleaseRecord, ReleaseState},
    revisions::{RevisionSpec, Revisions, Run, Runs},
};
use crate::{
    base::{InstanceId, Timestamp},
    plan::specs::ServiceSpec,
    state::stored::{Revision, ServiceState},
};

pub struct StateParts {
    pub revisions: Revisions,
    pub runs: Runs,
    pub release: ReleaseRecord,
    /// When each instance that is warming up began to.
    pub warming: BTreeMap<InstanceId, Timestamp>,
    /// The containers that may have been told to stop, and so must never get traffic again.
    pub stopping: BTreeSet<InstanceId>,
    /// Since when Envoy has sent each retiring instance no new request.
    pub draining: BTreeMap<InstanceId, Timestamp>,
}

impl StateParts {
    pub fn load(stored: Option<&ServiceState>) -> Self {
        let state = stored.cloned().unwrap_or_default();
        let release_state = ReleaseState::load(&state);
        let mut revisions = Revisions {
            specs: BTreeMap::new(),
            desired: state.desired,
            resolved_from: state.resolved,
            pulled_images: state.pulled,
        };
        let mut runs = Runs::default();
        for (id, revision) in state.revisions {
            let Revision {
                version,
                protocol,
                backing,
                health,
                egress,
                pre_start,
                run,
            } = revision;
            *runs.get_mut(&id) = Run {
                pre_start,
                state: run,
            };
            revisions.specs.insert(
                id,
                RevisionSpec {
                    version,
                    protocol,
                    backing,
                    health,
                    egress,
                },
            );
        }
        Self {
            revisions,
            runs,
            release: ReleaseRecord {
                state: release_state,
                default_slot: state.default_slot,
                version_slots: state.version_slots,
                standby: state.standby,
                history: state.history,
                was_reverted: state.was_reverted,
            },
            warming: state.warming,
            stopping: state.stopping,
            draining: state.draining,
        }
    }

    /// Puts the parts together again.
    pub fn into_state(self, spec: &ServiceSpec) -> ServiceState {
        let mut runs = self.runs;
        let mut revisions = BTreeMap::new();
        for (id, spec) in self.revisions.specs {
            let RevisionSpec {
                version,
                protocol,
                backing,
                health,
                egress,
            } = spec;
            let Run {
                pre_start,
                state: run,
            } = runs.take(&id);
            revisions.insert(
                id,
                Revision {
                    version,
                    protocol,
                    backing,
                    health,
                    egress,
                    pre_start,
                    run,
                },
            );
        }
        let mut state = ServiceState {
            definition: spec.definition.clone(),
            absent_since: spec.absent_since(),
            resolved: self.revisions.resolved_from,
            desired: self.revisions.desired,
            pulled: self.revisions.pulled_images,
            revisions,
            default_slot: self.release.default_slot,
            version_slots: self.release.version_slots,
            standby: self.release.standby,
            history: self.release.history,
            was_reverted: self.release.was_reverted,
            rollout: None,
            failure: None,
            pin: None,
            warming: self.warming,
            stopping: self.stopping,
            draining: self.draining,
        };
        self.release.state.store(&mut state);
        state
    }
}
