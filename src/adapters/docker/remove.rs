//! Removes containers.

use std::time::Duration;

use bollard::query_parameters::{RemoveContainerOptionsBuilder, StopContainerOptionsBuilder};
use cutover_core::{
    base::InstanceId,
    state::{observed::ContainerState, status::printable},
};
use futures_util::future::join_all;
use tokio::time::{Instant, sleep};

use super::{
    Engine, Result,
    engine::{EFFECT, POLL, short_id},
    error::if_found,
    labels,
    run_dir::RunDir,
    sweep::delete_link,
};

pub(super) const ONE_OFF_STOP_TIMEOUT: Duration = Duration::from_secs(2);

impl Engine {
    /// Sends the stop signal, kills after `stop_timeout` (in whole seconds, rounded up), and
    /// removes. Volumes stay, but for the unnamed ones of a crash loop or a one-off. The folder of a
    /// container that is already gone is left to [`Self::sweep`].
    pub async fn remove(&self, id: &InstanceId, stop_timeout: Duration) -> Result<()> {
        if let Some(container) = self.owned(id.as_str()).await? {
            if container.state == ContainerState::Paused {
                self.unpause(id).await?;
            }
            if matches!(
                container.state,
                ContainerState::Running | ContainerState::Paused
            ) {
                self.stop(id, stop_timeout).await?;
            }
            // Held from before the name is free, so that a successor's files are never deleted. A
            // full disk must not prevent the removal that would make room.
            let run_dir = match labels::folder(&container.labels) {
                Some(name) => RunDir::hold(self.layout.mounts().join(name)).await.ok(),
                None => None,
            };
            let keeps_volumes = container.may_have_made_data();
            let was_there = self.delete(id, keeps_volumes).await?;
            for (path, name) in container.unnamed_volumes().filter(|_| keeps_volumes) {
                tracing::warn!(
                    "what container {id} had in {} is left in the volume {name}",
                    printable(path)
                );
            }
            if let Some(run_dir) = run_dir.filter(|run_dir| was_there || !run_dir.was_filled()) {
                run_dir.delete();
            }
        }
        delete_link(&self.layout.links().join(id.as_str()));
        Ok(())
    }

    async fn stop(&self, id: &InstanceId, timeout: Duration) -> Result<()> {
        let seconds = i32::try_from(timeout.as_millis().div_ceil(1000)).unwrap_or(i32::MAX);
        let options = StopContainerOptionsBuilder::new().t(seconds).build();
        let stop = self.call(
            format!("stop container {id}"),
            timeout.saturating_add(EFFECT),
            |docker| docker.stop_container(id.as_str(), Some(options)),
        );
        if_found(stop.await).map(drop)
    }

    /// Removes by force, and does not ask whose it is.
    ///
    /// Returns false if somebody else removed it, in which case its name may be in use again.
    pub async fn delete(&self, id: &InstanceId, keeps_volumes: bool) -> Result<bool> {
        let deadline = Instant::now() + EFFECT;
        loop {
            let options = RemoveContainerOptionsBuilder::new()
                .v(!keeps_volumes)
                .force(true)
                .build();
            let removal = self.call(format!("remove container {id}"), EFFECT, |docker| {
                docker.remove_container(id.as_str(), Some(options))
            });
            match if_found(removal.await) {
                // Another removal is under way.
                Err(error) if error.is_conflict() && Instant::now() < deadline => sleep(POLL).await,
                outcome => return outcome.map(|found| found.is_some()),
            }
        }
    }

    /// The last step of `down`: one-off containers, and our networks unless others use them.
    pub async fn remove_leftovers(&self) -> Result<()> {
        let mut one_offs = self.summaries().await?;
        one_offs.retain(|each| each.labels.as_ref().is_some_and(labels::is_one_off));
        let ids: Vec<_> = one_offs
            .iter()
            .filter_map(|each| each.id.as_deref())
            .map(short_id)
            .collect();
        let removals = join_all(ids.iter().map(|id| self.remove(id, ONE_OFF_STOP_TIMEOUT))).await;
        removals.into_iter().collect::<Result<()>>()?;
        self.remove_unused_networks().await
    }
}
