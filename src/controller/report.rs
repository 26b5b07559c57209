//! Makes the status from a plan and what surrounds it.

use cutover_core::{
    plan::{Condition, Plan},
    state::{
        layout::Layout,
        observed::Observed,
        status::{ControllerStatus, EnvoyStatus, ServiceStatus, Status, StatusError},
    },
};

use super::Manifests;
use crate::adapters::envoy::EnvoySnapshot;

pub struct Circumstances<'a> {
    pub layout: &'a Layout,
    pub manifests: &'a Manifests,
    pub observed: &'a Observed,
    pub sight: &'a EnvoySnapshot,
    pub troubles: Vec<StatusError>,
    /// Something is under way that the plan does not show.
    pub is_busy: bool,
    pub drained: bool,
    pub controller: Option<u32>,
}

pub fn status(plan: Plan, circumstances: &Circumstances<'_>, earlier: Option<&Status>) -> Status {
    let Circumstances {
        layout,
        manifests,
        observed,
        sight,
        troubles,
        is_busy,
        drained,
        controller,
    } = circumstances;
    let mut errors: Vec<_> = (manifests.problems().iter())
        .map(|problem| StatusError {
            problem: Some(problem.clone()),
            rejected: true,
            ..StatusError::new(&problem.source, problem.to_string())
        })
        .collect();
    let uses_docker = |trouble: &String| {
        plan.services
            .iter()
            .any(|service| service.message.contains(trouble))
    };
    let docker = observed
        .docker_error
        .clone()
        .filter(uses_docker)
        .map(|trouble| StatusError::new(StatusError::DOCKER, trouble));
    let (envoy, waits): (Vec<_>, Vec<_>) = plan
        .conditions
        .iter()
        .partition(|wait| wait.phase() >= cutover_core::state::status::Phase::Degraded);
    let envoy = envoy
        .into_iter()
        .map(Condition::to_string)
        .chain(sight.rejections.iter().cloned())
        .map(|message| StatusError::new(StatusError::ENVOY, message));
    let supply = manifests.fed().map(|fed| &fed.supply);
    let store = supply
        .and_then(|supply| supply.trouble.clone())
        .map(|trouble| StatusError::new(StatusError::FLEET, trouble));
    errors.extend(
        docker
            .into_iter()
            .chain(store)
            .chain(envoy)
            .chain(troubles.iter().cloned()),
    );

    let writing = manifests
        .being_written()
        .iter()
        .map(|file| format!("waiting for {file} to be closed by its writer"));
    let busy = is_busy.then(|| Status::SAVING.to_owned());
    let lacks_release = supply.is_some_and(|supply| supply.release.is_none());
    let release = lacks_release.then(|| "waiting for a release".to_owned());
    let messages: Vec<_> = writing
        .chain(release)
        .chain(waits.into_iter().map(Condition::to_string))
        .chain(busy)
        .collect();
    let converged = plan.is_converged() && errors.is_empty() && messages.is_empty();
    let mut services = plan.services;
    for service in &mut services {
        service.stale |= manifests.is_disputed(&service.name);
        if let Some(before) = earlier
            .and_then(|earlier| earlier.service(&service.name))
            .filter(|_| service.traffic_is_unconfirmed)
        {
            keep_confirmed_traffic(service, before);
        }
    }
    Status {
        converged,
        message: messages.join("; "),
        errors,
        drained: *drained,
        owner: layout.owner(),
        controller: ControllerStatus {
            running: controller.is_some(),
            pid: *controller,
        },
        envoy: EnvoyStatus {
            pid: sight.pid,
            version: sight.version.clone(),
        },
        services,
        gateways: plan.gateways,
        pipelines: plan.pipelines,
        is_current: manifests.being_written().is_empty() && !is_busy && !lacks_release,
        fleet: manifests
            .fed()
            .map(|fed| fed.status(manifests.source().host(), plan.fleet_hooks)),
    }
}

fn keep_confirmed_traffic(service: &mut ServiceStatus, before: &ServiceStatus) {
    service.traffic.clone_from(&before.traffic);
    for revision in &mut service.revisions {
        let same = before
            .revisions
            .iter()
            .find(|earlier| earlier.id == revision.id);
        revision.weight = same.map(|earlier| earlier.weight).unwrap_or_default();
    }
}
