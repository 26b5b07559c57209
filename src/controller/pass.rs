//! One pass: observe, plan, and carry the plan out.

use std::{sync::Arc, time::Duration};

use cutover_core::{
    base::Address,
    plan::{Executor, Job, Notice, Plan, Step, commit, commit_switch, plan, plan_switch},
    state::{
        observed::{EnvoyProcess, JobKey, Jobs},
        status::StatusError,
        stored::Update,
    },
    xds::{File, FileId},
};

use super::{
    Controller,
    effects::Context,
    files::drift_step,
    report::{
        Circumstances, {self},
    },
};
use crate::adapters::{envoy::Interest, os::system};

/// A planner that did not come to rest must not keep the loop from its other work.
const MOST_PASSES_IN_A_ROW: usize = 16;
const MANY_SERVICES: usize = 32;
const LONGEST_LOAD: Duration = Duration::from_secs(5);

impl Controller {
    /// Passes until one changes nothing, and then reports.
    pub(super) fn settle(&mut self) {
        for _ in 0..MOST_PASSES_IN_A_ROW {
            let (plan, has_changed) = self.pass();
            if !has_changed {
                return self.report(plan);
            }
        }
        self.wake.notify_one();
    }

    /// If the source's last edit only shifts traffic, writes the routes ahead of the next pass.
    /// Says whether it did.
    pub(super) fn switch(&mut self) -> bool {
        self.observe();
        let desired = self.manifests.desired();
        let plan = plan_switch(desired, &self.observed, &self.remembered, system::now());
        plan.is_some_and(|plan| commit_switch(&plan, self).has_changed)
    }

    fn pass(&mut self) -> (Plan, bool) {
        self.vitals.passes.inc();
        self.observe();
        let mut plan = plan(
            self.manifests.desired(),
            &self.observed,
            &self.remembered,
            system::now(),
        );
        if plan.files.is_empty() {
            self.files.nothing_is_due();
        }
        let has_changed = commit(&plan, self).has_changed;
        self.prober.set_targets(std::mem::take(&mut plan.probes));
        self.discovery.follow(&plan.lookups);
        self.certifier.follow(std::mem::take(&mut plan.orders));
        self.effects.monitor.set_interest(self.interest(&plan));
        self.wake_at = plan.wake_at;
        (plan, has_changed)
    }

    /// Envoy reads the whole of each write. While it is busy with a large one, the next is held
    /// back, and so comes to carry the changes of many passes.
    fn would_swamp_envoy(&self, file: &File) -> bool {
        let (File::Clusters(_), Some(last)) = (file, &self.observed.published.clusters) else {
            return false;
        };
        let held = self
            .observed
            .envoy
            .loaded
            .as_ref()
            .and_then(|loaded| loaded.files.get(&FileId::Clusters));
        last.parts.len() > MANY_SERVICES
            && held.is_some_and(|held| *held < last.config_version)
            && system::now().since(last.config_version.timestamp()) < LONGEST_LOAD
    }

    fn observe(&mut self) {
        // Before the containers, so that a start which has ended is never seen without its container.
        while let Ok(report) = self.reports.try_recv() {
            self.take_report(report);
        }
        let docker = self.effects.inventory.snapshot();
        (self.observed.containers, self.observed.docker_error) = (docker.containers, docker.error);
        self.observed.probes = self.prober.states();
        self.observed.lookups = self.discovery.lookups();
        self.observed.certificates = self.certifier.states();
        self.observed.envoy = self.effects.monitor.snapshot().observed;
        self.observed.hook_claims = self.manifests.fed().map(|fed| fed.supply.turns.clone());
    }

    fn publish(&mut self, file: File) -> bool {
        if file.id() == FileId::Clusters {
            self.hold_addresses();
        }
        self.files.publish(file, &mut self.observed.published)
    }

    /// Writes again each file that is not as it was rendered. Says whether there was any.
    pub(super) fn repair_files(&mut self) -> bool {
        let is_new_bootstrap = self.files.refresh();
        let drifted = self.files.drifted(&self.observed.published);
        for file in &drifted {
            let serial = self.observed.published.next_config_version(system::now());
            if self.publish(file.clone().reissued(serial)) {
                self.journal.step(drift_step(file.id()));
            }
        }
        is_new_bootstrap || !drifted.is_empty()
    }

    /// Notes the addresses in the published clusters, and forgets those that Envoy has let go.
    fn hold_addresses(&mut self) {
        let Some(clusters) = &self.observed.published.clusters else {
            return;
        };
        let loaded = self
            .observed
            .envoy
            .loaded
            .as_ref()
            .and_then(|loaded| loaded.files.get(&FileId::Clusters));
        if loaded == Some(&clusters.config_version) {
            self.held_addresses.clear();
        }
        let members = clusters
            .parts
            .values()
            .flat_map(|part| part.content.endpoints());
        self.held_addresses
            .extend(members.filter_map(|(_, member)| match &member.address {
                Address::Tcp(address) => Some(address.ip()),
                Address::Unix(_) => None,
            }));
    }

    fn begin(&mut self, job: Job) {
        let mut context = Context::default();
        match &job {
            Job::StartEnvoy | Job::ReplaceEnvoy => {
                if matches!(job, Job::StartEnvoy) {
                    self.files.prefer_proven();
                }
                self.repair_files();
                context.bootstrap_digest = self.files.bootstrap_digest();
            }
            Job::Start(start)
                if matches!(
                    start.container.spec.listens,
                    cutover_core::manifest::Listens::Port(_)
                ) =>
            {
                self.hold_addresses();
                context.avoid = self.held_addresses.clone();
            }
            _ => {}
        }
        let saved = job.needs_saved_state().then(|| self.saver.saved());
        self.effects.spawn(job, context, saved);
    }

    fn interest(&self, plan: &Plan) -> Interest {
        let is_running = |key| self.observed.jobs.get(&key).is_some_and(|job| job.running);
        let files = self
            .observed
            .published
            .files()
            .filter(|_| plan.awaits_envoy);
        Interest {
            bootstrap_digest: self.files.bootstrap_digest(),
            unconfirmed: files
                .map(|file| (file.id(), file.config_version()))
                .collect(),
            awaits_confirmation: plan.awaits_envoy,
            awaits_drain: plan.awaits_drain,
            is_changing: is_running(JobKey::StartEnvoy) || is_running(JobKey::ReplaceEnvoy),
        }
    }

    fn report(&mut self, plan: Plan) {
        let sight = self.effects.monitor.snapshot();
        let is_current = matches!(
            self.observed.envoy.process,
            EnvoyProcess::Running {
                outdated: false,
                ..
            }
        ) && sight.bootstrap_digest == self.files.bootstrap_digest();
        if is_current
            && plan.conditions.is_empty()
            && !plan.awaits_envoy
            && !self.files.has_trouble()
        {
            self.files.note_proven();
        }
        let mut troubles = self.files.troubles();
        troubles.extend(
            self.saver
                .error()
                .map(|message| StatusError::new(StatusError::STATE, message)),
        );
        troubles.dedup_by(|one, other| one.source == other.source);
        troubles.extend(self.serve_backend_apis());
        let circumstances = Circumstances {
            layout: &self.layout,
            manifests: &self.manifests,
            observed: &self.observed,
            is_busy: self.saver.is_behind()
                || sight.bootstrap_digest != self.files.bootstrap_digest(),
            sight: &sight,
            troubles,
            drained: self.remembered.host.drained,
            controller: Some(std::process::id()),
        };
        let earlier = self.status.borrow().clone();
        let status = report::status(plan, &circumstances, earlier.as_deref());
        self.confirm_edits(&status);
        if earlier.as_deref() != Some(&status) {
            self.journal.status_changed(earlier.as_deref(), &status);
            self.saver.save(Vec::new(), self.journal.take_events());
            self.vitals.note_status(&status, &self.remembered);
            self.status.send_replace(Some(Arc::new(status)));
        }
    }
}

impl Executor for Controller {
    fn write_file(&mut self, file: &File) -> bool {
        !self.would_swamp_envoy(file) && self.publish(file.clone())
    }

    fn record_events(&mut self, notices: &[Notice], steps: &[&Step]) {
        for notice in notices {
            self.journal
                .notice(notice, &self.remembered, self.manifests.desired());
        }
        for step in steps {
            self.journal.step(Step::clone(step));
        }
    }

    fn store(&mut self, updates: &[Update]) {
        self.remember(updates.to_vec());
    }

    fn jobs(&mut self) -> &mut Jobs {
        &mut self.observed.jobs
    }

    fn start_job(&mut self, job: &Job) {
        self.begin(job.clone());
    }
}
