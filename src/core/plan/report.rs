//! The last stage: turns the results and the collected effects of a pass into a [`Plan`].
//!
//! This is the only stage that reads conditions. It makes them into the statuses that people see.

use std::{cmp::Reverse, collections::BTreeMap, sync::Arc};

use super::{
    Condition, Plan,
    effects::{Collected, Effects},
    input::Input,
    service::{self, Finished},
    specs::Objects,
};
use crate::{
    manifest::{ObjectName, Spec},
    state::{
        status::{ObjectStatus, Phase},
        stored::{HostState, Update},
    },
    xds::File,
};

pub fn build_plan(
    input: &Input<'_>,
    effects: Effects<'_>,
    files: Vec<File>,
    services: Vec<Finished<'_>>,
    objects: &Objects,
    mut host: HostState,
) -> Plan {
    let Collected {
        mut plan,
        mut service_conditions,
        object_conditions,
    } = effects.finish();
    plan.files = files;
    report_objects(objects, object_conditions, &mut plan);
    for service in services {
        let conditions = service_conditions
            .remove(service.decided.name())
            .unwrap_or_default();
        service::report(service, conditions, &mut plan);
    }
    plan.services.sort_by(|a, b| a.name.cmp(&b.name));

    let has_anything = !plan.services.is_empty() || objects.has_gateway();
    if has_anything && has_settled(&plan) && host.objects == input.stored.host.objects {
        let unconverged = plan
            .services
            .iter()
            .filter(|service| service.phase != Phase::Converged);
        host.unconverged = unconverged.map(|service| service.name.clone()).collect();
        host.settled = true;
    }
    if host != *input.stored.host {
        plan.updates.push(Update::Host(Arc::new(host)));
    }
    plan
}

/// Whether the latest change of the manifests has gone as far as it will. The next edit then counts
/// as a new change, which is the unit that `rollback --all` undoes.
fn has_settled(plan: &Plan) -> bool {
    // A failed service counts as settled, and so do the services that may be waiting for it.
    // Otherwise one failure would merge all later releases into one change.
    let has_failure = plan
        .services
        .iter()
        .any(|service| service.phase == Phase::Failed);
    let is_final = |phase| match phase {
        Phase::Converged | Phase::Failed => true,
        Phase::Waiting => has_failure,
        Phase::Progressing | Phase::Degraded => false,
    };
    plan.conditions.is_empty()
        && plan.files.is_empty()
        && plan.updates.is_empty()
        && plan.services.iter().all(|service| is_final(service.phase))
        && plan.gateways.iter().all(|gateway| is_final(gateway.phase))
}

fn report_objects(
    objects: &Objects,
    mut all: BTreeMap<ObjectName, Vec<Condition>>,
    plan: &mut Plan,
) {
    for (pipeline, condition) in pipeline_conditions(objects, &all) {
        all.entry(pipeline).or_default().push(condition);
    }
    for (name, object) in objects.iter() {
        let mut conditions = all.remove(name).unwrap_or_default();
        conditions.sort_by_key(|condition| Reverse(condition.phase()));
        conditions.dedup();
        let mut messages: Vec<_> = conditions.iter().map(Condition::to_string).collect();
        if object.is_restored {
            messages.push("pinned by a rollback".to_owned());
        }
        let status = ObjectStatus {
            name: name.short().to_owned(),
            phase: conditions
                .first()
                .map_or(Phase::Converged, Condition::phase),
            message: messages.join("; "),
            listen: object.definition.gateway().map(|gateway| gateway.listen),
            stale: object.is_stale,
        };
        match object.definition.spec {
            Spec::Gateway(_) => plan.gateways.push(status),
            Spec::Pipeline(_) => plan.pipelines.push(status),
        }
    }
}

/// A pipeline has converged only when every gateway that uses it serves its current definition. So
/// it shows the condition that holds such a gateway back.
fn pipeline_conditions(
    objects: &Objects,
    all: &BTreeMap<ObjectName, Vec<Condition>>,
) -> BTreeMap<ObjectName, Condition> {
    let delays_pipelines = |condition: &&Condition| {
        matches!(
            condition,
            Condition::Confirmation
                | Condition::Dependency(_)
                | Condition::Listener(_)
                | Condition::MissingPipeline(_)
        )
    };
    let mut inherited = BTreeMap::new();
    for (name, object) in objects.iter() {
        if let Some(condition) = all.get(name).into_iter().flatten().find(delays_pipelines) {
            for pipeline in object.definition.pipelines() {
                inherited.insert(pipeline.clone(), condition.clone());
            }
        }
    }
    inherited
}
