//! Reads containers from Docker into the core's types.

use std::{
    collections::HashMap,
    net::{IpAddr, SocketAddr},
    time::{Duration, UNIX_EPOCH},
};

use bollard::{
    models::{
        self, ContainerInspectResponse, ContainerStateStatusEnum as Status, ContainerSummary,
        ContainerSummaryStateEnum as Listed, EndpointSettings, HealthStatusEnum,
    },
    query_parameters::ListContainersOptionsBuilder,
};
use cutover_core::{
    base::{InstanceId, Timestamp},
    state::{
        observed::{AppAddress, ContainerRole, ContainerState, DockerHealth, ObservedContainer},
        status::printable,
    },
};
use futures_util::{StreamExt, TryStreamExt, stream};

use super::{
    Engine, Error, Result,
    engine::{GLANCE, QUESTION, short_id},
    error::{Cause, if_found},
    labels::{self, Entrance, Labels},
    run_dir,
};

/// How many containers are inspected at once.
pub(super) const FAN_OUT: usize = 8;
const LONGEST_HEALTH_OUTPUT: usize = 300;
const FALSE_START: Duration = Duration::from_secs(10);

/// What Docker says of a container that is known to carry our label.
pub(super) struct Owned {
    pub id: InstanceId,
    pub labels: Labels,
    pub state: ContainerState,
    pub networks: HashMap<String, EndpointSettings>,
    details: ContainerInspectResponse,
}

impl Owned {
    /// The path and the made-up name of each `VOLUME` of the image that nothing else is mounted on.
    pub fn unnamed_volumes(&self) -> impl Iterator<Item = (&str, &str)> {
        let volumes = self
            .details
            .mounts
            .iter()
            .flatten()
            .filter_map(|mount| mount.destination.as_deref().zip(mount.name.as_deref()));
        volumes.filter(|(_, name)| {
            name.len() == 64 && name.bytes().all(|byte| byte.is_ascii_hexdigit())
        })
    }

    /// Whether it is an instance that did more than crash on start.
    pub fn may_have_made_data(&self) -> bool {
        let is_instance = labels::identity(&self.labels)
            .is_some_and(|identity| identity.role != ContainerRole::PreStart);
        let lifetime =
            self.details.state.as_ref().and_then(|state| {
                Some(moment(&state.finished_at)?.since(moment(&state.started_at)?))
            });
        is_instance
            && match self.state {
                ContainerState::Created => false,
                ContainerState::Running | ContainerState::Paused => true,
                ContainerState::Exited { code, .. } => {
                    code == 0
                        || code > 128
                        || lifetime.is_none_or(|lifetime| lifetime > FALSE_START)
                }
            }
    }
}

impl Engine {
    /// Every instance and hook of this owner, in the order of their ids.
    pub async fn list(&self) -> Result<Vec<ObservedContainer>> {
        let ids: Vec<_> = self
            .summaries()
            .await?
            .iter()
            .filter_map(listed_id)
            .collect();
        let inspections = stream::iter(ids).map(|id| async move { self.see(&id).await });
        let seen: Vec<_> = inspections.buffer_unordered(FAN_OUT).try_collect().await?;
        let mut seen: Vec<_> = seen.into_iter().flatten().collect();
        seen.sort_by(|a, b| a.id.cmp(&b.id));
        Ok(seen)
    }

    /// All that carries our label, whatever it is for.
    pub(super) async fn summaries(&self) -> Result<Vec<ContainerSummary>> {
        let options = ListContainersOptionsBuilder::new()
            .all(true)
            .filters(&self.owner_filter())
            .build();
        self.call("list containers", GLANCE, |docker| {
            docker.list_containers(Some(options))
        })
        .await
    }

    /// Other people's too, to see what they use.
    pub(super) async fn all_containers(&self) -> Result<Vec<ContainerSummary>> {
        let options = ListContainersOptionsBuilder::new().all(true).build();
        self.call("list containers", QUESTION, |docker| {
            docker.list_containers(Some(options))
        })
        .await
    }

    /// `None` if it is gone, or is no instance or hook of ours.
    pub(super) async fn see(&self, id: &InstanceId) -> Result<Option<ObservedContainer>> {
        let details = self.details(id.as_str()).await?;
        Ok(details
            .and_then(|details| self.claim(details))
            .and_then(|owned| self.describe(&owned)))
    }

    /// `None` if it is gone, and an error if it is somebody else's.
    pub(super) async fn owned(&self, container: &str) -> Result<Option<Owned>> {
        let foreign = || Error::new(format!("use container {container}"), Cause::NotOurs);
        self.details(container)
            .await?
            .map(|details| self.claim(details).ok_or_else(foreign))
            .transpose()
    }

    pub(super) async fn existing(&self, container: &str) -> Result<Owned> {
        let gone = || Error::new(format!("use container {container}"), "it does not exist");
        self.owned(container).await?.ok_or_else(gone)
    }

    async fn details(&self, container: &str) -> Result<Option<ContainerInspectResponse>> {
        let operation = format!("inspect container {container}");
        if_found(
            self.call(operation, QUESTION, |docker| {
                docker.inspect_container(container, None)
            })
            .await,
        )
    }

    fn claim(&self, mut details: ContainerInspectResponse) -> Option<Owned> {
        let labels = details
            .config
            .take()?
            .labels
            .filter(|labels| labels::is_owned_by(labels, &self.owner))?;
        Some(Owned {
            id: short_id(details.id.as_deref()?),
            labels,
            state: state(details.state.as_ref()?),
            networks: details
                .network_settings
                .take()
                .and_then(|all| all.networks)
                .unwrap_or_default(),
            details,
        })
    }

    fn describe(&self, owned: &Owned) -> Option<ObservedContainer> {
        let state = owned.details.state.as_ref()?;
        Some(ObservedContainer {
            id: owned.id.clone(),
            identity: labels::identity(&owned.labels)?,
            image_id: owned.details.image.as_deref()?.into(),
            state: owned.state,
            since: moment(&state.started_at)
                .or_else(|| moment(&owned.details.created))
                .unwrap_or_default(),
            app_address: self.inlet(&owned.labels, Some(&owned.networks)),
            docker_health: state.health.as_ref().and_then(own_health),
            unnamed_volumes: owned
                .unnamed_volumes()
                .map(|(path, _)| path.to_owned())
                .collect(),
        })
    }

    pub(super) fn inlet(
        &self,
        labels: &Labels,
        networks: Option<&HashMap<String, EndpointSettings>>,
    ) -> Option<AppAddress> {
        match labels::entrance(labels)? {
            Entrance::Socket(file) => {
                let folder = self.layout.mounts().join(labels::folder(labels)?);
                Some(AppAddress::Socket(folder.join(run_dir::PRIVATE).join(file)))
            }
            Entrance::Port(port) => {
                let ip: IpAddr = networks?
                    .get(&self.port_network())?
                    .ip_address
                    .as_ref()?
                    .parse()
                    .ok()?;
                Some(AppAddress::Port(SocketAddr::new(ip, port)))
            }
        }
    }

    /// Whether a line of the listing gives no reason to inspect the container again.
    pub(super) fn agrees(&self, summary: &ContainerSummary, seen: &ObservedContainer) -> bool {
        let same_state = match summary.state {
            Some(Listed::CREATED) => seen.state == ContainerState::Created,
            Some(Listed::RUNNING | Listed::STOPPING) => seen.state == ContainerState::Running,
            Some(Listed::PAUSED) => seen.state == ContainerState::Paused,
            _ => matches!(seen.state, ContainerState::Exited { .. }),
        };
        // Older engines list health only in words, and only while the container runs.
        let words = summary.status.as_deref().unwrap_or_default();
        let same_health = match (seen.state, &seen.docker_health) {
            (ContainerState::Running, Some(DockerHealth::Starting)) => words.contains("starting)"),
            (ContainerState::Running, Some(DockerHealth::Healthy)) => words.contains("(healthy)"),
            (ContainerState::Running, Some(DockerHealth::Unhealthy(_))) => {
                words.contains("(unhealthy)")
            }
            _ => true,
        };
        let networks = summary
            .network_settings
            .as_ref()
            .and_then(|all| all.networks.as_ref());
        let inlet = summary
            .labels
            .as_ref()
            .and_then(|labels| self.inlet(labels, networks));
        same_state && same_health && inlet == seen.app_address
    }
}

/// The id of an instance or a hook.
pub(super) fn listed_id(summary: &ContainerSummary) -> Option<InstanceId> {
    labels::identity(summary.labels.as_ref()?)?;
    summary.id.as_deref().map(short_id)
}

fn state(state: &models::ContainerState) -> ContainerState {
    match state.status {
        Some(Status::CREATED) => ContainerState::Created,
        // Its start was refused, and that error says more than the exit code which Docker made up.
        Some(Status::REMOVING) if moment(&state.started_at).is_none() => ContainerState::Created,
        Some(Status::RUNNING | Status::STOPPING) => ContainerState::Running,
        Some(Status::PAUSED) => ContainerState::Paused,
        _ => ContainerState::Exited {
            code: state.exit_code.unwrap_or(-1),
            out_of_memory: state.oom_killed.unwrap_or(false),
        },
    }
}

fn own_health(health: &models::Health) -> Option<DockerHealth> {
    match health.status? {
        HealthStatusEnum::EMPTY | HealthStatusEnum::NONE => None,
        HealthStatusEnum::STARTING => Some(DockerHealth::Starting),
        HealthStatusEnum::HEALTHY => Some(DockerHealth::Healthy),
        HealthStatusEnum::UNHEALTHY => {
            let last = health
                .log
                .iter()
                .flatten()
                .last()
                .and_then(|check| check.output.as_deref());
            let output: String = last
                .unwrap_or_default()
                .trim()
                .chars()
                .take(LONGEST_HEALTH_OUTPUT)
                .collect();
            Some(DockerHealth::Unhealthy(printable(&output)))
        }
    }
}

/// `None` for the year 1, which is Docker's "never".
fn moment(timestamp: &Option<String>) -> Option<Timestamp> {
    let time = humantime::parse_rfc3339(timestamp.as_deref()?).ok()?;
    Some(Timestamp(0) + time.duration_since(UNIX_EPOCH).ok()?)
}
