//! Jobs, which take their time, can fail, and can be cut short half done.

use super::world::World;
use crate::{
    analysis::{Counts, Reading},
    base::{RevisionId, Timestamp},
    plan::Job,
    state::observed::{
        ContainerState, EnvoyProcess, JobError, JobErrorKind, JobOutput, ObservedPredecessor,
    },
};

pub struct Task {
    job: Job,
    began: Timestamp,
    is_half_done: bool,
    result: Option<Result<JobOutput, JobError>>,
}

impl Task {
    pub fn new(job: Job, began: Timestamp) -> Self {
        Self {
            job,
            began,
            is_half_done: false,
            result: None,
        }
    }

    pub fn has_effect(&self) -> bool {
        !matches!(self.job, Job::ReadStats { .. })
    }
}

impl World {
    pub fn run_jobs(&mut self) {
        for mut task in std::mem::take(&mut self.controller.tasks) {
            while task.result.is_none()
                && !(task.is_half_done && (self.stalled)(&task.job))
                && self.is_prompt()
            {
                task.result = self.advance(&mut task);
                if task.has_effect() && self.may_crash() {
                    return;
                }
            }
            match task.result.clone().filter(|_| self.is_prompt()) {
                Some(result) => {
                    if task.job.needs_docker() {
                        self.list_containers();
                    } else if matches!(
                        task.job,
                        Job::StartEnvoy | Job::ReplaceEnvoy | Job::StopPredecessor
                    ) {
                        self.sample_envoy();
                    }
                    let times = (task.began, self.now);
                    self.controller.observed.jobs.end(
                        task.job.key(),
                        result,
                        times,
                        self.rng.u32(..),
                    );
                }
                None => self.controller.tasks.push(task),
            }
        }
    }

    fn advance(&mut self, task: &mut Task) -> Option<Result<JobOutput, JobError>> {
        if let Some(error) = self.obstacle(&task.job) {
            self.note(format_args!("{:?} fails: {error}", task.job.key()));
            return Some(Err(error_kind(&task.job).error(error)));
        }
        self.ledger.unseen.containers |= task.job.needs_docker();
        if !std::mem::replace(&mut task.is_half_done, true) {
            self.check_job(&task.job);
            self.begin(&task.job);
            return None;
        }
        if let Job::ReadStats { revisions, .. } = &task.job {
            return Some(Ok(JobOutput::Counts(
                revisions
                    .iter()
                    .map(|id| (id.clone(), self.counts(id)))
                    .collect(),
            )));
        }
        self.note(format_args!("{:?}", task.job.key()));
        if let Job::Start(_) = &task.job {
            // Its container may have been removed meanwhile.
            self.begin(&task.job);
        }
        let outcome = self.host.perform(&task.job, self.now);
        if let (Job::ReplaceEnvoy, EnvoyProcess::Running { predecessor, .. }) =
            (&task.job, &mut self.host.envoy.process)
        {
            *predecessor = Some(ObservedPredecessor {
                busy: self.rng.bool(),
                since: self.now,
            });
        }
        self.check_effect(&task.job);
        Some(Ok(outcome))
    }

    /// A container is created before it is started, and stopped before it is removed.
    fn begin(&mut self, job: &Job) {
        match job {
            Job::Start(start) => {
                let id = self.host.create(start, self.now);
                self.specs
                    .entry(start.identity.revision.clone())
                    .or_insert_with(|| start.container.spec.clone());
                if self.ledger.created.insert(id.clone()) {
                    let (revision, image) = (&start.identity.revision, &start.container.spec.image);
                    self.note(format_args!("{id} is created for {revision} from {image}"));
                }
            }
            Job::Remove { instance, .. } => {
                let state = self.host.containers.get(instance).map(|seen| seen.state);
                if matches!(
                    state,
                    Some(ContainerState::Running | ContainerState::Paused)
                ) {
                    self.end(instance, 143);
                }
            }
            _ => {}
        }
    }

    fn obstacle(&mut self, job: &Job) -> Option<&'static str> {
        if job.needs_saved_state() && !self.save() {
            return Some("the disk is full");
        }
        if matches!(job, Job::StartEnvoy | Job::ReplaceEnvoy) {
            // A crash here would lose the tasks that are being run.
            let crashes = std::mem::take(&mut self.crashes);
            self.repair_files();
            self.crashes = crashes;
        }
        let envoy = &self.host.envoy;
        match job {
            _ if job.needs_docker() && self.now < self.outages.docker => Some("Docker is down"),
            Job::Pull(reference) if reference.starts_with("missing") => Some("no such image"),
            Job::CheckPort(_) if self.now < self.outages.ports => Some("the port is taken"),
            Job::CheckPort(address)
                if envoy
                    .held
                    .all_listeners()
                    .any(|held| held.address() == Some(*address)) =>
            {
                Some("Envoy has the port")
            }
            Job::StartEnvoy if envoy.disk.clusters.is_none() || envoy.disk.listeners.is_none() => {
                Some("its files are missing")
            }
            Job::ReadStats { .. } | Job::ReplaceEnvoy | Job::StopPredecessor if !envoy.is_up() => {
                Some("Envoy is down")
            }
            Job::ProbeViaEnvoy {
                service, revision, ..
            } => {
                let pool = envoy
                    .held
                    .clusters_of(service)
                    .and_then(|clusters| clusters.revisions.get(revision));
                (!pool.is_some_and(|pool| pool.endpoints.keys().any(|id| self.is_healthy(id))))
                    .then_some("503")
            }
            _ => None,
        }
    }

    /// Every revision answers a request each millisecond.
    fn counts(&self, revision: &RevisionId) -> Reading {
        let requests = self.now.0;
        let errors = if self.is_of_kind(revision, "erring") {
            requests / 2
        } else {
            0
        };
        let mut counts = Counts {
            requests,
            errors,
            ..Counts::default()
        };
        counts.latency.record(5.0, requests);
        [("all", counts)].into()
    }
}

/// The kind of error that the real adapters give for the faults that are simulated.
fn error_kind(job: &Job) -> JobErrorKind {
    match job {
        Job::CheckPort(_) => JobErrorKind::PortUnavailable,
        Job::ProbeViaEnvoy { .. } => JobErrorKind::ProbeFailed,
        _ if job.needs_docker() => JobErrorKind::DockerUnavailable,
        _ => JobErrorKind::Envoy,
    }
}
