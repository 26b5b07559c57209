//! The host as it really is, and all that happens on it without the controller.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    path::Path,
    sync::Arc,
    time::Duration,
};

use fastrand::Rng;

use super::{
    check::Ledger,
    controller::{Blindfold, Controller},
    source::{DRAIN, Source, TAGS},
};
use crate::{
    base::{InstanceId, RevisionId, Timestamp},
    dry_run::{envoy::Envoy, host::Host},
    manifest::ContainerSpec,
    plan::{Desired, Job},
    state::{
        observed::{ContainerRole, ContainerState, EnvoyProcess},
        stored::StoredState,
    },
    xds::{FileId, Published},
};

const BEGINNING: Timestamp = Timestamp(1 << 40);

pub struct World {
    pub rng: Rng,
    pub now: Timestamp,
    pub host: Host,
    pub source: Source,
    /// What the controller can read of `source`.
    pub desired: Desired,
    pub controller: Controller,
    pub blindfold: Option<Blindfold>,
    /// The state directory.
    pub saved: StoredState,
    pub records: Published,
    /// The files whose change Envoy has yet to act on.
    pub unread: BTreeSet<FileId>,
    pub requests: Vec<Request>,
    pub sick: BTreeSet<InstanceId>,
    /// What each revision's containers were created from.
    pub specs: BTreeMap<RevisionId, ContainerSpec>,
    pub outages: Outages,
    /// Out of 100: how often something that is due is put off, and how often an effect is the
    /// controller's last.
    pub lag: u8,
    pub crashes: u8,
    /// The jobs that get stuck half done.
    pub stalled: fn(&Job) -> bool,
    pub ledger: Ledger,
    pub tally: Tally,
    pub trace: Option<Vec<String>>,
    pub digest: Option<String>,
}

pub struct Request {
    pub instance: InstanceId,
    pub began: Timestamp,
    pub ends: Timestamp,
}

/// How much has happened.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub steps: u64,
    pub passes: u64,
    pub switches: u64,
    pub edits: u64,
    pub commands: u64,
    pub faults: u64,
    pub crashes: u64,
}

impl Tally {
    pub fn plus(self, other: Self) -> Self {
        Self {
            steps: self.steps + other.steps,
            passes: self.passes + other.passes,
            switches: self.switches + other.switches,
            edits: self.edits + other.edits,
            commands: self.commands + other.commands,
            faults: self.faults + other.faults,
            crashes: self.crashes + other.crashes,
        }
    }
}

/// When each ends.
#[derive(Default)]
pub struct Outages {
    pub docker: Timestamp,
    pub events: Timestamp,
    pub disk: Timestamp,
    pub admin: Timestamp,
    pub rejection: Timestamp,
    pub deafness: Timestamp,
    pub ports: Timestamp,
}

impl World {
    pub fn new(seed: u64, blindfold: Option<Blindfold>, is_traced: bool) -> Self {
        let mut rng = Rng::with_seed(seed);
        let images = (0..TAGS).map(|tag| {
            (
                format!("local:{tag}"),
                format!("local-{tag}").as_str().into(),
            )
        });
        let envoy = Envoy::new(EnvoyProcess::Absent, Published::default());
        let source = Source::random(&mut rng);
        Self {
            now: BEGINNING,
            host: Host::new(&[], images.collect(), envoy, Path::new("/sock")),
            desired: source.desired(),
            source,
            controller: Controller::default(),
            blindfold,
            saved: StoredState::default(),
            records: Published::default(),
            unread: BTreeSet::new(),
            requests: Vec::new(),
            sick: BTreeSet::new(),
            specs: BTreeMap::new(),
            outages: Outages::default(),
            lag: [0, 10, 40][rng.usize(..3)],
            crashes: 0,
            stalled: |_| false,
            ledger: Ledger::default(),
            tally: Tally::default(),
            trace: is_traced.then(Vec::new),
            digest: None,
            rng,
        }
    }

    pub fn note(&mut self, what: fmt::Arguments<'_>) {
        if let Some(trace) = &mut self.trace {
            trace.push(format!(
                "{:>7} {what}",
                self.now.since(BEGINNING).as_millis()
            ));
        }
    }

    pub fn chance(&mut self, percent: u8) -> bool {
        self.rng.u8(..100) < percent
    }

    pub fn is_prompt(&mut self) -> bool {
        !self.chance(self.lag)
    }

    pub fn tick(&mut self) {
        self.tally.steps += 1;
        self.run_envoy();
        self.run_applications();
        self.run_jobs();
        self.observe();
        self.run_controller();
        self.check_at_rest();
        let soon = self.now + Duration::from_millis(self.rng.u64(1..300));
        let next = self
            .requests
            .iter()
            .map(|request| request.ends)
            .chain(self.controller.plan.wake_at)
            .min();
        self.now = match next {
            Some(next) if self.is_at_rest() => next.clamp(soon, soon + DRAIN / 2),
            _ => soon,
        };
    }

    /// The controller has seen all there is, and has nothing under way.
    pub fn is_at_rest(&self) -> bool {
        self.controller.is_idle && self.unread.is_empty() && !self.ledger.unseen.is_any()
    }

    fn run_envoy(&mut self) {
        let mut files: Vec<_> = self.unread.iter().copied().collect();
        self.rng.shuffle(&mut files);
        for file in files {
            if !self.is_prompt() {
                continue;
            }
            self.unread.remove(&file);
            if self.now < self.outages.deafness && self.rng.bool() {
                self.note(format_args!("Envoy misses {file}"));
            } else if self.now < self.outages.rejection && self.rng.bool() {
                self.note(format_args!("Envoy rejects {file}"));
                self.reject(file);
            } else {
                self.note(format_args!("Envoy loads {file}"));
                self.host.envoy.load(file);
            }
            self.check_envoy();
        }
    }

    /// Of a rejected file of clusters, all but the one at fault are applied under the old version.
    fn reject(&mut self, file: FileId) {
        let envoy = &mut self.host.envoy;
        let (FileId::Clusters, Some(old), Some(new)) =
            (file, &envoy.held.clusters, &envoy.disk.clusters)
        else {
            return;
        };
        let mut mixed = new.as_ref().clone();
        mixed.config_version = old.config_version;
        if let Some((name, part)) = self.rng.choice(&mut mixed.parts)
            && let Some(before) = old.part(name)
            && let Some((id, pool)) = self.rng.choice(&before.revisions)
            && let Some(at_fault) = Arc::make_mut(&mut part.content).revisions.get_mut(id)
        {
            at_fault.clone_from(pool);
        }
        envoy.held.clusters = Some(Arc::new(mixed));
    }

    fn run_applications(&mut self) {
        self.requests.retain(|request| request.ends > self.now);
        if let Some(instance) = self
            .rng
            .choice(&self.ledger.routed)
            .cloned()
            .filter(|id| self.is_healthy(id))
        {
            let longest = if self.chance(3) { 20_000 } else { 1500 };
            let ends = self.now + Duration::from_millis(self.rng.u64(..longest));
            self.requests.push(Request {
                instance,
                began: self.now,
                ends,
            });
        }
        let running = self
            .host
            .containers
            .values()
            .filter(|seen| seen.state == ContainerState::Running);
        let mortal = running.filter(|seen| {
            seen.identity.role == ContainerRole::PreStart
                || self.is_of_kind(&seen.identity.revision, "crashing")
        });
        for seen in mortal.cloned().collect::<Vec<_>>() {
            let revision = &seen.identity.revision;
            match seen.identity.role {
                ContainerRole::PreStart
                    if self.now.since(seen.since) < DRAIN / 2 && self.rng.bool() => {}
                ContainerRole::PreStart if self.is_of_kind(revision, "unmigrated") => {
                    self.end(&seen.id, 1)
                }
                ContainerRole::PreStart => {
                    self.ledger.migrated.insert(revision.clone());
                    self.end(&seen.id, 0);
                }
                ContainerRole::Instance { .. } if self.chance(25) => {
                    self.disturb();
                    self.end(&seen.id, 1);
                }
                ContainerRole::Instance { .. } => {}
            }
        }
    }

    pub fn end(&mut self, instance: &InstanceId, code: i64) {
        self.note(format_args!("{instance} exits with {code}"));
        self.requests
            .retain(|request| request.instance != *instance);
        self.ledger.unseen.containers = true;
        if let Some(seen) = self.host.containers.get_mut(instance) {
            seen.state = ContainerState::Exited {
                code,
                out_of_memory: false,
            };
        }
    }

    pub fn is_of_kind(&self, revision: &RevisionId, kind: &str) -> bool {
        self.specs
            .get(revision)
            .is_some_and(|spec| spec.image.starts_with(kind))
    }

    /// Whether a container or an endpoint would answer a request well.
    pub fn is_healthy(&self, instance: &InstanceId) -> bool {
        let runs = match self.host.containers.get(instance) {
            Some(seen) => {
                seen.state == ContainerState::Running
                    && !self.is_of_kind(&seen.identity.revision, "sick")
            }
            None => !self.ledger.created.contains(instance),
        };
        runs && !self.sick.contains(instance)
    }
}
