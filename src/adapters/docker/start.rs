//! Creates and starts containers.

use bollard::{
    models::{NetworkConnectRequest, NetworkingConfig},
    query_parameters::{CreateContainerOptionsBuilder, RemoveContainerOptionsBuilder},
};
use cutover_core::{base::InstanceId, state::observed::ContainerState};
use tokio::time::{Instant, sleep};

use super::{
    Engine, Launch, Result,
    engine::{EFFECT, GLANCE, POLL, short_id},
    inspect::Owned,
    labels::{
        Purpose, {self},
    },
    launch::Placement,
    network::Membership,
    run_dir::RunDir,
};
use crate::adapters::os::errors::causes;

/// A container that has not started, and the networks that it has yet to join.
pub(super) struct Created {
    pub id: InstanceId,
    pub to_join: Vec<Membership>,
}

impl Engine {
    /// Safe to repeat after a crash at any point. If the container has been started before, its
    /// id is returned and it is left as it is, even if it has exited.
    pub async fn start(&self, launch: Launch) -> Result<InstanceId> {
        let name = labels::container_name(&self.owner, &launch.identity, Purpose::Job);
        let run_dir = RunDir::hold(self.layout.mounts().join(&name)).await?;
        // An empty folder means that there has been no earlier try, which saves the question.
        let earlier = if run_dir.was_filled() {
            self.owned(&name).await?
        } else {
            None
        };
        let earlier = match earlier {
            Some(earlier) => earlier,
            None => match self.create(&launch, &name, &run_dir, Purpose::Job).await {
                Ok(created) => return self.finish(created, &name, run_dir).await,
                Err(error) if error.is_conflict() => self.namesake(&name).await?.ok_or(error)?,
                Err(error) => {
                    // With no answer, the container may yet appear and need its folder.
                    if error.is_refusal() {
                        run_dir.delete();
                    }
                    return Err(error);
                }
            },
        };
        let Owned {
            id,
            state,
            networks,
            ..
        } = earlier;
        if state != ContainerState::Created {
            return Ok(id);
        }
        let mut to_join = self.memberships(&launch, Purpose::Job).await?;
        to_join.retain(|(network, _)| !networks.contains_key(network));
        self.finish(Created { id, to_join }, &name, run_dir).await
    }

    /// Docker reserves a name before the container can be inspected, so a creation that a crashed
    /// controller asked for may still be under way.
    async fn namesake(&self, name: &str) -> Result<Option<Owned>> {
        let deadline = Instant::now() + GLANCE;
        loop {
            match self.owned(name).await? {
                None if Instant::now() < deadline => sleep(POLL).await,
                found => return Ok(found),
            }
        }
    }

    pub(super) async fn create(
        &self,
        launch: &Launch,
        name: &str,
        run_dir: &RunDir,
        purpose: Purpose<'_>,
    ) -> Result<Created> {
        let (default_log_driver, memberships) =
            tokio::join!(self.log_driver(), self.memberships(launch, purpose));
        let placement = Placement {
            owner: &self.owner,
            name,
            run_dir: run_dir.path(),
            default_log_driver: default_log_driver?,
        };
        let mut body = launch.body(&placement, purpose);
        if body.entrypoint.is_none() && body.cmd.as_ref().is_some_and(Vec::is_empty) {
            // Docker fills an empty command from the image, unless it is also given an entrypoint.
            let image = self.image_details(launch.image_id.as_str()).await?;
            body.entrypoint = image.and_then(|image| image.config?.entrypoint);
        }
        // Older engines take only one network at creation.
        let mut memberships = memberships?.into_iter();
        if let Some((network, endpoint)) = memberships.next() {
            body.host_config.get_or_insert_default().network_mode = Some(network.clone());
            body.networking_config = Some(NetworkingConfig {
                endpoints_config: Some([(network, endpoint)].into()),
            });
        }
        run_dir.fill(&launch.spec.secrets)?;
        let options = CreateContainerOptionsBuilder::new().name(name).build();
        let operation = format!("create container {name}");
        let created = self
            .call(operation, EFFECT, |docker| {
                docker.create_container(Some(options), body)
            })
            .await?;
        Ok(Created {
            id: short_id(&created.id),
            to_join: memberships.collect(),
        })
    }

    async fn finish(&self, created: Created, name: &str, run_dir: RunDir) -> Result<InstanceId> {
        let id = created.id.clone();
        let Err(error) = self.join_and_start(created, name).await else {
            return Ok(id);
        };
        // Not forced: if only the answer was lost, the container runs and may be serving by now.
        let options = RemoveContainerOptionsBuilder::new().v(true).build();
        let operation = format!("remove container {name}");
        match self
            .call(operation, EFFECT, |docker| {
                docker.remove_container(id.as_str(), Some(options))
            })
            .await
        {
            Ok(()) => run_dir.delete(),
            Err(error) => tracing::debug!("{}", causes(&error)),
        }
        Err(error)
    }

    pub(super) async fn join_and_start(
        &self,
        Created { id, to_join }: Created,
        name: &str,
    ) -> Result<()> {
        for (network, endpoint) in to_join {
            let request = NetworkConnectRequest {
                container: id.to_string(),
                endpoint_config: Some(endpoint),
            };
            let operation = format!("connect container {name} to network {network}");
            self.call(operation, EFFECT, |docker| {
                docker.connect_network(&network, request)
            })
            .await?;
        }
        self.call(format!("start container {name}"), EFFECT, |docker| {
            docker.start_container(id.as_str(), None)
        })
        .await
    }

    /// Succeeds if the container is not paused, or is gone.
    pub async fn unpause(&self, id: &InstanceId) -> Result<()> {
        let is_paused = || async {
            Result::Ok(
                self.owned(id.as_str())
                    .await?
                    .is_some_and(|now| now.state == ContainerState::Paused),
            )
        };
        if !is_paused().await? {
            return Ok(());
        }
        let operation = format!("unpause container {id}");
        match self
            .call(operation, EFFECT, |docker| {
                docker.unpause_container(id.as_str())
            })
            .await
        {
            Err(error) if !error.is_refusal() || is_paused().await? => Err(error),
            _ => Ok(()),
        }
    }
}
