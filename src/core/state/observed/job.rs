//! Slow effects and questions. They run beside the loop, which observes how they fare.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    ops::Deref,
    time::Duration,
};

use super::ContainerRole;
use crate::{
    analysis::{CheckResult, Reading},
    base::{ImageId, InstanceId, RevisionId, ServiceName, Timestamp},
};

const FIRST_RETRY: Duration = Duration::from_millis(100);

/// A record lasts while its job runs, and then for as long as each plan asks about it.
#[derive(Clone, Debug, Default)]
pub struct Jobs(BTreeMap<JobKey, JobRecord>);

impl Deref for Jobs {
    type Target = BTreeMap<JobKey, JobRecord>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl Jobs {
    pub fn begin(&mut self, key: JobKey) {
        self.0.entry(key).or_default().running = true;
    }

    pub fn progress(&mut self, key: &JobKey, progress: String) {
        if let Some(record) = self.0.get_mut(key).filter(|record| record.running) {
            record.progress = Some(progress);
        }
    }

    /// `jitter` is any random number. It spreads out the retries of jobs that failed together.
    pub fn end(
        &mut self,
        key: JobKey,
        result: Result<JobOutput, JobError>,
        (began, now): (Timestamp, Timestamp),
        jitter: u32,
    ) {
        let longest = key.longest_retry();
        let record = self.0.entry(key).or_default();
        let last = match (result, &record.last) {
            (Ok(outcome), _) => JobResult::Done {
                output: outcome,
                began,
                at: now,
            },
            (Err(error), last) => {
                let earlier = if let Some(JobResult::Failed { failures, .. }) = last {
                    *failures
                } else {
                    0
                };
                let pause = crate::base::exponential_backoff(FIRST_RETRY, earlier, longest);
                JobResult::Failed {
                    error,
                    failures: earlier.saturating_add(1),
                    retry_at: now + pause * (64 + jitter % 64) / 128,
                }
            }
        };
        *record = JobRecord {
            running: false,
            progress: None,
            last: Some(last),
        };
    }

    pub fn keep(&mut self, consulted: &BTreeSet<JobKey>) {
        self.0
            .retain(|key, record| record.running || consulted.contains(key));
    }
}

impl JobKey {
    /// What costs others nothing, and may hold up traffic, is retried sooner.
    fn longest_retry(&self) -> Duration {
        Duration::from_secs(match self {
            Self::CheckPort(_) | Self::ProbeViaEnvoy(_) | Self::ReadStats(_) => 1,
            Self::RemoveImage(_) => 600,
            Self::Pull(_) | Self::ReplaceEnvoy => 30,
            _ => 5,
        })
    }
}

/// At most one job runs under each key.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum JobKey {
    StartEnvoy,
    ReplaceEnvoy,
    StopPredecessor,
    CheckPort(SocketAddr),
    InspectImage(String),
    Pull(String),
    RemoveImage(ImageId),
    Start(ServiceName, RevisionId, ContainerRole),
    Unpause(InstanceId),
    Remove(InstanceId),
    ReadLog(InstanceId),
    ProbeViaEnvoy(RevisionId),
    ReadStats(ServiceName),
    Check(RevisionId, usize, String),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct JobRecord {
    pub running: bool,
    pub progress: Option<String>,
    /// How the last run ended.
    pub last: Option<JobResult>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum JobResult {
    Done {
        output: JobOutput,
        began: Timestamp,
        at: Timestamp,
    },
    Failed {
        error: JobError,
        failures: u32,
        retry_at: Timestamp,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub enum JobOutput {
    Nothing,
    Image(Option<ImageId>),
    Pulled { id: ImageId, is_new: bool },
    Lines(Vec<String>),
    Counts(BTreeMap<RevisionId, Reading>),
    Check(CheckResult),
}

/// Why a job failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct JobError {
    pub kind: JobErrorKind,
    /// The error and all its causes, for people to read.
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JobErrorKind {
    /// Docker did not answer, or failed on its own side.
    DockerUnavailable,
    /// Docker refused the request as invalid, as for an image or a command that does not exist.
    DockerRejected,
    /// The image of a running revision was deleted, and the same image cannot be pulled again.
    ImageGone,
    /// A container still uses the image that was to be removed.
    ImageInUse,
    /// The address cannot be bound.
    PortUnavailable,
    /// Envoy could not be started, replaced or asked.
    Envoy,
    /// A probe that was sent through Envoy did not pass.
    ProbeFailed,
    /// The job did not begin, because the state that it depends on could not be saved.
    StateNotSaved,
}

impl JobErrorKind {
    pub fn error(self, message: impl Into<String>) -> JobError {
        JobError {
            kind: self,
            message: message.into(),
        }
    }

    /// Whether the same job will keep failing until a person changes the manifest or the host.
    pub fn is_permanent(self) -> bool {
        matches!(self, Self::DockerRejected | Self::ImageGone)
    }
}
