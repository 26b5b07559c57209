//! Stages that check health: the controller's own probes of each instance, and one probe of each new
//! revision through Envoy.

use super::{
    Decided,
    inventory::Origin,
    release::{FailureCause, fail_revision},
};
use crate::{
    base::RevisionId,
    manifest::Protocol,
    plan::{
        Action, Condition, Job, Probe, ProbeTarget,
        effects::{JobRequest, ServiceEffects},
    },
    state::{observed::ContainerState, stored::Failure},
    xds::{FileId, RevisionCluster},
};

#[derive(Default)]
pub struct Verified {
    /// The revisions that Envoy is now known to reach. They can serve from the next pass on.
    pub reached: Vec<RevisionId>,
    /// A revision is about to be able to serve, so routes that are written now would lack it.
    pub awaits_revision: bool,
    pub failure: Option<Failure>,
}

/// The last check before a revision gets traffic: sends a probe through Envoy to each cluster that
/// no route has named yet. The controller can reach sockets that Envoy cannot.
pub fn verify_via_envoy(service: &Decided<'_>, effects: &mut ServiceEffects<'_, '_>) -> Verified {
    let Decided {
        input,
        revisions,
        release,
        ..
    } = service;
    let mut verified = Verified::default();
    let mut is_probing = false;
    let mut has_failed = false;
    for (id, cluster) in &input.published.clusters.revisions {
        let is_wanted = release.targets.replicas(id) > 0 && service.inventory.ready(id) > 0;
        let Some(spec) = revisions
            .get(id)
            .filter(|_| is_wanted && !service.runs.get(id).state.reached)
        else {
            continue;
        };
        if input.published.routed.contains(id) {
            verified.reached.push(id.clone());
            continue;
        }
        if !has_loaded_endpoint(service, id, cluster) {
            continue;
        }
        let subject = revisions.label(id);
        let job = Job::ProbeViaEnvoy {
            service: service.name().clone(),
            revision: id.clone(),
            protocol: spec.protocol,
            health: spec.health.clone(),
        };
        let step = effects.new_step(
            Action::Verify,
            format!("confirm that a request through Envoy reaches {subject}"),
        );
        let probe = effects.run_job(JobRequest::once(job).with_step(step));
        if probe.output.is_some() {
            verified.reached.push(id.clone());
        }
        is_probing = true;
        has_failed |= probe.error.is_some();

        let deadline = cluster.since.timestamp() + spec.health.start_timeout;
        match probe.error_message() {
            Some(error)
                if input.host.is_envoy_available() && effects.wait_until(deadline).is_elapsed() =>
            {
                let cause = FailureCause::Unreachable(error);
                verified.failure = fail_revision(input, revisions, release, id, cause, effects)
                    .or(verified.failure);
            }
            error => effects.report(Condition::Verifying {
                subject,
                error,
                timed_out: false,
            }),
        }
    }
    // A revision that was reached only now is not in this pass's routes either.
    verified.awaits_revision = (is_probing || service.has_revision_on_its_way()) && !has_failed;
    verified
}

fn has_loaded_endpoint(service: &Decided<'_>, id: &RevisionId, cluster: &RevisionCluster) -> bool {
    let ready = service
        .inventory
        .of(id)
        .iter()
        .filter(|instance| instance.is_ready());
    let mut endpoints = ready.filter_map(|instance| cluster.endpoints.get(&instance.id));
    endpoints.any(|endpoint| {
        service
            .input
            .host
            .is_confirmed(FileId::Clusters, endpoint.since)
    })
}

/// Asks for every live instance that has an address to be probed.
pub fn request_probes(service: &Decided<'_>, effects: &mut ServiceEffects<'_, '_>) {
    for (id, spec) in service
        .revisions
        .specs
        .iter()
        .filter(|(_, spec)| spec.protocol != Protocol::None)
    {
        for instance in service
            .inventory
            .of(id)
            .iter()
            .filter(|instance| instance.is_live())
        {
            let serving = service.input.published.address_of(&instance.id).cloned();
            let target = match &instance.origin {
                Origin::Container { container, .. }
                    if container.state == ContainerState::Created =>
                {
                    None
                }
                Origin::Container { container, .. } => {
                    container.app_address.clone().map(ProbeTarget::Container)
                }
                Origin::Endpoint(endpoint)
                    if serving.is_some() || service.release.in_use.contains(id) =>
                {
                    Some(ProbeTarget::Endpoint(endpoint.clone()))
                }
                Origin::Endpoint(_) => None,
            };
            if let Some(target) = target {
                effects.probe(Probe {
                    instance: instance.id.clone(),
                    target,
                    protocol: spec.protocol,
                    health: spec.health.clone(),
                    serving,
                });
            }
        }
    }
}
