//! One view of each instance, from what Docker and the probes have seen.

use super::ServicePass;
use crate::{
    base::{Address, InstanceId, RevisionId, Timestamp},
    manifest::{Endpoint, Health, Protocol},
    plan::{Condition, Probe, ProbeTarget, pass::Pass},
    state::{
        observed::{ContainerRole, ContainerState, DockerHealth, ObservedContainer, ProbeState},
        stored::Backing,
    },
    xds::{Failover, FileId},
};

#[derive(Clone)]
pub struct Instance<'a> {
    pub id: InstanceId,
    pub origin: Origin<'a>,
    pub state: State<'a>,
    /// It may have been told to stop, or discovery no longer lists it.
    pub is_stopping: bool,
}

#[derive(Clone)]
pub enum Origin<'a> {
    Container {
        seen: &'a ObservedContainer,
        slot: u32,
    },
    Endpoint(Endpoint),
}

#[derive(Clone, Copy)]
pub enum State<'a> {
    /// Envoy may be sending it traffic, and this controller has yet to probe it.
    Unknown,
    Starting {
        finding: Option<&'a str>,
    },
    /// A worker has no address.
    Ready {
        address: Option<&'a Address>,
    },
    Failing {
        finding: &'a str,
        since: Timestamp,
        refused: bool,
    },
    Exited {
        code: i64,
        out_of_memory: bool,
    },
}

impl<'a> Instance<'a> {
    pub fn container(&self) -> Option<&'a ObservedContainer> {
        match self.origin {
            Origin::Container { seen, .. } => Some(seen),
            Origin::Endpoint(_) => None,
        }
    }

    pub fn slot(&self) -> Option<u32> {
        match self.origin {
            Origin::Container { slot, .. } => Some(slot),
            Origin::Endpoint(_) => None,
        }
    }

    pub fn is_unknown(&self) -> bool {
        matches!(self.state, State::Unknown) && !self.is_stopping
    }

    pub fn is_ready(&self) -> bool {
        matches!(self.state, State::Ready { .. }) && !self.is_stopping
    }

    pub fn has_exited(&self) -> bool {
        matches!(self.state, State::Exited { .. })
    }

    /// It runs or is about to, and may be kept.
    pub fn is_live(&self) -> bool {
        !self.has_exited() && !self.is_stopping
    }

    pub fn finding(&self) -> Option<&'a str> {
        match self.state {
            State::Starting { finding } => finding,
            State::Failing { finding, .. } => Some(finding),
            State::Unknown | State::Ready { .. } | State::Exited { .. } => None,
        }
    }
}

impl<'a> ServicePass<'a> {
    pub(super) fn instances_of(&self, revision: &RevisionId) -> &[Instance<'a>] {
        self.instances.get(revision).map_or(&[], Vec::as_slice)
    }

    pub(super) fn all_instances(&self) -> impl Iterator<Item = &Instance<'a>> {
        self.instances.values().flatten()
    }

    pub(super) fn count(&self, revision: &RevisionId, test: impl Fn(&Instance<'a>) -> bool) -> u32 {
        self.instances_of(revision)
            .iter()
            .map(|instance| u32::from(test(instance)))
            .sum()
    }

    /// Lists the instances of each revision that has no list yet.
    pub(super) fn find_instances(&mut self, pass: &mut Pass<'a>) {
        let containers = pass.containers.get(&self.name).cloned().unwrap_or_default();
        self.hooks = containers
            .iter()
            .copied()
            .filter(|seen| seen.identity.role == ContainerRole::PreStart)
            .collect();
        let mut found = Vec::new();
        for (id, revision) in self
            .memory
            .revisions
            .iter()
            .filter(|(id, _)| !self.instances.contains_key(id))
        {
            let mut instances = Vec::new();
            for seen in containers
                .iter()
                .copied()
                .filter(|seen| seen.identity.revision == *id)
            {
                let ContainerRole::Instance { slot } = seen.identity.role else {
                    continue;
                };
                instances.push(Instance {
                    id: seen.id.clone(),
                    origin: Origin::Container { seen, slot },
                    state: self.container_state(seen, &revision.health, pass),
                    is_stopping: self.memory.stopping.contains(&seen.id),
                });
            }
            match &revision.backing {
                Backing::Endpoints(endpoints) => instances.extend(
                    endpoints
                        .iter()
                        .map(|endpoint| self.endpoint_instance(id, endpoint, pass)),
                ),
                Backing::Discovered(servers) => {
                    instances.extend(self.discovered_instances(id, servers, pass))
                }
                Backing::Container { .. } | Backing::Adopted { .. } => {}
            }
            instances.sort_by_key(Instance::slot);
            found.push((id.clone(), instances));
        }
        self.instances.extend(found);
    }

    pub(super) fn endpoint_instance(
        &self,
        revision: &RevisionId,
        endpoint: &Endpoint,
        pass: &Pass<'a>,
    ) -> Instance<'a> {
        let id = InstanceId::of_endpoint(revision, endpoint);
        let state = self.probed_state(&id, pass);
        Instance {
            id,
            origin: Origin::Endpoint(endpoint.clone()),
            state,
            is_stopping: false,
        }
    }

    fn container_state(
        &self,
        seen: &'a ObservedContainer,
        health: &Health,
        pass: &mut Pass<'a>,
    ) -> State<'a> {
        let running = match (seen.state, seen.identity.protocol) {
            (ContainerState::Created, _) => return State::Starting { finding: None },
            (
                ContainerState::Exited {
                    code,
                    out_of_memory,
                },
                _,
            ) => {
                return State::Exited {
                    code,
                    out_of_memory,
                };
            }
            (_, Protocol::None) => worker_state(seen, health, pass),
            _ if seen.app_address.is_none() => State::Starting {
                finding: Some("the container has no address"),
            },
            _ => self.probed_state(&seen.id, pass),
        };
        match (seen.state, running) {
            (
                ContainerState::Paused,
                State::Ready { .. } | State::Failing { .. } | State::Unknown,
            ) => State::Failing {
                finding: "the container is paused",
                since: pass.now,
                refused: false,
            },
            _ => running,
        }
    }

    fn probed_state(&self, id: &InstanceId, pass: &Pass<'a>) -> State<'a> {
        match pass.observed.probes.get(id) {
            None if self.member_address(id).is_some() => State::Unknown,
            None => State::Starting { finding: None },
            Some(ProbeState::Starting { finding }) => State::Starting {
                finding: finding.as_deref(),
            },
            Some(ProbeState::Ready { address }) => State::Ready {
                address: Some(address),
            },
            Some(ProbeState::Failing {
                finding,
                since,
                refused,
                ..
            }) => State::Failing {
                finding,
                since: *since,
                refused: *refused,
            },
        }
    }

    /// Where the published clusters lead to the instance, if they do.
    pub(super) fn member_address(&self, id: &InstanceId) -> Option<&Address> {
        self.published.endpoint(id).map(|member| &member.address)
    }

    /// The ready instances of a revision that Envoy can already send requests to.
    pub(super) fn serving(&self, id: &RevisionId, pass: &Pass<'a>) -> Vec<&Instance<'a>> {
        let ready = self
            .instances_of(id)
            .iter()
            .filter(|instance| instance.is_ready());
        let Some(revision) = self.memory.revisions.get(id) else {
            return Vec::new();
        };
        if revision.protocol == Protocol::None {
            return ready.collect();
        }
        let Some(pool) = self.published.revisions.get(id) else {
            return Vec::new();
        };
        let is_routed = self.routed.contains(id);
        // While Envoy cannot be asked, what its routes name is taken to be as it was.
        let is_warm = |since| {
            pass.is_confirmed(FileId::Clusters, since) || (is_routed && pass.envoy_wait().is_some())
        };
        let is_tcp = self
            .choice
            .definition
            .as_ref()
            .is_some_and(|service| service.protocol == Protocol::Tcp);
        let entry = self
            .published
            .failover_cluster(&Failover::only(id))
            .filter(|entry| entry.retired.is_none());
        let has_entry = is_tcp || entry.is_some_and(|entry| is_warm(entry.since));
        if !has_entry || !(is_routed || revision.run.reached) {
            return Vec::new();
        }
        ready
            .filter(|instance| {
                pool.endpoints
                    .get(&instance.id)
                    .is_some_and(|member| is_warm(member.since))
            })
            .collect()
    }

    /// Whether routes may lead to the revision now.
    pub(super) fn is_able(&self, id: &RevisionId, pass: &Pass<'a>) -> bool {
        !self.serving(id, pass).is_empty()
    }

    /// Whether a revision is about to be able to serve, so that routes written now would lack it.
    pub fn is_undecided(&self, pass: &Pass<'a>) -> bool {
        let is_pending = |id| {
            self.size(id) > 0 && self.count(id, Instance::is_ready) > 0 && !self.is_able(id, pass)
        };
        // One that has only now been reached is not yet in this pass's routes either.
        let is_trying = self
            .waits
            .iter()
            .any(|wait| matches!(wait, Condition::Reach { .. }));
        (is_trying || self.wanted.keys().any(is_pending))
            && !self.waits.iter().any(Condition::is_unreachable)
    }

    /// Whether an instance that runs has yet to pass or fail its probe.
    pub fn is_unprobed(&self) -> bool {
        let is_unprobed = |id, instance: &Instance<'a>| {
            let runs = instance.container().map_or(self.is_in_play(id), |seen| {
                seen.state == ContainerState::Running
            });
            runs && !instance.is_stopping
                && matches!(instance.state, State::Starting { finding: None })
        };
        self.waits
            .iter()
            .any(|wait| matches!(wait, Condition::FirstLook | Condition::Lookup { .. }))
            || self
                .instances
                .iter()
                .any(|(id, instances)| instances.iter().any(|instance| is_unprobed(id, instance)))
    }

    pub(super) fn list_probes(&self, pass: &mut Pass<'a>) {
        for (id, revision) in self
            .memory
            .revisions
            .iter()
            .filter(|(_, revision)| revision.protocol != Protocol::None)
        {
            for instance in self
                .instances_of(id)
                .iter()
                .filter(|instance| instance.is_live())
            {
                let serving = self.member_address(&instance.id).cloned();
                let place = match &instance.origin {
                    Origin::Container { seen, .. } if seen.state == ContainerState::Created => {
                        continue;
                    }
                    Origin::Container { seen, .. } => {
                        seen.app_address.clone().map(ProbeTarget::Container)
                    }
                    Origin::Endpoint(endpoint) => (serving.is_some() || self.is_in_play(id))
                        .then(|| ProbeTarget::Endpoint(endpoint.clone())),
                };
                let (instance, protocol, health) = (
                    instance.id.clone(),
                    revision.protocol,
                    revision.health.clone(),
                );
                pass.plan.probes.extend(place.map(|place| Probe {
                    instance,
                    target: place,
                    protocol,
                    health,
                    serving,
                }));
            }
        }
    }
}

/// A worker is ready by its image's own check, or by staying up.
fn worker_state<'a>(
    seen: &'a ObservedContainer,
    health: &Health,
    pass: &mut Pass<'a>,
) -> State<'a> {
    match &seen.docker_health {
        Some(DockerHealth::Healthy) => State::Ready { address: None },
        Some(DockerHealth::Starting) => State::Starting {
            finding: Some("its HEALTHCHECK has yet to pass"),
        },
        // Docker does not say since when, so its age stands in.
        Some(DockerHealth::Unhealthy(output)) => State::Failing {
            finding: output,
            since: seen.since,
            refused: false,
        },
        None if pass.has_come(seen.since + health.interval.saturating_mul(health.successes)) => {
            State::Ready { address: None }
        }
        None => State::Starting {
            finding: Some("it has yet to stay up"),
        },
    }
}
