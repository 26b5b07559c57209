//! Runs each job as a task of its own, so that nothing waits behind a slow one.

use std::{
    collections::BTreeSet,
    error::Error,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use cutover_core::{
    base::Timestamp,
    manifest::Pull,
    plan::{CheckSubject, Job, Start},
    state::{
        layout::Layout,
        observed::{JobError, JobErrorKind, JobKey, JobOutput},
    },
    xds::{egress_key, revision_cluster_name},
};
use tokio::{net::TcpSocket, sync::mpsc};

use crate::adapters::{
    docker::{Engine, Inventory, Launch},
    envoy::{
        Admin, Monitor,
        process::{
            Supervisor, {self},
        },
    },
    os::{errors::causes, system},
    probe::through_envoy,
    webhook::{Client, Subject},
};

#[derive(Clone)]
pub struct Effects {
    pub layout: Layout,
    pub engine: Engine,
    pub inventory: Inventory,
    pub supervisor: Supervisor,
    pub monitor: Monitor,
    pub admin: Admin,
    pub client: Client,
    pub report_to: mpsc::UnboundedSender<Report>,
}

pub enum Report {
    Progress(JobKey, String),
    Ended {
        key: JobKey,
        result: Result<JobOutput, JobError>,
        began: Timestamp,
    },
}

/// What a job needs that the planner does not deal in.
#[derive(Default)]
pub struct Context {
    pub bootstrap_digest: String,
    pub avoid: BTreeSet<IpAddr>,
}

fn text(error: impl Error + 'static) -> String {
    causes(&error)
}

impl Effects {
    /// The job has its effect only after `saved`.
    pub fn spawn(
        &self,
        job: Job,
        context: Context,
        saved: Option<impl Future<Output = Result<(), String>> + Send + 'static>,
    ) {
        let (this, key, began) = (self.clone(), job.key(), system::now());
        tokio::spawn(async move {
            let work = async {
                if let Some(saved) = saved {
                    saved
                        .await
                        .map_err(|message| JobErrorKind::StateNotSaved.error(message))?;
                }
                this.perform(job, context).await
            };
            let result = work.await;
            let _ = this.report_to.send(Report::Ended { key, result, began });
        });
    }

    /// Returns only once the observations show what it has done.
    async fn perform(&self, job: Job, context: Context) -> Result<JobOutput, JobError> {
        let key = job.key();
        match job {
            Job::StartEnvoy => {
                self.change_envoy(async || self.supervisor.start(&context.bootstrap_digest).await)
                    .await?
            }
            Job::ReplaceEnvoy => {
                self.change_envoy(async || self.supervisor.replace(&context.bootstrap_digest).await)
                    .await?
            }
            Job::StopPredecessor => {
                self.change_envoy(async || self.supervisor.stop_predecessor().await)
                    .await?
            }
            Job::CheckPort(address) => {
                check_port(address).map_err(|error| {
                    JobErrorKind::PortUnavailable
                        .error(format!("cannot listen on {address}: {}", text(error)))
                })?;
            }
            Job::InspectImage(reference) => {
                return self
                    .engine
                    .image(&reference)
                    .await
                    .map(JobOutput::Image)
                    .map_err(JobError::from);
            }
            Job::Pull(reference) => {
                let before = self.engine.image(&reference).await?;
                let progress =
                    |progress| drop(self.report_to.send(Report::Progress(key.clone(), progress)));
                let id = self.engine.pull(&reference, progress).await?;
                return Ok(JobOutput::Pulled {
                    is_new: before.as_ref() != Some(&id),
                    id,
                });
            }
            Job::RemoveImage(image) => {
                if !self
                    .engine
                    .remove_image(&image.reference, &image.id)
                    .await?
                {
                    return Err(JobErrorKind::ImageInUse.error(format!(
                        "the image {} stays, since a container uses it",
                        image.reference
                    )));
                }
            }
            Job::Start(start) => self.start(&start, context.avoid).await?,
            Job::Unpause(instance) => {
                self.engine.unpause(&instance).await?;
                self.inventory.refresh(&instance).await;
            }
            Job::Remove {
                instance,
                stop_timeout,
            } => {
                let removed = self.engine.remove(&instance, stop_timeout).await;
                self.inventory.refresh(&instance).await;
                removed?;
            }
            Job::ReadLog(instance) => {
                return self
                    .engine
                    .last_lines(&instance)
                    .await
                    .map(JobOutput::Lines)
                    .map_err(JobError::from);
            }
            Job::ProbeViaEnvoy { .. } if !self.layout.probe_socket().exists() => {
                return Err(JobErrorKind::Envoy.error(format!(
                    "Envoy's socket {} is gone; only a restart of Envoy makes it anew",
                    self.layout.probe_socket().display()
                )));
            }
            Job::ProbeViaEnvoy {
                service,
                revision,
                protocol,
                health,
            } => {
                through_envoy(
                    &self.layout.probe_socket(),
                    &revision_cluster_name(&service, &revision),
                    protocol,
                    &health,
                )
                .await
                .map_err(|message| JobErrorKind::ProbeFailed.error(message))?;
            }
            Job::ReadStats { revisions, .. } => {
                return self
                    .admin
                    .counts(&revisions)
                    .await
                    .map(JobOutput::Counts)
                    .map_err(|error| JobErrorKind::Envoy.error(text(error)));
            }
            Job::Check(check, subject) => {
                return Ok(JobOutput::Check(
                    self.client.check(&check, &check_subject(&subject)).await,
                ));
            }
        }
        Ok(JobOutput::Nothing)
    }

    async fn start(&self, start: &Start, avoid: BTreeSet<IpAddr>) -> Result<(), JobError> {
        let launch = Launch {
            avoid,
            ..launch(start, &self.layout)
        };
        let mut started = self
            .engine
            .start(launch.clone())
            .await
            .map_err(JobError::from);
        if started.is_err() && matches!(self.engine.image(start.image_id.as_str()).await, Ok(None))
        {
            self.fetch_again(start).await?;
            started = self.engine.start(launch).await.map_err(JobError::from);
        }
        match &started {
            Ok(instance) => self.inventory.refresh(instance).await,
            Err(_) => self.inventory.relist().await,
        }
        started.map(drop)
    }

    /// A revision whose image was deleted gets that very image back, or none.
    async fn fetch_again(&self, start: &Start) -> Result<(), JobError> {
        let reference = &start.container.spec.image;
        let gone = format!("the image {} of this revision is gone", start.image_id);
        if start.container.pull == Pull::Never {
            return Err(JobErrorKind::ImageGone.error(gone));
        }
        match self.engine.pull(reference, drop).await {
            Ok(id) if id == start.image_id => Ok(()),
            Ok(_) => Err(JobErrorKind::ImageGone.error(format!(
                "{gone}, and {reference} now names another; change the version to release that"
            ))),
            Err(error) => {
                let pull = JobError::from(error);
                Err(pull.kind.error(format!("{gone}: {pull}")))
            }
        }
    }

    /// Whether Envoy could be started. An image that has yet to be pulled, or a Docker that has
    /// yet to answer, is no reason to give up.
    pub async fn check_envoy(&self) -> process::Result<()> {
        match self.supervisor.check().await {
            Err(
                process::Error::ImageMissing(_)
                | process::Error::Docker(_)
                | process::Error::Deadline { .. },
            ) => Ok(()),
            checked => checked,
        }
    }

    async fn change_envoy<F: Future<Output = process::Result<()>>>(
        &self,
        change: impl Fn() -> F,
    ) -> Result<(), JobError> {
        let mut changed = change().await;
        if let Err(process::Error::ImageMissing(reference)) = &changed {
            tracing::info!("pulling {reference}");
            let hint = "put `envoy` on PATH, or name one with --envoy or --envoy-image";
            self.engine
                .pull(reference, drop)
                .await
                .map_err(|error| JobErrorKind::Envoy.error(format!("{}; {hint}", text(error))))?;
            changed = change().await;
        }
        self.monitor.refresh().await;
        changed.map_err(|error| JobErrorKind::Envoy.error(text(error)))
    }
}

pub fn launch(start: &Start, layout: &Layout) -> Launch {
    let identity = &start.identity;
    Launch {
        identity: identity.clone(),
        spec: Arc::new(start.container.spec.clone()),
        image_id: start.image_id.clone(),
        hook: start.hook.clone(),
        egress_dir: start
            .has_egress
            .then(|| layout.egress_dir(&egress_key(&identity.service, &identity.version))),
        avoid: BTreeSet::new(),
    }
}

/// Binds without listening, so that no client is accepted and then dropped.
fn check_port(address: SocketAddr) -> std::io::Result<()> {
    let socket = if address.is_ipv4() {
        TcpSocket::new_v4()
    } else {
        TcpSocket::new_v6()
    }?;
    socket.set_reuseaddr(true)?;
    match socket.bind(address) {
        // Envoy may have a right to low ports that this process lacks.
        Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => Ok(()),
        bound => bound,
    }
}

fn check_subject(subject: &CheckSubject) -> Subject {
    Subject {
        service: subject.service.to_string(),
        version: subject.version.to_string(),
        revision: subject.revision.to_string(),
        serving_revision: subject.serving.to_string(),
        step: subject.step,
        weight: subject.weight.percent(),
    }
}
