//! What has been written for Envoy, and by which write.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    net::SocketAddr,
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use super::{
    GatewayListener, Listener, ListenerKey, PipelinesFile, SecretFile, SecretId, ServiceClusters,
    ServiceRoute, TableId,
};
use crate::base::{ServiceName, Timestamp};

/// A file's `version_info`. It rises with each write, so Envoy's word for one write confirms all
/// before it, and a file that returns to earlier content is not mistaken for confirmed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct ConfigVersion(pub u64);

impl ConfigVersion {
    /// About when the write was made.
    pub fn timestamp(self) -> Timestamp {
        Timestamp(self.0)
    }
}

/// In the order of writing: a file names only what is in those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FileId {
    Clusters,
    Secret(SecretId),
    Pipelines,
    Routes(TableId),
    Listeners,
}

impl fmt::Display for FileId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Clusters => f.write_str("clusters.json"),
            Self::Secret(id) => write!(f, "{id}.json"),
            Self::Pipelines => f.write_str("pipelines.json"),
            Self::Routes(table) => write!(f, "{table}.json"),
            Self::Listeners => f.write_str("listeners.json"),
        }
    }
}

/// A file with a part for each service, so that no service waits for another's change.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PartitionedFile<T> {
    #[serde(rename = "serial")]
    pub config_version: ConfigVersion,
    pub parts: BTreeMap<ServiceName, Part<T>>,
    /// The last write that took a part out.
    pub last_removal: ConfigVersion,
    /// In a route table, the gateways' parts.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[serde(rename = "sites")]
    pub gateways: BTreeMap<SocketAddr, Part<GatewayListener>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Part<T> {
    pub content: Arc<T>,
    /// The write that last changed it.
    #[serde(rename = "serial")]
    pub config_version: ConfigVersion,
}

impl<T> Default for PartitionedFile<T> {
    fn default() -> Self {
        Self {
            config_version: ConfigVersion::default(),
            parts: BTreeMap::new(),
            last_removal: ConfigVersion::default(),
            gateways: BTreeMap::new(),
        }
    }
}

impl<T: PartialEq> PartitionedFile<T> {
    pub fn part(&self, service: &ServiceName) -> Option<&Arc<T>> {
        self.parts.get(service).map(|part| &part.content)
    }

    /// The write that Envoy must hold for this service's part, or its absence, to be in force.
    pub fn last_change(&self, service: &ServiceName) -> ConfigVersion {
        self.parts
            .get(service)
            .map_or(self.last_removal, |part| part.config_version)
    }

    pub fn holds(&self, wanted: &BTreeMap<ServiceName, Arc<T>>, sites: &GatewayListeners) -> bool {
        self.parts
            .iter()
            .map(|(name, part)| (name, &part.content))
            .eq(wanted)
            && self
                .gateways
                .iter()
                .map(|(address, part)| (address, &part.content))
                .eq(sites)
    }

    pub fn with_part(&self, service: ServiceName, content: T, serial: ConfigVersion) -> Self
    where
        T: Clone,
    {
        let mut file = Self {
            config_version: serial,
            ..self.clone()
        };
        file.parts.insert(
            service,
            Part {
                content: Arc::new(content),
                config_version: serial,
            },
        );
        file
    }

    pub fn rewritten(
        &self,
        wanted: BTreeMap<ServiceName, Arc<T>>,
        sites: GatewayListeners,
        serial: ConfigVersion,
    ) -> Self {
        let removes = self.parts.keys().any(|name| !wanted.contains_key(name));
        Self {
            config_version: serial,
            parts: revised(&self.parts, wanted, serial),
            gateways: revised(&self.gateways, sites, serial),
            last_removal: if removes { serial } else { self.last_removal },
        }
    }
}

fn revised<K: Ord, T: PartialEq>(
    old: &BTreeMap<K, Part<T>>,
    wanted: BTreeMap<K, Arc<T>>,
    serial: ConfigVersion,
) -> BTreeMap<K, Part<T>> {
    let parts = wanted.into_iter().map(|(key, content)| {
        let unchanged = old.get(&key).filter(|part| part.content == content);
        let serial = unchanged.map_or(serial, |part| part.config_version);
        (
            key,
            Part {
                content,
                config_version: serial,
            },
        )
    });
    parts.collect()
}

pub type GatewayListeners = BTreeMap<SocketAddr, Arc<GatewayListener>>;
pub type ClustersFile = PartitionedFile<ServiceClusters>;
pub type RoutesFile = PartitionedFile<Vec<ServiceRoute>>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ListenersFile {
    #[serde(rename = "serial")]
    pub config_version: ConfigVersion,
    pub listeners: BTreeSet<Listener>,
}

/// One file's content.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum File {
    Clusters(Arc<ClustersFile>),
    Secret(SecretId, Arc<SecretFile>),
    Pipelines(Arc<PipelinesFile>),
    Routes(TableId, Arc<RoutesFile>),
    Listeners(Arc<ListenersFile>),
}

impl File {
    pub fn id(&self) -> FileId {
        match self {
            Self::Clusters(_) => FileId::Clusters,
            Self::Secret(id, _) => FileId::Secret(*id),
            Self::Pipelines(_) => FileId::Pipelines,
            Self::Routes(table, _) => FileId::Routes(*table),
            Self::Listeners(_) => FileId::Listeners,
        }
    }

    pub fn config_version(&self) -> ConfigVersion {
        match self {
            Self::Clusters(file) => file.config_version,
            Self::Secret(_, file) => file.config_version,
            Self::Pipelines(file) => file.config_version,
            Self::Routes(_, file) => file.config_version,
            Self::Listeners(file) => file.config_version,
        }
    }

    pub fn is_deletion(&self) -> bool {
        matches!(self, Self::Secret(_, file) if file.content.is_none())
    }

    /// The same content as a new write.
    pub fn reissued(mut self, serial: ConfigVersion) -> Self {
        match &mut self {
            Self::Clusters(file) => Arc::make_mut(file).config_version = serial,
            Self::Secret(_, file) => Arc::make_mut(file).config_version = serial,
            Self::Pipelines(file) => Arc::make_mut(file).config_version = serial,
            Self::Routes(_, file) => Arc::make_mut(file).config_version = serial,
            Self::Listeners(file) => Arc::make_mut(file).config_version = serial,
        }
        self
    }
}

/// A file that is missing here was never written, or the record of it was lost.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Published {
    pub clusters: Option<Arc<ClustersFile>>,
    pub secrets: BTreeMap<SecretId, Arc<SecretFile>>,
    pub pipelines: Option<Arc<PipelinesFile>>,
    pub tables: BTreeMap<TableId, Arc<RoutesFile>>,
    pub listeners: Option<Arc<ListenersFile>>,
}

impl Published {
    pub fn record(&mut self, file: File) {
        match file {
            File::Clusters(file) => self.clusters = Some(file),
            File::Secret(id, file) if file.content.is_none() => drop(self.secrets.remove(&id)),
            File::Secret(id, file) => drop(self.secrets.insert(id, file)),
            File::Pipelines(file) => self.pipelines = Some(file),
            File::Routes(table, file) => drop(self.tables.insert(table, file)),
            File::Listeners(file) => self.listeners = Some(file),
        }
    }

    /// In an order in which Envoy can load them.
    pub fn files(&self) -> impl Iterator<Item = File> {
        let tables = self
            .tables
            .iter()
            .map(|(table, file)| File::Routes(*table, file.clone()));
        let clusters = self.clusters.clone().map(File::Clusters);
        let secrets = self
            .secrets
            .iter()
            .map(|(id, file)| File::Secret(*id, file.clone()));
        let pipelines = self.pipelines.clone().map(File::Pipelines);
        clusters
            .into_iter()
            .chain(secrets)
            .chain(pipelines)
            .chain(tables)
            .chain(self.listeners.clone().map(File::Listeners))
    }

    /// Taken from the clock, so that it also passes what a lost record held.
    pub fn next_config_version(&self, now: Timestamp) -> ConfigVersion {
        ConfigVersion(
            self.files()
                .map(|file| file.config_version().0.saturating_add(1))
                .fold(now.0, u64::max),
        )
    }

    pub fn clusters_of(&self, service: &ServiceName) -> Option<&Arc<ServiceClusters>> {
        self.clusters.as_ref()?.part(service)
    }

    pub fn routes_of(&self, service: &ServiceName) -> impl Iterator<Item = &ServiceRoute> {
        self.tables
            .values()
            .filter_map(|table| table.part(service))
            .flat_map(|doors| doors.iter())
    }

    pub fn gateway_listener(&self, address: SocketAddr) -> Option<&Part<GatewayListener>> {
        self.tables
            .get(&ListenerKey::Public(address).table())?
            .gateways
            .get(&address)
    }

    pub fn gateway_listeners(&self) -> impl Iterator<Item = (&SocketAddr, &Part<GatewayListener>)> {
        self.tables.values().flat_map(|table| &table.gateways)
    }

    pub fn has_listener(&self, listener: &Listener) -> bool {
        self.listeners
            .as_ref()
            .is_some_and(|file| file.listeners.contains(listener))
    }

    pub fn all_listeners(&self) -> impl Iterator<Item = &Listener> {
        self.listeners.iter().flat_map(|file| &file.listeners)
    }
}
