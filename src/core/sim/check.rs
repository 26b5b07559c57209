//! The invariants, judged from the host as it really is. None of the planner's logic is used here.

use std::{collections::BTreeSet, sync::Arc};

use super::{
    reach::{Dangling, Entrance, branches, entrance, named, routed},
    source::{DRAIN, Source},
    world::World,
};
use crate::{
    base::{InstanceId, RevisionId, ServiceName, Timestamp},
    manifest::{Service, Strategy},
    plan::{Job, Plan},
    state::{
        observed::{ContainerRole, ContainerState, JobKey},
        stored::{ServiceState, Update},
    },
    xds::{FileId, Published, ServiceRoute},
};

/// What the checker has witnessed.
#[derive(Default)]
pub struct Ledger {
    pub violation: Option<String>,
    pub created: BTreeSet<InstanceId>,
    pub seen_healthy: BTreeSet<InstanceId>,
    /// The instances that Envoy can now send a request to.
    pub routed: Vec<InstanceId>,
    pub writes: Vec<FileId>,
    /// Revisions whose hook has succeeded since the last edit or command.
    pub migrated: BTreeSet<RevisionId>,
    /// The starts that were last decided under `recreate`. An earlier one is as good as running.
    pub lone_starts: BTreeSet<JobKey>,
    /// Entrances that have served, and where no request may fail until an instance comes to harm.
    pub promised: BTreeSet<Entrance>,
    /// The host has converged, and has since had no cause to change.
    pub is_quiet: bool,
    pub unseen: Unseen,
    pub records_lost: Timestamp,
    pub cold_start: Timestamp,
    /// Revisions that routes named and memory lacked when clusters were written. An edit can bring one
    /// back before Envoy has loaded that write.
    pub forgotten: BTreeSet<RevisionId>,
    pub excused: BTreeSet<String>,
    /// Some memory was lost, or was not yet saved at a crash, since the host last converged.
    pub has_forgotten: bool,
}

/// What has changed behind the controller's back since it last looked.
pub struct Unseen {
    pub containers: bool,
    pub conditions: bool,
    pub envoy: bool,
}

impl Default for Unseen {
    fn default() -> Self {
        Self {
            containers: true,
            conditions: true,
            envoy: true,
        }
    }
}

impl Unseen {
    pub fn set(&mut self) {
        *self = Self::default();
    }

    pub fn is_any(&self) -> bool {
        self.containers || self.conditions || self.envoy
    }
}

impl Ledger {
    pub fn source_changed(&mut self, source: &Source) {
        self.migrated.clear();
        let asked: Vec<_> = source
            .services
            .values()
            .filter_map(|service| gapless_entrance(service))
            .collect();
        self.promised.retain(|entrance| asked.contains(entrance));
    }
}

/// `recreate` and `maintenance` ask for a gap.
pub fn gapless_entrance(service: &Service) -> Option<Entrance> {
    entrance(service)
        .filter(|_| service.strategy != Strategy::Recreate && service.maintenance.is_none())
}

fn has_member(files: &Published, instance: &InstanceId) -> bool {
    let mut parts = files.clusters.iter().flat_map(|file| file.parts.values());
    parts.any(|part| part.content.endpoints().any(|(id, _)| id == instance))
}

impl World {
    pub fn violate(&mut self, what: String) {
        self.note(format_args!("VIOLATION {what}"));
        self.ledger.violation.get_or_insert(what);
    }

    /// After each change to what Envoy holds.
    pub fn check_envoy(&mut self) {
        self.ledger.unseen.envoy = true;
        let (routed, dangling) = routed(&self.host.envoy.held);
        // A name that could not be kept stays excused until Envoy lets go of it.
        let names = dangling
            .iter()
            .map(|name| (format!("{name:?}"), self.is_beyond_knowing(name)));
        let (excused, faults): (Vec<_>, Vec<_>) =
            names.partition(|(name, is_excused)| *is_excused || self.ledger.excused.contains(name));
        self.ledger.excused = excused.into_iter().map(|(name, _)| name).collect();
        self.ledger.routed = routed;
        if let Some((name, _)) = faults.first() {
            return self.violate(format!(
                "3: a route names a cluster that Envoy lacks: {name}"
            ));
        }
        if let Some(id) = self
            .ledger
            .routed
            .iter()
            .find(|id| !self.ledger.seen_healthy.contains(id))
        {
            return self.violate(format!("1: {id} gets traffic and was never seen healthy"));
        }
        let mut promised = self
            .ledger
            .promised
            .iter()
            .filter(|_| self.host.envoy.is_up());
        if let Some(entrance) = promised.find(|entrance| !self.serves(entrance)) {
            self.violate(format!(
                "4: requests to {entrance:?} fail, and no instance came to harm"
            ));
        }
    }

    /// The exception to invariant 3, until Envoy has left the routes whose records were lost: nobody
    /// can keep the name of a revision that is forgotten too, or make one lead to no instance at all.
    /// And an Envoy that starts before a full disk has taken the new listeners opens the old TCP ones.
    fn is_beyond_knowing(&self, Dangling { service, path }: &Dangling<'_>) -> bool {
        let held = &self.host.envoy.held;
        let is_stale = held
            .files()
            .any(|file| file.config_version().timestamp() <= self.ledger.records_lost);
        let memory = self.memory_of(service);
        let named = path.iter().flat_map(|path| [&path.primary, &path.fallback]);
        let is_forgotten = |id| self.ledger.forgotten.contains(id) || !self.remembers(service, id);
        let has_pool = |id| {
            held.clusters_of(service)
                .is_some_and(|clusters| clusters.revisions.contains_key(id))
        };
        let mut could_answer = named
            .clone()
            .chain(memory.iter().flat_map(|memory| &memory.default_slot));
        let has_old_listeners = self.ledger.cold_start > self.ledger.records_lost
            && held
                .listeners
                .as_ref()
                .is_some_and(|file| file.config_version.timestamp() <= self.ledger.records_lost);
        is_stale
            && ((path.is_none() && has_old_listeners)
                || named.clone().any(is_forgotten)
                || !could_answer.any(has_pool))
    }

    fn memory_of(&self, service: &ServiceName) -> Option<&Arc<ServiceState>> {
        self.controller
            .remembered
            .services
            .get(service)
            .or(self.saved.services.get(service))
    }

    fn remembers(&self, service: &ServiceName, id: &RevisionId) -> bool {
        self.memory_of(service)
            .is_some_and(|memory| memory.revisions.contains_key(id))
    }

    /// The exceptions to invariant 4 while the records are lost. If Envoy goes too, the host comes up
    /// as for the first time. If the memory goes too, nothing is left that tells of endpoints, or of
    /// the hosts of a service that the source has dropped.
    pub fn doubt_promises(&mut self) {
        let is_traceless = |id| {
            let container = self.host.containers.get(id);
            container.is_none_or(|seen| !self.source.services.contains_key(&seen.identity.service))
        };
        let is_gone = !self.host.envoy.is_up()
            || (self.ledger.has_forgotten && self.ledger.routed.iter().any(is_traceless));
        if is_gone && self.records.listeners.is_none() {
            self.ledger.promised.clear();
        }
    }

    pub fn serves(&self, entrance: &Entrance) -> bool {
        let branches = branches(&self.host.envoy.held, entrance);
        !branches.is_empty()
            && branches
                .iter()
                .all(|branch| branch.instances.iter().any(|id| self.is_healthy(id)))
    }

    pub fn check_write(&mut self, file: FileId) {
        self.ledger.writes.push(file);
        if file == FileId::Clusters {
            let lacked =
                named(&self.host.envoy.held).filter(|(service, id)| !self.remembers(service, id));
            let lacked: Vec<_> = lacked.map(|(_, id)| id.clone()).collect();
            self.ledger.forgotten.extend(lacked);
        }
        if self.ledger.is_quiet {
            self.violate(format!("8: a converged host writes {file}"));
        }
    }

    /// Just before a job first acts. Of invariant 6, the filter on the label is the Docker adapter's.
    pub fn check_job(&mut self, job: &Job) {
        match job {
            Job::Start(_) | Job::Remove { .. } if self.ledger.is_quiet => {
                self.violate(format!(
                    "5: {:?}, though only the view of the host has changed",
                    job.key()
                ));
            }
            Job::Remove { instance, .. } | Job::Unpause(instance)
                if !self.ledger.created.contains(instance) =>
            {
                self.violate(format!("6: {instance} is not this controller's"));
            }
            Job::RemoveImage(image) if image.reference.starts_with("local") => {
                self.violate(format!("6: {} is not this controller's", image.reference));
            }
            Job::Remove { instance, .. } => self.check_stop(instance),
            Job::Start(start)
                if start.identity.role == ContainerRole::PreStart
                    && self.ledger.migrated.contains(&start.identity.revision) =>
            {
                let mut hooks = self.host.containers.values();
                if !hooks.any(|seen| seen.identity == start.identity) {
                    self.violate(format!(
                        "the hook of {} runs again",
                        start.identity.revision
                    ));
                }
            }
            _ => {}
        }
    }

    fn check_stop(&mut self, instance: &InstanceId) {
        let state = self.host.containers.get(instance).map(|seen| seen.state);
        if !matches!(
            state,
            Some(ContainerState::Running | ContainerState::Paused)
        ) {
            return;
        }
        if has_member(&self.host.envoy.held, instance)
            || has_member(&self.host.envoy.disk, instance)
        {
            self.violate(format!("2: {instance} is stopped while Envoy can reach it"));
        }
        if self
            .requests
            .iter()
            .any(|request| request.instance == *instance && self.now < request.began + DRAIN)
        {
            self.violate(format!("2: {instance} is stopped with a request in flight"));
        }
    }

    pub fn check_effect(&mut self, job: &Job) {
        match job {
            Job::StartEnvoy => {
                self.ledger.cold_start = self.now;
                self.check_envoy();
            }
            Job::ReplaceEnvoy | Job::StopPredecessor => self.check_envoy(),
            Job::Start(start) if self.ledger.lone_starts.contains(&job.key()) => {
                let name = &start.identity.service;
                let definition = self
                    .saved
                    .services
                    .get(name)
                    .and_then(|memory| memory.definition.as_ref());
                let running = self.host.containers.values().filter(|seen| {
                    seen.identity.service == *name
                        && matches!(seen.state, ContainerState::Running | ContainerState::Paused)
                });
                if definition.is_some_and(|service| service.strategy == Strategy::Recreate)
                    && running.count() > 1
                {
                    self.violate(format!("{name} has `recreate`, and runs twice"));
                }
            }
            Job::Unpause(_) => self.ledger.unseen.conditions = true,
            _ => {}
        }
    }

    /// Once the controller has taken in the plan's updates.
    pub fn note_job(&mut self, job: &Job) {
        let Job::Start(start) = job else { return };
        let memory = self
            .controller
            .remembered
            .services
            .get(&start.identity.service);
        match memory
            .and_then(|memory| memory.definition.as_ref())
            .map(|service| service.strategy)
        {
            Some(Strategy::Recreate) => self.ledger.lone_starts.insert(job.key()),
            _ => self.ledger.lone_starts.remove(&job.key()),
        };
    }

    /// A switch is only the early part of a whole pass, so that pass must agree with it.
    pub fn check_switch(&mut self, switch: &Plan, whole: &Plan) {
        let [(early_files, early), (late_files, late)] = [switch, whole].map(|plan| {
            let mut published = self.controller.observed.published.clone();
            let mut remembered = self.controller.remembered.clone();
            plan.files
                .iter()
                .for_each(|file| published.record(file.clone()));
            plan.updates
                .iter()
                .for_each(|update| remembered.apply(update.clone()));
            (published, remembered)
        });
        for name in switch.services.iter().map(|service| &service.name) {
            let differs = |door: &ServiceRoute| {
                late_files.routes_of(name).any(|other| {
                    other.listener_keys == door.listener_keys && other.action != door.action
                })
            };
            let notices = whole
                .notices
                .iter()
                .filter(|notice| notice.service == *name);
            let faults = [
                (early_files.routes_of(name).any(differs), "routes"),
                (
                    early.services.get(name) != late.services.get(name),
                    "memory",
                ),
                (
                    early.host.before.get(name) != late.host.before.get(name),
                    "way back",
                ),
                (
                    early.host.objects.definitions() != late.host.objects.definitions(),
                    "gateways",
                ),
                (!notices.eq(&switch.notices), "notices"),
            ];
            for (_, what) in faults.into_iter().filter(|(is_so, _)| *is_so) {
                self.violate(format!(
                    "the switch of {name} and the whole pass differ in their {what}"
                ));
            }
        }
    }

    pub fn check_plan(&mut self, plan: &Plan) {
        let (observed, overrides) = (
            &self.controller.observed,
            &self.controller.remembered.host.overrides,
        );
        let is_blind = observed.containers.is_none() || observed.docker_error.is_some();
        let stops = is_blind
            && plan
                .jobs
                .iter()
                .any(|job| matches!(job, Job::Remove { .. }));
        let forgets = plan.updates.iter().any(|update| {
            matches!(update, Update::Service(name, None) if !self.desired.is_complete && !overrides.contains_key(name))
        });
        if stops || forgets {
            self.violate("5: something is removed for want of knowing".to_owned());
        }
        // The exception: a controller cannot know of a fault until it has looked.
        if !plan.is_converged()
            || !plan.updates.is_empty()
            || self.ledger.unseen.is_any()
            || !self.desired.is_complete
        {
            return;
        }
        match self.difference() {
            Some(difference) => self.violate(format!("a false \"converged\": {difference}")),
            None if self.controller.remembered.host.overrides.is_empty()
                && self.saved.host.overrides.is_empty() =>
            {
                self.ledger.promised.extend(
                    self.source
                        .services
                        .values()
                        .filter_map(|service| gapless_entrance(service)),
                );
            }
            None => {}
        }
    }
}
