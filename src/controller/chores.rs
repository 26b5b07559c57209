//! Upkeep that no plan asks for.

use std::{collections::BTreeSet, path::Path, sync::Arc};

use cutover_core::{
    manifest::{Endpoint, Service, Version},
    state::observed::Lookups,
    xds::{Listener, Published, egress_key},
};

use super::effects::Effects;
use crate::adapters::{envoy::logs, os::errors::causes};

impl Effects {
    /// An Envoy in a container must see the folders of the Unix endpoints.
    pub fn share_socket_dirs<'a>(
        &self,
        services: impl Iterator<Item = &'a Arc<Service>>,
        lookups: &'a Lookups,
    ) {
        let endpoints = services
            .flat_map(|service| service.versions.values())
            .filter_map(|version| match version {
                Version::Endpoints(endpoints) => Some(endpoints),
                Version::Discovered(source) => lookups.get(source)?.as_deref().ok(),
                Version::Container(_) => None,
            });
        let folders = endpoints.flatten().filter_map(|endpoint| match endpoint {
            Endpoint::Unix(path) => path.parent().map(Path::to_owned),
            Endpoint::Tcp { .. } => None,
        });
        self.supervisor.set_socket_dirs(folders.collect());
    }

    pub fn rotate_logs(&self) {
        let this = self.clone();
        tokio::spawn(async move {
            match logs::rotate(&this.layout) {
                Ok(true) => drop(this.admin.reopen_logs().await),
                Ok(false) => {}
                Err(error) => tracing::debug!("cannot rotate Envoy's logs: {error}"),
            }
        });
    }

    /// Deletes what containers that others removed, and egress listeners that are gone, left behind.
    pub fn sweep(&self, published: &Published) {
        let in_use = published
            .all_listeners()
            .filter_map(|listener| match listener {
                Listener::Egress { service, version } => {
                    Some(self.layout.egress_dir(&egress_key(service, version)))
                }
                Listener::Http { .. } | Listener::Tcp { .. } | Listener::Internal { .. } => None,
            });
        let in_use: BTreeSet<_> = in_use.collect();
        if published.listeners.is_some() {
            let folders = std::fs::read_dir(self.layout.egress_dirs())
                .into_iter()
                .flatten()
                .flatten()
                .map(|entry| entry.path());
            folders
                .filter(|folder| !in_use.contains(folder))
                .for_each(|folder| drop(std::fs::remove_dir_all(folder)));
        }
        let this = self.clone();
        tokio::spawn(async move {
            if let Err(error) = this.engine.sweep().await {
                tracing::debug!("{}", causes(&error));
            }
        });
    }
}
