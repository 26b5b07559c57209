//! Stage: records each instance that has exited by itself, and marks it for removal.

use std::collections::BTreeSet;

use super::{
    input::ServiceInput,
    inventory::Inventory,
    release::ReleaseRecord,
    revisions::{Revisions, Runs},
};
use crate::{
    base::{InstanceId, RevisionId},
    plan::{
        NoticeKind,
        containers::{HealthState, describe_exit, next_crash, read_log_excerpt},
        effects::ServiceEffects,
    },
};

/// Returns the revision of each crash that was recorded in this pass.
///
/// A crash is recorded only once its log has been read, since removing the container deletes the log.
pub fn record_crashes(
    input: &ServiceInput<'_>,
    revisions: &Revisions,
    release: &ReleaseRecord,
    inventory: &Inventory<'_>,
    runs: &mut Runs,
    stopping: &mut BTreeSet<InstanceId>,
    effects: &mut ServiceEffects<'_, '_>,
) -> Vec<RevisionId> {
    let mut crashed = Vec::new();
    if input.active().is_none() {
        return crashed;
    }
    for id in &release.revisions_in_use(input, revisions) {
        for instance in inventory
            .of(id)
            .iter()
            .filter(|instance| !instance.is_stopping)
        {
            if let HealthState::Exited {
                code,
                out_of_memory,
            } = instance.health
                && let Some(container) = instance.container()
                && let Some(excerpt) =
                    read_log_excerpt(&instance.id, revisions.container(id), effects)
            {
                let description = describe_exit(code, out_of_memory) + &excerpt;
                let message = format!("an instance of {} {description}", revisions.label(id));
                effects.notice(NoticeKind::Crashed, Some(id), message);

                let crash = &mut runs.get_mut(id).state.crash;
                *crash = Some(next_crash(
                    crash.as_ref(),
                    container,
                    description,
                    input.host.now,
                ));
                stopping.insert(instance.id.clone());
                crashed.push(id.clone());
            }
        }
    }
    crashed
}
