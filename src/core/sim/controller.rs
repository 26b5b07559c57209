//! Drives the planner as the real controller does, with each of its effects a place to crash.

use std::{collections::HashMap, sync::Arc};

use super::{jobs::Task, reach::has_write, world::World};
use crate::{
    plan::{Executor, Job, Notice, Plan, Probe, Step, commit, commit_switch, plan, plan_switch},
    state::{
        observed::{ContainerState, EnvoyProcess, Jobs, Observed, ProbeState},
        stored::{ServiceState, StoredState, Update},
    },
    xds::File,
};

/// More passes than this at one instant mean that the planner is going round in circles.
const MOST_PASSES: usize = 12;

/// A lie to the planner that has the same effect as taking one of its waits out.
#[derive(Clone, Copy, PartialEq)]
pub enum Blindfold {
    NothingInFlight,
    AllConfirmed,
}

/// All that a crash loses.
#[derive(Default)]
pub struct Controller {
    pub observed: Observed,
    pub remembered: StoredState,
    pub tasks: Vec<Task>,
    pub plan: Plan,
    /// Its last pass had nothing to do, and no effect is under way.
    pub is_idle: bool,
    is_started: bool,
}

impl World {
    pub fn crash(&mut self) {
        self.note(format_args!("the controller crashes"));
        self.tally.crashes += 1;
        self.ledger.has_forgotten |=
            self.controller.is_started && self.saved != self.controller.remembered;
        self.controller = Controller::default();
        self.ledger.unseen.set();
        self.doubt_promises();
    }

    /// Says whether it did.
    pub fn may_crash(&mut self) -> bool {
        self.chance(self.crashes) && {
            self.crash();
            true
        }
    }

    /// Writes again each file whose record is newer. Says whether none is left.
    pub fn repair_files(&mut self) -> bool {
        self.records.clone().files().all(|record| {
            has_write(&self.host.envoy.disk, &record)
                || self.write(&record.reissued(self.records.next_config_version(self.now)))
        })
    }

    pub fn run_controller(&mut self) {
        self.controller.is_idle = false;
        if !std::mem::replace(&mut self.controller.is_started, true) {
            self.controller.remembered = self.saved.clone();
            self.controller
                .remembered
                .services
                .values_mut()
                .for_each(|memory| *memory = as_stored(memory));
            self.controller.observed.published = self.records.clone();
        }
        let is_repaired = self.repair_files();
        if !self.controller.is_started || !self.switch() {
            return;
        }
        for count in 0..MOST_PASSES {
            let Some(has_changed) = self.pass() else {
                return;
            };
            if !has_changed {
                self.controller.is_idle = count == 0
                    && is_repaired
                    && !self.controller.tasks.iter().any(Task::has_effect);
                return;
            }
        }
        self.violate(format!(
            "the planner finds no fixed point: {:?}",
            self.controller.plan.updates
        ));
    }

    /// As the controller does after an edit, though not after each. False after a crash or a failed write.
    fn switch(&mut self) -> bool {
        let Controller {
            observed,
            remembered,
            ..
        } = &self.controller;
        let Some(switch) = plan_switch(&self.desired, observed, remembered, self.now) else {
            return true;
        };
        self.check_switch(
            &switch,
            &plan(&self.desired, observed, remembered, self.now),
        );
        if self.chance(20) {
            return true;
        }
        self.tally.switches += 1;
        self.trace_plan(&switch);
        commit_switch(&switch, self).wrote_all_files && !self.may_crash()
    }

    /// Whether there were files or updates. `None` after a crash or a failed write.
    fn pass(&mut self) -> Option<bool> {
        let plan = plan(
            &self.desired,
            &self.controller.observed,
            &self.controller.remembered,
            self.now,
        );
        self.tally.passes += 1;
        self.trace_plan(&plan);
        self.check_plan(&plan);
        let committed = commit(&plan, self);
        if !self.controller.is_started {
            return None;
        }
        let is_listed = |id: &_| plan.probes.iter().any(|probe| probe.instance == *id);
        let conditions = Arc::make_mut(&mut self.controller.observed.probes);
        conditions.retain(|id, _| is_listed(id));
        self.ledger.unseen.conditions |= conditions.len() < plan.probes.len();
        self.ledger.unseen.envoy |= plan.awaits_drain && !self.controller.plan.awaits_drain;
        let has_changed = committed.has_changed;
        self.controller.plan = plan;
        (committed.wrote_all_files && !(has_changed && self.may_crash())).then_some(has_changed)
    }

    fn trace_plan(&mut self, plan: &Plan) {
        self.digest = self
            .digest
            .take()
            .map(|earlier| super::digest::chain(&earlier, plan));
        if self.trace.is_none() {
            return;
        }
        for step in &plan.steps {
            self.note(format_args!(
                "  step {}: {}",
                step.service.as_ref().map_or("", |name| name.as_str()),
                step.text
            ));
        }
        for status in &plan.services {
            if !self
                .controller
                .plan
                .services
                .iter()
                .any(|old| old.name == status.name && old.message == status.message)
            {
                self.note(format_args!(
                    "  {} is {:?}: {}",
                    status.name, status.phase, status.message
                ));
            }
        }
    }

    fn write(&mut self, file: &File) -> bool {
        let is_failing = self.now < self.outages.disk;
        // No file overtakes one that it may depend on.
        let mut earlier = self
            .records
            .files()
            .filter(|record| record.id() < file.id());
        let is_held_up = earlier.any(|record| !has_write(&self.host.envoy.disk, &record));
        drop(earlier);
        if is_held_up || (is_failing && self.rng.bool()) {
            self.note(format_args!("cannot record {}", file.id()));
            return false;
        }
        self.records.record(file.clone());
        self.controller.observed.published.record(file.clone());
        if is_failing && self.rng.bool() {
            self.note(format_args!("cannot write {}", file.id()));
            return false;
        }
        if self.may_crash() {
            return false;
        }
        self.note(format_args!("write {}", file.id()));
        self.check_write(file.id());
        self.host.envoy.disk.record(file.clone());
        self.unread.insert(file.id());
        !self.may_crash()
    }

    /// Says whether the memory is on disk.
    pub fn save(&mut self) -> bool {
        let is_possible = self.controller.is_started && self.now >= self.outages.disk;
        if is_possible {
            self.saved.clone_from(&self.controller.remembered);
        }
        is_possible
    }

    pub fn observe(&mut self) {
        if self.is_prompt() {
            self.save();
        }
        if self.is_prompt() && self.now >= self.outages.events {
            self.list_containers();
        }
        if self.is_prompt() {
            self.sample_envoy();
        }
        let probes = std::mem::take(&mut self.controller.plan.probes);
        self.ledger.unseen.conditions = false;
        for probe in &probes {
            match self.new_verdict(probe) {
                Some(verdict) if self.is_prompt() => {
                    if matches!(verdict, ProbeState::Ready { .. }) {
                        self.ledger.seen_healthy.insert(probe.instance.clone());
                    }
                    Arc::make_mut(&mut self.controller.observed.probes)
                        .insert(probe.instance.clone(), verdict);
                }
                Some(_) => self.ledger.unseen.conditions = true,
                None => {}
            }
        }
        self.controller.plan.probes = probes;
    }

    pub fn list_containers(&mut self) {
        let observed = &mut self.controller.observed;
        observed.docker_error = (self.now < self.outages.docker).then(|| "it is down".to_owned());
        if observed.docker_error.is_none() && std::mem::take(&mut self.ledger.unseen.containers) {
            observed.containers = Some(Arc::new(self.host.listing()));
        }
    }

    pub fn sample_envoy(&mut self) {
        let (envoy, seen) = (&self.host.envoy, &mut self.controller.observed.envoy);
        seen.process = envoy.process;
        seen.in_flight = None;
        seen.admin_error =
            (envoy.is_up() && self.now < self.outages.admin).then(|| "no answer".to_owned());
        self.ledger.unseen.envoy &= envoy.is_up();
        let Some(mut loaded) = envoy.loaded().filter(|_| seen.admin_error.is_none()) else {
            return;
        };
        if self.blindfold == Some(Blindfold::AllConfirmed) {
            loaded.files.extend(
                envoy
                    .disk
                    .files()
                    .map(|file| (file.id(), file.config_version())),
            );
        }
        seen.loaded = Some(Arc::new(loaded));
        self.ledger.unseen.envoy = false;
        let has_predecessor = matches!(
            envoy.process,
            EnvoyProcess::Running {
                predecessor: Some(_),
                ..
            }
        );
        if self.controller.plan.awaits_drain && !has_predecessor {
            let mut counts = HashMap::new();
            for request in self
                .requests
                .iter()
                .filter(|_| self.blindfold != Some(Blindfold::NothingInFlight))
            {
                *counts.entry(request.instance.clone()).or_default() += 1;
            }
            seen.in_flight = Some(Arc::new(counts));
        }
    }

    fn new_verdict(&self, probe: &Probe) -> Option<ProbeState> {
        let id = &probe.instance;
        let state = self.host.containers.get(id).map(|seen| seen.state);
        let refused = !matches!(
            state,
            Some(ContainerState::Running | ContainerState::Paused)
        );
        let failing = |address, since| ProbeState::Failing {
            address,
            finding: "fails".into(),
            since,
            refused,
        };
        let known = self.controller.observed.probes.get(id);
        let verdict = match (self.is_healthy(id), known, &probe.serving) {
            (true, Some(ProbeState::Ready { .. }), _) => return None,
            (true, ..) => ProbeState::Ready {
                address: self.host.address(probe),
            },
            (false, Some(ProbeState::Failing { address, since, .. }), _) => {
                failing(address.clone(), *since)
            }
            (false, Some(ProbeState::Ready { address }), _) | (false, None, Some(address)) => {
                failing(address.clone(), self.now)
            }
            (false, ..) => ProbeState::Starting {
                finding: Some("fails".into()),
            },
        };
        Some(verdict).filter(|verdict| Some(verdict) != known)
    }
}

/// A crash during a write ends the controller, so the rest of that commit has no effect.
impl Executor for World {
    fn write_file(&mut self, file: &File) -> bool {
        self.write(file)
    }

    /// The trace already has the plan's steps.
    fn record_events(&mut self, _: &[Notice], _: &[&Step]) {}

    fn store(&mut self, updates: &[Update]) {
        if self.controller.is_started {
            for update in updates {
                self.controller.remembered.apply(update.clone());
            }
        }
    }

    fn jobs(&mut self) -> &mut Jobs {
        &mut self.controller.observed.jobs
    }

    fn start_job(&mut self, job: &Job) {
        if self.controller.is_started {
            self.note_job(job);
            self.controller.tasks.push(Task::new(job.clone(), self.now));
        } else {
            self.controller.observed.jobs = Jobs::default();
        }
    }
}

fn as_stored(memory: &ServiceState) -> Arc<ServiceState> {
    serde_json::from_str(&serde_json::to_string(memory).unwrap()).unwrap()
}
