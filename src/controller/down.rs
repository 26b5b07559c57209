//! `cutover down`: drains and removes all that a state directory owns, in the reverse of the order
//! in which it started. It is safe to repeat.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Context;
use cutover_core::{
    manifest::{Container, Service},
    plan::Desired,
    state::{layout::Layout, observed::ObservedContainer, stored::StoredState},
    xds::{ConfigVersion, File, FileId, ListenersFile, PartitionedFile, Published},
};
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::time::sleep;

use super::{Observation, files::Files, templates::Templates};
use crate::adapters::{
    docker::Engine,
    envoy::{
        Admin, AdminError,
        process::{Launcher, ProcessState, Supervisor},
    },
    os::system,
    store,
};

const ASK_EVERY: Duration = Duration::from_millis(20);
const STOPS_AT_ONCE: usize = 32;

/// Returns how many containers it removed, or `None` for a directory that has never owned anything.
pub async fn down(layout: &Layout) -> anyhow::Result<Option<usize>> {
    let engine = Engine::new(layout);
    let supervisor = Supervisor::new(Launcher::found(), layout);
    // A directory that was deleted still owns its containers and its Envoy.
    if matches!(layout.marker().try_exists(), Ok(false))
        && !engine
            .list()
            .await
            .is_ok_and(|containers| !containers.is_empty())
        && !matches!(
            supervisor.observe("").await,
            Ok(ProcessState::Running { .. })
        )
    {
        return Ok(None);
    }
    let lock = store::claim(layout).context("cannot take the host down")?;
    let mut survey = Observation::open(layout)?;
    let has_mounts = std::fs::read_dir(layout.mounts())
        .is_ok_and(|entries| entries.flatten().any(|entry| entry.path().is_dir()));
    let containers = match engine.list().await {
        Ok(containers) => Some(containers),
        Err(error) if has_mounts || survey.needs_docker(&Desired::default()) => {
            return Err(error).context("nothing was removed");
        }
        Err(_) => None,
    };

    let admin = Admin::new(layout.admin_socket());
    let mut files = Files::new(layout.clone(), Templates::open(layout, None)?);
    let published = &mut survey.observed.published;
    if admin.pid().await.is_some() {
        let definitions = survey.remembered.definitions();
        let patience = definitions
            .iter()
            .map(|service| service.drain_timeout)
            .max()
            .unwrap_or(Service::DRAIN_TIMEOUT);
        drain(&admin, &mut files, published, patience).await;
    }
    supervisor.stop().await.or_else(|error| {
        match &containers {
            // With no Docker there is no container of Envoy's to remove.
            None if matches!(error, crate::adapters::envoy::process::Error::Docker(_)) => Ok(()),
            _ => Err(error),
        }
    })?;
    let is_external = admin.pid().await.is_some();
    if is_external {
        empty_files(&mut files, published);
    }

    let count = containers.as_ref().map_or(0, Vec::len);
    if let Some(containers) = containers {
        remove_containers(&engine, containers, &survey.remembered).await?;
        engine.remove_leftovers().await?;
        engine.sweep().await?;
    }
    store::clear(layout, &lock, is_external)?;
    Ok(Some(count))
}

/// Closes the listeners, and waits for the requests that are still under way.
async fn drain(admin: &Admin, files: &mut Files, published: &mut Published, patience: Duration) {
    tracing::info!(
        "closing the listeners, and waiting up to {} for requests to end",
        humantime::format_duration(patience)
    );
    // An instance may need its egress socket to finish a request.
    let listeners = published
        .all_listeners()
        .filter(|listener| listener.address().is_none())
        .cloned()
        .collect();
    let serial = published.next_config_version(system::now());
    let is_closing = files.publish(
        File::Listeners(Arc::new(ListenersFile {
            config_version: serial,
            listeners,
        })),
        published,
    );
    falls_idle(admin, is_closing.then_some(serial), patience).await;
}

/// `closing` is the write that closes the listeners. An Envoy that cannot be asked may be busy.
async fn falls_idle(admin: &Admin, closing: Option<ConfigVersion>, patience: Duration) {
    let deadline = Instant::now() + patience;
    while Instant::now() < deadline {
        let is_idle = async {
            let held = admin
                .loaded(None)
                .await?
                .files
                .get(&FileId::Listeners)
                .copied();
            Ok::<_, AdminError>((closing.is_none() || held == closing) && !admin.is_busy().await?)
        };
        match is_idle.await {
            Ok(true) => return,
            Err(error) if error.is_absent() => return,
            Ok(false) | Err(_) => sleep(ASK_EVERY).await,
        }
    }
}

fn empty_files(files: &mut Files, published: &mut Published) {
    let serial = published.next_config_version(system::now());
    let tables = published
        .tables
        .keys()
        .map(|table| File::Routes(*table, Arc::new(PartitionedFile::default())));
    let deleted = Arc::new(cutover_core::xds::SecretFile {
        config_version: serial,
        content: None,
    });
    let secrets = published
        .secrets
        .keys()
        .map(|id| File::Secret(*id, deleted.clone()));
    let empty: Vec<_> = [File::Listeners(Arc::default())]
        .into_iter()
        .chain(tables)
        .chain(
            published
                .pipelines
                .iter()
                .map(|_| File::Pipelines(Arc::default())),
        )
        .chain(secrets)
        .chain([File::Clusters(Arc::default())])
        .collect();
    for file in empty {
        files.publish(file.reissued(serial), published);
    }
}

/// Each service before those that it depends on.
async fn remove_containers(
    engine: &Engine,
    containers: Vec<ObservedContainer>,
    remembered: &StoredState,
) -> anyhow::Result<()> {
    let mut left: BTreeMap<_, Vec<_>> = BTreeMap::new();
    containers.into_iter().for_each(|seen| {
        left.entry(seen.identity.service.clone())
            .or_default()
            .push(seen)
    });
    while !left.is_empty() {
        let definitions = left
            .keys()
            .filter_map(|name| remembered.services.get(name)?.definition.as_ref());
        let needed: std::collections::BTreeSet<_> = definitions
            .flat_map(|service| &service.depends_on)
            .collect();
        let is_circular = left.keys().all(|name| needed.contains(name));
        let wave: Vec<_> = left
            .extract_if(.., |name, _| is_circular || !needed.contains(name))
            .flat_map(|(_, seen)| seen)
            .collect();
        let remove = async |seen: ObservedContainer| {
            let identity = &seen.identity;
            let revision = remembered
                .services
                .get(&identity.service)
                .and_then(|memory| memory.revisions.get(&identity.revision));
            let stop_timeout = revision
                .and_then(|revision| revision.container())
                .map_or(Container::STOP_TIMEOUT, |container| container.stop_timeout);
            tracing::info!(
                "{}: stop and remove an instance of {}",
                identity.service,
                identity.version
            );
            engine.remove(&seen.id, stop_timeout).await
        };
        stream::iter(wave)
            .map(remove)
            .buffer_unordered(STOPS_AT_ONCE)
            .try_collect::<()>()
            .await?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering};

    use super::*;

    #[tokio::test]
    async fn an_answer_that_fails_does_not_end_the_drain() {
        static LOOKS: AtomicU32 = AtomicU32::new(0);
        let (admin, _folder) = Admin::stub(|query| match query {
            _ if !query.contains("downstream") => Some("{}"),
            _ => [
                None,
                Some("http.cutover.downstream_rq_active: 1"),
                None,
                Some(""),
            ][LOOKS.fetch_add(1, Ordering::Relaxed) as usize],
        });
        falls_idle(&admin, None, Duration::from_secs(60)).await;
        assert_eq!(LOOKS.load(Ordering::Relaxed), 4);
    }
}
