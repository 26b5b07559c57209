//! One service's part of a planning pass. [`ServicePass::decide`] and
//! [`ServicePass::follow_through`] read as the release does.

mod clusters;
mod crashes;
mod discovered;
mod gateway;
mod hook;
mod images;
mod instances;
mod lanes;
mod reach;
mod release;
mod report;
mod retiring;
mod revisions;
mod rollout;
mod starting;
mod tcp;
mod traffic;
mod warming;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use self::{instances::Instance, traffic::Traffic};
use super::{
    Action, Condition, Notice, NoticeKind,
    changes::{changed_fields, quiet_fields},
    definitions::{Choice, Readiness},
    pass::Pass,
};
use crate::{
    analysis::Reading,
    base::{InstanceId, RevisionId, ServiceName},
    manifest::{Protocol, Service, Version},
    state::{
        observed::ObservedContainer,
        status::{Phase, Role, RolloutStatus},
        stored::ServiceState,
    },
    xds::{Listener, Proxy, ServiceClusters, ServiceRoute},
};

pub struct ServicePass<'a> {
    pub name: ServiceName,
    choice: Choice,
    memory: ServiceState,
    /// Too little is known to change anything, so all stays as it was published.
    pub is_frozen: bool,
    instances: BTreeMap<RevisionId, Vec<Instance<'a>>>,
    hooks: Vec<&'a ObservedContainer>,
    published: Arc<ServiceClusters>,
    pub published_doors: Vec<&'a ServiceRoute>,
    /// Whether Envoy holds the service's part of what is published.
    routes_confirmed: bool,
    clusters_confirmed: bool,
    /// The revisions that the published routes lead to.
    routed: BTreeSet<RevisionId>,
    /// What should run.
    wanted: BTreeMap<RevisionId, Want>,
    /// The instances that make up `wanted`. All others retire.
    kept: BTreeSet<InstanceId>,
    traffic: Traffic,
    pub doors: Vec<ServiceRoute>,
    pub listeners: Vec<Listener>,
    /// A tcp gateway leads to it, or is about to.
    pub has_tcp_gateway: bool,
    pub clusters: Arc<ServiceClusters>,
    /// Envoy has confirmed the very routes that this pass asks for.
    routes_are_in_force: bool,
    waits: Vec<Condition>,
    rollout: Option<RolloutStatus>,
    counts: Option<&'a BTreeMap<RevisionId, Reading>>,
}

#[derive(Clone, Copy)]
struct Want {
    size: u32,
    role: Role,
}

impl<'a> ServicePass<'a> {
    /// Decides what should run and who should get the traffic, and starts what is missing.
    pub fn decide(name: ServiceName, choice: Choice, pass: &mut Pass<'a>) -> Self {
        let mut this = Self::new(name, choice, pass);
        this.accept_definition(pass);
        this.adopt_containers(pass);
        this.adopt_endpoints();
        this.follow_lookups(pass);
        this.find_instances(pass);
        this.freeze_if_blind(pass);
        if let Some(service) = this.in_force().filter(|_| !this.is_frozen) {
            this.resolve_versions(&service, pass);
            this.find_instances(pass);
            this.note_crashes(&service, pass);
            this.track_warming(&service, pass);
            let shares = this.hand_over(&service, pass);
            this.run_hooks(&service, pass);
            this.start_missing(&service, pass);
            this.traffic = this.share_traffic(&service, shares, pass);
        }
        this.list_lookups(pass);
        this
    }

    /// With the doors settled: shapes the clusters, judges a rollout, and retires what is idle.
    pub fn follow_through(&mut self, pass: &mut Pass<'a>) {
        if self.is_frozen {
            return;
        }
        self.check_routes(pass);
        self.shape_clusters(pass);
        if let Some(service) = self.in_force() {
            self.read_counts(&service, pass);
            self.judge_rollout(&service, pass);
            // Last, as it makes a revision able to serve, which this pass's routes do not yet show.
            self.reach_pools(pass);
        }
        self.retire_instances(pass);
        self.retire_hooks(pass);
        self.forget_revisions(pass);
        self.clean_images(pass);
    }

    fn new(name: ServiceName, choice: Choice, pass: &Pass<'a>) -> Self {
        let memory = pass
            .remembered
            .services
            .get(&name)
            .map(|memory| ServiceState::clone(memory));
        let published = pass
            .observed
            .published
            .clusters_of(&name)
            .cloned()
            .unwrap_or_default();
        let published_doors: Vec<_> = pass.observed.published.routes_of(&name).collect();
        let paths = published_doors
            .iter()
            .filter_map(|door| door.action.proxy())
            .flat_map(Proxy::failovers);
        let by_route = paths.flat_map(|path| [&path.primary, &path.fallback]);
        let routed = by_route
            .chain(published.tcp.iter().flat_map(|tcp| tcp.revisions()))
            .cloned()
            .collect();
        Self {
            routes_confirmed: pass.routes_confirmed(&name),
            clusters_confirmed: pass.clusters_confirmed(&name),
            published_doors,
            name,
            waits: choice.wait.iter().cloned().collect(),
            choice,
            memory: memory.unwrap_or_default(),
            is_frozen: false,
            instances: BTreeMap::new(),
            hooks: Vec::new(),
            clusters: published.clone(),
            published,
            routed,
            wanted: BTreeMap::new(),
            kept: BTreeSet::new(),
            traffic: Traffic::default(),
            doors: Vec::new(),
            listeners: Vec::new(),
            has_tcp_gateway: false,
            routes_are_in_force: false,
            rollout: None,
            counts: None,
        }
    }

    /// The definition to converge on. There is none for a service that is being removed.
    pub fn in_force(&self) -> Option<Arc<Service>> {
        self.choice
            .definition
            .clone()
            .filter(|_| !self.choice.is_leaving)
    }

    pub fn needs_envoy(&self) -> bool {
        self.in_force().is_some_and(|service| service.needs_envoy())
    }

    pub fn is_asked_for(&self) -> bool {
        self.choice.is_asked_for
    }

    fn accept_definition(&mut self, pass: &mut Pass<'a>) {
        self.memory.absent_since = self.choice.absent_since;
        let Some(new) = self.choice.definition.clone() else {
            return;
        };
        let Some(old) = self.memory.definition.replace(new.clone()) else {
            return self.notice(pass, NoticeKind::Changed, None, "added".to_owned());
        };
        if old == new {
            return;
        }
        let changes = changed_fields(&old, &new);
        if !changes.is_empty() {
            self.notice(pass, NoticeKind::Changed, None, changes.join(", "));
        }
        if let quiet @ [_, ..] = quiet_fields(&changes).as_slice() {
            self.step(
                pass,
                Action::Configure,
                format!("apply the new {}", quiet.join(", ")),
            );
        }
        self.scale_stand_in(&old, &new);
        if old.pre_start != new.pre_start {
            self.retry_failed_hooks();
        }
    }

    fn freeze_if_blind(&mut self, pass: &Pass<'a>) {
        let is_undefined = self.choice.definition.is_none() && !self.choice.is_leaving;
        let is_unlisted = pass.observed.containers.is_none() && self.uses_docker();
        let is_unprobed = self.all_instances().any(Instance::is_unknown);
        self.is_frozen = is_undefined || is_unlisted || is_unprobed;
        if is_unlisted || is_unprobed {
            self.wait(Condition::FirstLook);
        }
    }

    fn uses_docker(&self) -> bool {
        let mut versions = self
            .choice
            .definition
            .iter()
            .flat_map(|service| service.versions.values());
        let mut active = self.memory.revisions.iter().filter(|(id, _)| {
            !self.memory.history.contains(id) || self.published.revisions.contains_key(id)
        });
        versions.any(|version| matches!(version, Version::Container(_)))
            || self
                .published
                .revisions
                .values()
                .any(|pool| pool.external_servers.is_empty())
            || active.any(|(_, revision)| revision.image_id().is_some())
    }

    /// How far the service is by what [`Self::decide`] has found. A drain holds up nobody.
    pub fn readiness(&self, pass: &Pass<'a>) -> Readiness {
        let phase = self
            .waits
            .iter()
            .filter(|wait| **wait != Condition::Source)
            .map(Condition::phase)
            .max();
        let is_worker = self
            .in_force()
            .is_none_or(|service| service.protocol == Protocol::None);
        let is_routed = is_worker || (self.split_is_published() && self.is_confirmed());
        match phase {
            // A rollout names what it waits for only later in the pass.
            None if is_routed && !self.is_undecided(pass) && self.memory.rollout.is_none() => {
                Readiness::Converged
            }
            Some(Phase::Failed) => Readiness::Unsettled,
            _ if self.all_instances().any(Instance::is_ready) || self.has_been_down_long(pass) => {
                Readiness::Unsettled
            }
            _ => Readiness::ComingUp,
        }
    }

    fn is_confirmed(&self) -> bool {
        self.routes_confirmed && self.clusters_confirmed
    }

    fn size(&self, revision: &RevisionId) -> u32 {
        self.wanted.get(revision).map_or(0, |want| want.size)
    }

    /// A revision as a person would name it.
    fn label(&self, id: &RevisionId) -> String {
        let Some(revision) = self.memory.revisions.get(id) else {
            return id.to_string();
        };
        match self.memory.desired.get(&revision.version) {
            Some(ask) if ask.revision.as_ref() != Some(id) => format!("{} (old)", revision.version),
            _ => revision.version.to_string(),
        }
    }

    fn step(&self, pass: &mut Pass<'a>, action: Action, text: String) {
        pass.step(Some(&self.name), action, text, None);
    }

    pub fn wait(&mut self, wait: Condition) {
        if !self.waits.contains(&wait) {
            self.waits.push(wait);
        }
    }

    fn notice(
        &self,
        pass: &mut Pass<'a>,
        kind: NoticeKind,
        revision: Option<&RevisionId>,
        message: String,
    ) {
        pass.plan.notices.push(Notice {
            service: self.name.clone(),
            kind,
            revision: revision.cloned(),
            message,
        });
    }
}
