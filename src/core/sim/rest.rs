//! The checks that hold once the controller and Envoy have caught up with the host.

use std::collections::BTreeMap;

use super::{
    check::gapless_entrance,
    reach::{self, Entrance, branches, entrance, has_write},
    world::World,
};
use crate::{
    base::{RevisionId, Weight},
    manifest::{Protocol, Service, Version},
    state::{
        observed::{ContainerRole, ContainerState, JobKey, JobResult},
        stored::ServiceState,
    },
};

impl World {
    /// How the host differs from the source. What a rollback has pinned need only serve.
    pub fn difference(&self) -> Option<String> {
        let remembered = &self.controller.remembered;
        if !remembered.host.overrides.is_empty() {
            return None;
        }
        let mut strays = self.host.containers.values();
        if let Some(stray) =
            strays.find(|seen| !self.source.services.contains_key(&seen.identity.service))
        {
            return Some(format!(
                "{} of {} is left",
                stray.id, stray.identity.service
            ));
        }
        let entrances: Vec<_> = self
            .source
            .services
            .values()
            .filter_map(|service| service.listen)
            .collect();
        let mut open = self
            .host
            .envoy
            .held
            .all_listeners()
            .filter_map(|listener| listener.address());
        if let Some(address) = open.find(|address| !entrances.contains(address)) {
            return Some(format!("{address} is still open"));
        }
        self.source.services.values().find_map(|service| {
            let memory = remembered.services.get(&service.name);
            let entrance = entrance(service).filter(|_| service.maintenance.is_none());
            let difference = match entrance {
                Some(entrance) if !self.serves(&entrance) => Some("it does not serve".to_owned()),
                _ if memory.is_some_and(|memory| memory.pin.is_some()) => None,
                _ => {
                    let standby =
                        memory.and_then(|memory| Some(&memory.standby.as_ref()?.revision));
                    self.wrong_containers(service, standby)
                        .or_else(|| self.wrong_split(service, &entrance?))
                }
            };
            Some(format!("{}: {}", service.name, difference?))
        })
    }

    fn wrong_containers(&self, service: &Service, standby: Option<&RevisionId>) -> Option<String> {
        let mut found = BTreeMap::<_, u32>::new();
        for seen in self
            .host
            .containers
            .values()
            .filter(|seen| seen.identity.service == service.name)
        {
            let identity = &seen.identity;
            let is_asked_for = matches!(service.versions.get(&identity.version),
                Some(Version::Container(container)) if self.specs[&identity.revision] == container.spec);
            let is_well = if service.protocol == Protocol::None {
                seen.state == ContainerState::Running
            } else {
                self.is_healthy(&seen.id)
            };
            // A standby can differ from its successor in nothing that a container's own settings show.
            let has_successor = || {
                self.host.containers.values().any(|other| {
                    (&other.identity.service, &other.identity.version)
                        == (&identity.service, &identity.version)
                        && other.identity.revision != identity.revision
                })
            };
            if standby == Some(&identity.revision) && (!is_asked_for || has_successor()) {
                continue;
            }
            if !is_asked_for || !is_well || identity.role == ContainerRole::PreStart {
                return Some(format!("{} should not be there", seen.id));
            }
            *found.entry(&identity.version).or_default() += 1;
        }
        service.versions.iter().find_map(|(name, version)| {
            let (Version::Container(container), found) =
                (version, found.get(name).copied().unwrap_or(0))
            else {
                return None;
            };
            (found != container.replicas)
                .then(|| format!("{name} has {found} of {} instances", container.replicas))
        })
    }

    fn wrong_split(&self, service: &Service, entrance: &Entrance) -> Option<String> {
        let mut asked: BTreeMap<_, _> = service
            .canary
            .iter()
            .map(|(name, share)| (name, *share))
            .collect();
        asked.insert(
            &service.default,
            service
                .canary
                .values()
                .fold(Weight::ALL, |left, share| left.minus(*share)),
        );
        asked.retain(|_, share| *share > Weight::NONE);
        let branches = branches(&self.host.envoy.held, entrance);
        let own = branches
            .iter()
            .filter(|branch| *branch.service == service.name);
        let found: BTreeMap<_, _> = own.map(|branch| (branch.version, branch.share)).collect();
        (found != asked).then(|| format!("its split is {found:?}"))
    }

    /// Invariant 4 after instances have come to harm. The exception is the time that the controller
    /// needs to see it and Envoy to load the answer, so it is judged only once both have.
    pub fn check_at_rest(&mut self) {
        let (envoy, outages) = (&self.host.envoy, &self.outages);
        let is_current = envoy.held.files().all(|held| has_write(&envoy.disk, &held));
        let is_troubled =
            self.now < outages.docker.max(outages.admin) || self.records.listeners.is_none();
        if !self.is_at_rest() || !envoy.is_up() || !is_current || is_troubled {
            return;
        }
        let remembered = &self.controller.remembered;
        self.ledger.is_quiet |= self.controller.plan.is_converged()
            && self.desired.is_complete
            && self.saved == *remembered
            && remembered
                .services
                .values()
                .all(|memory| memory.standby.is_none());
        // A probe through Envoy that an outage spoilt is part of that time, until it has been repeated.
        let mut jobs = self.controller.observed.jobs.iter();
        if jobs.any(|(key, job)| {
            matches!(
                (key, &job.last),
                (JobKey::ProbeViaEnvoy(_), Some(JobResult::Failed { .. }))
            )
        }) {
            return;
        }
        let fault = remembered
            .services
            .values()
            .find_map(|memory| self.wrong_fallback(memory));
        fault
            .into_iter()
            .for_each(|fault| self.violate(format!("4: {fault}")));
    }

    /// The stored state says which revisions are meant to take traffic.
    fn wrong_fallback(&self, memory: &ServiceState) -> Option<String> {
        let service = memory
            .definition
            .as_ref()
            .filter(|_| memory.absent_since.is_none())?;
        // `rollback --all` takes away a service that the latest change added.
        if self
            .controller
            .remembered
            .host
            .overrides
            .get(&service.name)
            .is_some_and(|pin| pin.restored.is_none())
        {
            return None;
        }
        let (held, entrance) = (&self.host.envoy.held, gapless_entrance(service)?);
        let canaries = service
            .canary
            .iter()
            .filter(|(_, share)| **share > Weight::NONE && memory.pin.is_none());
        let holders = canaries
            .clone()
            .filter_map(|(name, _)| memory.version_slots.get(name))
            .flatten();
        let standby = memory.standby.iter().map(|standby| &standby.revision);
        let meant: Vec<_> = memory
            .default_slot
            .iter()
            .chain(holders)
            .chain(standby)
            .collect();

        let default =
            Some(&service.default).filter(|_| memory.failure.is_none() && memory.pin.is_none());
        let asked = canaries.map(|(name, _)| name).chain(default);
        let incoming = asked.filter_map(|name| memory.desired.get(name)?.revision.as_ref());
        let incoming: Vec<_> = incoming
            .chain(memory.pin.iter().map(|pin| &pin.to))
            .collect();
        // Of two services that ask for one entrance, as in a rename, only one can have it.
        let mut all = self
            .controller
            .remembered
            .services
            .values()
            .filter_map(|other| other.definition.as_ref());
        let branches = branches(held, &entrance);
        if all.any(|other| {
            other.name != service.name && reach::entrance(other).as_ref() == Some(&entrance)
        }) || branches
            .iter()
            .any(|branch| *branch.service != service.name)
        {
            return None;
        }
        let mut used = branches.iter().flat_map(|branch| &branch.revisions);
        if let Some(revision) = used.find(|id| !meant.contains(id) && !incoming.contains(id)) {
            return Some(format!("{revision} takes traffic that is not meant for it"));
        }
        let is_open = held
            .all_listeners()
            .any(|listener| listener.address() == service.listen);
        let healthy = self.host.containers.values().find(|seen| {
            meant.contains(&&seen.identity.revision)
                && seen.identity.role != ContainerRole::PreStart
                && self.is_healthy(&seen.id)
        })?;
        (is_open && !self.serves(&entrance)).then(|| {
            format!(
                "{} of {} is healthy, and requests fail",
                healthy.id, service.name
            )
        })
    }
}
