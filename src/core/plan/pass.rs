//! What all parts of one planning pass share: the inputs, and the plan as it grows.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::{Action, Condition, Job, Plan, Step};
use crate::{
    base::{ImageId, InstanceId, RevisionId, ServiceName, Timestamp},
    state::{
        observed::{
            ContainerRole, EnvoyProcess, JobKey, JobOutput, JobRecord, JobResult, Observed,
            ObservedContainer,
        },
        stored::StoredState,
    },
    xds::{ConfigVersion, FileId, Listener},
};

/// How long a finished effect may take to show before it is tried again.
const EFFECT_SHOWS_WITHIN: Duration = Duration::from_millis(250);

pub struct Pass<'a> {
    pub now: Timestamp,
    /// The serial of any file that this pass writes.
    pub serial: ConfigVersion,
    pub observed: &'a Observed,
    pub remembered: &'a StoredState,
    pub containers: BTreeMap<&'a ServiceName, Vec<&'a ObservedContainer>>,
    /// Filled on first need, since most passes clean nothing up.
    pub images_in_use: Option<BTreeSet<&'a ImageId>>,
    files_in_use: BTreeSet<FileId>,
    issued: BTreeSet<JobKey>,
    pub plan: Plan,
}

/// How a job that the planner needs has fared.
#[derive(Clone, Copy, Default)]
pub struct Asked<'a> {
    /// This pass starts it for the first time.
    pub is_new: bool,
    pub outcome: Option<&'a JobOutput>,
    pub error: Option<&'a str>,
    pub progress: Option<&'a str>,
}

impl<'a> Pass<'a> {
    pub fn new(observed: &'a Observed, remembered: &'a StoredState, now: Timestamp) -> Self {
        let mut containers: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for container in observed.containers.iter().flat_map(|all| all.iter()) {
            containers
                .entry(&container.identity.service)
                .or_default()
                .push(container);
        }
        Self {
            now,
            serial: observed.published.next_config_version(now),
            observed,
            remembered,
            containers,
            images_in_use: None,
            files_in_use: observed
                .published
                .all_listeners()
                .flat_map(Listener::files)
                .collect(),
            issued: BTreeSet::new(),
            plan: Plan::default(),
        }
    }

    /// Whether `moment` has come. If not, the controller is woken when it does.
    pub fn has_come(&mut self, moment: Timestamp) -> bool {
        if self.now < moment {
            self.plan.wake_at = Some(
                self.plan
                    .wake_at
                    .map_or(moment, |earlier| earlier.min(moment)),
            );
        }
        self.now >= moment
    }

    pub fn step(
        &mut self,
        service: Option<&ServiceName>,
        action: Action,
        text: String,
        file: Option<FileId>,
    ) {
        self.plan.steps.push(Step {
            service: service.cloned(),
            action,
            text,
            file,
        });
    }

    /// Runs an effect, and keeps running it for as long as it is asked for.
    pub fn ensure(&mut self, job: Job) -> Asked<'a> {
        self.ask(job, Timestamp::default(), Some(EFFECT_SHOWS_WITHIN))
    }

    /// Gives the outcome of a run that began at `since` or later, and renews it after `every`.
    pub fn ask(&mut self, job: Job, since: Timestamp, every: Option<Duration>) -> Asked<'a> {
        let key = job.key();
        let record = self.observed.jobs.get(&key);
        let mut asked = Asked {
            progress: record.and_then(|record| record.progress.as_deref()),
            ..Asked::default()
        };
        let is_due = match record.and_then(|record| record.last.as_ref()) {
            None => true,
            Some(JobResult::Done { began, .. }) if *began < since.min(self.now) => true,
            Some(JobResult::Done {
                output: outcome,
                at,
                ..
            }) => {
                asked.outcome = Some(outcome);
                every.is_some_and(|every| self.has_come(*at + every))
            }
            Some(JobResult::Failed {
                error, retry_at, ..
            }) => {
                asked.error = Some(&error.message);
                self.has_come(*retry_at)
            }
        };
        let is_possible = !job.needs_docker() || self.observed.docker_error.is_none();
        if is_due
            && is_possible
            && !record.is_some_and(|record| record.running)
            && self.issued.insert(key.clone())
        {
            asked.is_new = record.is_none();
            self.plan.jobs.push(job);
        }
        self.plan.jobs_in_use.insert(key);
        asked
    }

    /// The starts of a service that are under way or have failed.
    pub fn starts_of(
        &self,
        service: &ServiceName,
    ) -> Vec<(&'a RevisionId, ContainerRole, &'a JobRecord)> {
        let first = JobKey::Start(
            service.clone(),
            RevisionId::from(""),
            ContainerRole::Instance { slot: 0 },
        );
        let starts = self
            .observed
            .jobs
            .range(first..)
            .map_while(|(key, record)| match key {
                JobKey::Start(owner, revision, job) if owner == service => {
                    Some((revision, *job, record))
                }
                _ => None,
            });
        starts
            .filter(|(.., record)| {
                record.running || matches!(record.last, Some(JobResult::Failed { .. }))
            })
            .collect()
    }

    /// Whether Envoy holds the write `serial` of a file, or a later one.
    pub fn is_confirmed(&self, file: FileId, serial: ConfigVersion) -> bool {
        if serial == ConfigVersion::default() {
            return true;
        }
        let Some(loaded) = &self.observed.envoy.loaded else {
            return false;
        };
        match (loaded.files.get(&file), file) {
            (Some(held), _) => *held >= serial,
            // Envoy reads these when a listener first needs them, and so gets the latest.
            (None, FileId::Routes(_) | FileId::Pipelines | FileId::Secret(_)) => {
                let listeners = self.observed.published.listeners.as_ref();
                !self.files_in_use.contains(&file)
                    && listeners.is_some_and(|file| {
                        self.is_confirmed(FileId::Listeners, file.config_version)
                    })
            }
            (None, _) => false,
        }
    }

    pub fn clusters_confirmed(&self, service: &ServiceName) -> bool {
        let clusters = self.observed.published.clusters.as_ref();
        clusters.is_none_or(|file| self.is_confirmed(FileId::Clusters, file.last_change(service)))
    }

    pub fn routes_confirmed(&self, service: &ServiceName) -> bool {
        let mut tables = self.observed.published.tables.iter();
        !self.routes_are_unknown()
            && tables.all(|(table, file)| {
                self.is_confirmed(FileId::Routes(*table), file.last_change(service))
            })
    }

    pub fn is_listening(&self, listener: &Listener) -> bool {
        let loaded = self.observed.envoy.loaded.as_ref();
        self.observed.published.has_listener(listener)
            && loaded.is_some_and(|loaded| loaded.listening.contains(&listener.name()))
    }

    /// The record of Envoy's files is lost, and an Envoy may be serving from them.
    pub fn routes_are_unknown(&self) -> bool {
        let envoy = &self.observed.envoy;
        self.observed.published.listeners.is_none()
            && match envoy.process {
                EnvoyProcess::Absent => false,
                EnvoyProcess::External => envoy.loaded.is_some() || envoy.admin_error.is_none(),
                EnvoyProcess::Unknown | EnvoyProcess::Running { .. } => true,
            }
    }

    pub fn in_flight(&self, instance: &InstanceId) -> Option<u64> {
        let counts = self.observed.envoy.in_flight.as_ref()?;
        Some(counts.get(instance).copied().unwrap_or(0))
    }

    /// What keeps Envoy from serving or confirming, if anything does.
    pub fn envoy_wait(&self) -> Option<Condition> {
        let envoy = &self.observed.envoy;
        let start = self
            .observed
            .jobs
            .get(&JobKey::StartEnvoy)
            .and_then(|record| record.last.as_ref());
        match (envoy.process, start, &envoy.admin_error) {
            (EnvoyProcess::Absent, Some(JobResult::Failed { error, .. }), _) => {
                Some(Condition::EnvoyDown(error.message.clone()))
            }
            (EnvoyProcess::Absent, ..) => Some(Condition::EnvoyStarting),
            (_, _, Some(trouble)) => Some(Condition::EnvoyDown(trouble.clone())),
            (EnvoyProcess::Unknown, ..) => Some(Condition::FirstLook),
            _ => envoy.loaded.is_none().then_some(Condition::EnvoyStarting),
        }
    }
}
