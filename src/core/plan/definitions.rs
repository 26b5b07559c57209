//! Which definition of each service is in force: the source's, the last good one, or none.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{Condition, Desired, pass::Pass};
use crate::{
    base::{ServiceName, Timestamp},
    manifest::{Service, Strategy},
    state::{
        status::Phase,
        stored::{Definition, HostState, StoredState, Update},
    },
    xds::{HostMatch, Listener, ListenerKey},
};

pub struct Definitions<'a> {
    desired: &'a Desired,
    remembered: &'a StoredState,
    host: HostState,
    progress: BTreeMap<ServiceName, Readiness>,
}

/// How far a service is, as those that depend on it see it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Readiness {
    Converged,
    /// It has no ready instance, and may soon have.
    ComingUp,
    Unsettled,
}

#[derive(Default)]
pub struct Choice {
    pub definition: Definition,
    pub absent_since: Option<Timestamp>,
    pub is_leaving: bool,
    /// The source asks for it now, rather than having done so once.
    pub is_asked_for: bool,
    /// `rollback --all` chose the definition.
    pub is_restored: bool,
    /// Nothing new may start until this dependency converges.
    pub held_by: Option<ServiceName>,
    /// Not even a repair may start until this dependency is up, as after a reboot.
    pub follows: Option<ServiceName>,
    /// A service that has left the source still runs on its volume, as after a rename.
    pub succeeds: Option<ServiceName>,
    pub wait: Option<Condition>,
}

impl<'a> Definitions<'a> {
    pub fn new(desired: &'a Desired, remembered: &'a StoredState) -> Self {
        let mut host = HostState::clone(&remembered.host);
        host.overrides
            .retain(|name, pin| pin.still_applies(desired.services.get(name), desired.is_complete));
        Self {
            desired,
            remembered,
            host,
            progress: BTreeMap::new(),
        }
    }

    /// Every definition that is or may come to be in force.
    pub fn all(&self) -> impl Iterator<Item = &Arc<Service>> {
        let remembered = self
            .remembered
            .services
            .values()
            .filter_map(|memory| memory.definition.as_ref());
        self.desired.services.values().chain(remembered)
    }

    pub fn choose_objects(&mut self, pass: &mut Pass<'_>) -> super::objects::Objects {
        super::objects::choose(self.desired, &mut self.host, pass)
    }

    pub fn has_gateway(&self) -> bool {
        self.host
            .objects
            .kept
            .values()
            .any(|kept| kept.definition.gateway().is_some())
    }

    fn asked(&self, name: &ServiceName) -> Option<&Arc<Service>> {
        match self.host.overrides.get(name) {
            Some(pin) => pin.restored.as_ref(),
            None => self.desired.services.get(name),
        }
    }

    fn last_good(&self, name: &ServiceName) -> Option<&'a Arc<Service>> {
        self.remembered.services.get(name)?.definition.as_ref()
    }

    /// Every service of which there is any trace, each after those that it depends on.
    pub fn in_dependency_order(&self, pass: &Pass<'_>) -> Vec<ServiceName> {
        let published = &pass.observed.published;
        let mut unvisited: BTreeSet<&ServiceName> = (self.desired.services.keys())
            .chain(self.host.overrides.keys())
            .chain(self.remembered.services.keys())
            .chain(pass.containers.keys().copied())
            .chain(published.clusters.iter().flat_map(|file| file.parts.keys()))
            .chain(published.tables.values().flat_map(|file| file.parts.keys()))
            .collect();
        let mut order = Vec::with_capacity(unvisited.len());
        while let Some(root) = unvisited.pop_first() {
            let mut path = vec![root];
            while let Some(name) = path.last().copied() {
                let definition = self.asked(name).or(self.last_good(name));
                let mut dependencies = definition.iter().flat_map(|service| &service.depends_on);
                match dependencies.find_map(|dependency| unvisited.take(dependency)) {
                    Some(dependency) => path.push(dependency),
                    None => order.extend(path.pop().cloned()),
                }
            }
        }
        order
    }

    pub fn note_progress(&mut self, name: &ServiceName, readiness: Readiness) {
        self.progress.insert(name.clone(), readiness);
    }

    pub fn choose(&mut self, name: &ServiceName, pass: &mut Pass<'_>) -> Choice {
        let last_good = self.last_good(name);
        let is_restored = self.host.overrides.contains_key(name);
        let mut choice = match self.asked(name).cloned() {
            // What runs must be in the routes that replace lost ones, so it needs a definition now.
            Some(asked)
                if last_good.is_none()
                    && pass.routes_are_unknown()
                    && pass.containers.contains_key(name) =>
            {
                self.choose_asked(asked.clone(), Some(&asked), is_restored)
            }
            Some(asked) => self.choose_asked(asked, last_good, is_restored),
            None => self.choose_absent(name, is_restored, pass),
        };
        choice.follows = choice
            .definition
            .as_ref()
            .and_then(|service| self.dependency(service, Readiness::ComingUp));
        choice.succeeds = choice
            .definition
            .as_ref()
            .and_then(|service| self.predecessor(service, pass));

        let in_force = choice.definition.as_ref().filter(|_| !choice.is_leaving);
        // One that runs and was forgotten is not new, and `rollback --all` must not remove it.
        let is_recovered = last_good.is_none()
            && (pass.containers.contains_key(name)
                || pass.observed.published.clusters_of(name).is_some());
        if in_force != last_good && !is_restored && !is_recovered && self.host.begin_change() {
            self.host
                .before
                .entry(name.clone())
                .or_insert_with(|| last_good.cloned());
        }
        choice
    }

    fn predecessor(&self, service: &Service, pass: &Pass<'_>) -> Option<ServiceName> {
        let has_served = self
            .remembered
            .services
            .get(&service.name)
            .is_some_and(|memory| memory.stable().is_some());
        if service.strategy != Strategy::Recreate
            || has_served
            || self.asked(&service.name).is_none()
        {
            return None;
        }
        let mut unlisted = pass
            .containers
            .keys()
            .filter(|name| self.asked(name).is_none())
            .filter_map(|name| self.last_good(name));
        unlisted
            .find(|old| must_take_turns(old, service))
            .map(|old| old.name.clone())
    }

    fn dependency(&self, service: &Service, readiness: Readiness) -> Option<ServiceName> {
        service
            .depends_on
            .iter()
            .find(|name| self.progress.get(*name) == Some(&readiness))
            .cloned()
    }

    fn choose_asked(
        &self,
        asked: Arc<Service>,
        last_good: Option<&Arc<Service>>,
        is_restored: bool,
    ) -> Choice {
        let unsettled = self
            .dependency(&asked, Readiness::ComingUp)
            .or(self.dependency(&asked, Readiness::Unsettled));
        // A rollback waits for nothing.
        let held_by = unsettled.filter(|_| !is_restored);
        let is_held = held_by.is_some() && last_good != Some(&asked);
        Choice {
            definition: if is_held {
                last_good.cloned()
            } else {
                Some(asked)
            },
            is_asked_for: true,
            is_restored,
            wait: held_by
                .clone()
                .filter(|_| is_held)
                .map(Condition::Dependency),
            held_by,
            ..Choice::default()
        }
    }

    fn choose_absent(&self, name: &ServiceName, is_restored: bool, pass: &mut Pass<'_>) -> Choice {
        let definition = self.last_good(name).cloned();
        if is_restored {
            return Choice {
                definition,
                is_leaving: true,
                is_restored,
                ..Choice::default()
            };
        }
        if !self.desired.is_complete {
            let wait = if definition.is_some() {
                Condition::Source
            } else {
                Condition::Undefined
            };
            return Choice {
                definition,
                wait: Some(wait),
                ..Choice::default()
            };
        }
        let since = self
            .remembered
            .services
            .get(name)
            .and_then(|memory| memory.absent_since)
            .unwrap_or(pass.now);
        let due = since + self.desired.remove_after;
        let wait = if !pass.has_come(due) {
            Some(Condition::Removal {
                left: due.since(pass.now),
            })
        } else {
            self.is_still_needed(name, pass)
                .then_some(Condition::Handover)
        };
        Choice {
            definition,
            absent_since: Some(since),
            is_leaving: wait.is_none(),
            wait,
            ..Choice::default()
        }
    }

    /// A service stops after those that depend on it, and after one that takes over its hosts, as
    /// in a rename, is ready to.
    fn is_still_needed(&self, name: &ServiceName, pass: &Pass<'_>) -> bool {
        let is_planned_first =
            |other: &Service| self.asked(&other.name).is_some() || !self.depends(name, &other.name);
        let mut dependants = self
            .remembered
            .services
            .values()
            .filter_map(|memory| memory.definition.as_ref());
        let has_successor = |successor: &Arc<Service>| {
            if self
                .last_good(name)
                .is_some_and(|old| must_take_turns(old, successor))
            {
                return false;
            }
            let (Some(listen), hosts) = (successor.listen, HostMatch::all_of(&successor.hosts))
            else {
                return false;
            };
            let published = &pass.observed.published;
            published.has_listener(&Listener::tcp(listen, name.clone()))
                || published.routes_of(name).any(|door| {
                    door.listener_keys.contains(&ListenerKey::Public(listen))
                        && door.hosts.iter().any(|host| hosts.contains(host))
                })
        };
        // Unknown routes may be any that a successor waits to take over.
        let may_have_successor = self
            .last_good(name)
            .is_some_and(|service| service.listen.is_some())
            && pass.routes_are_unknown();
        may_have_successor
            || dependants.any(|other| other.depends_on.contains(name) && is_planned_first(other))
            || self.is_led_to(name, pass)
            || self.desired.services.values().any(has_successor)
    }

    /// A gateway keeps to a service until the one that replaces it is ready, if the two can run together.
    fn is_led_to(&self, name: &ServiceName, pass: &Pass<'_>) -> bool {
        let is_in_the_way = |old: &Arc<Service>| {
            self.desired
                .services
                .values()
                .any(|new| must_take_turns(old, new))
        };
        pass.observed
            .published
            .gateway_listeners()
            .any(|(_, site)| site.content.services().contains(name))
            && !self.last_good(name).is_some_and(is_in_the_way)
    }

    /// Definitions from different times can depend on each other, and neither may wait for ever.
    fn depends(&self, service: &ServiceName, on: &ServiceName) -> bool {
        self.last_good(service)
            .is_some_and(|service| service.depends_on.contains(on))
    }

    pub fn conclude(mut self, pass: &mut Pass<'_>) {
        let plan = &pass.plan;
        // One service that has failed must not merge all later releases into one change.
        let has_failed = plan
            .services
            .iter()
            .any(|service| service.phase == Phase::Failed);
        let is_at_rest = |phase| {
            matches!(phase, Phase::Converged | Phase::Failed)
                || (has_failed && phase == Phase::Waiting)
        };
        let is_quiet =
            plan.conditions.is_empty() && plan.files.is_empty() && plan.updates.is_empty();
        if is_quiet
            && (!plan.services.is_empty() || self.has_gateway())
            && self.host.objects == self.remembered.host.objects
            && plan
                .services
                .iter()
                .all(|service| is_at_rest(service.phase))
            && plan
                .gateways
                .iter()
                .all(|gateway| is_at_rest(gateway.phase))
        {
            let short = plan
                .services
                .iter()
                .filter(|service| service.phase != Phase::Converged);
            (self.host.settled, self.host.unconverged) =
                (true, short.map(|service| service.name.clone()).collect());
        }
        if self.host != *self.remembered.host {
            pass.plan.updates.push(Update::Host(Arc::new(self.host)));
        }
    }
}

/// Two databases on one volume would ruin it.
fn must_take_turns(old: &Service, new: &Service) -> bool {
    [old.strategy, new.strategy] == [Strategy::Recreate; 2]
        && old
            .written_volumes()
            .any(|volume| new.written_volumes().any(|other| other == volume))
}
