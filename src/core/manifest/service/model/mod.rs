//! A validated Service, with its defaults filled in.
//!
//! These types are stored in the state directory, so a new field needs `#[serde(default)]`.

mod rollout;
mod traffic;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    path::PathBuf,
    time::Duration,
};

use serde::{Deserialize, Serialize};

pub use self::{rollout::*, traffic::*};
use crate::{
    base::{ServiceName, VersionName, Weight},
    manifest::{
        container::{Container, VolumeSource},
        discovery::Discover,
        values::Endpoint,
    },
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Service {
    pub name: ServiceName,
    /// The file that defines it, as shown in messages.
    pub origin: String,
    pub protocol: Protocol,
    /// A bare port means every IPv4 address.
    pub listen: Option<SocketAddr>,
    /// Lower case, without a port; `*.example.com` is the only form of wildcard.
    pub hosts: Vec<String>,
    /// Empty only while a backend API has been given none.
    pub versions: BTreeMap<VersionName, Version>,
    /// One of `versions`, if there are any.
    pub default: VersionName,
    /// Other `versions` than the default, with shares that sum to at most 100%.
    pub canary: BTreeMap<VersionName, Weight>,
    pub health: Health,
    pub drain_timeout: Duration,
    pub version_header: Option<VersionHeader>,
    pub sticky: Option<Sticky>,
    pub warmup: Option<Duration>,
    /// Other `versions` than the default.
    pub mirror: BTreeMap<VersionName, Weight>,
    /// For the whole answer, retries included. There is none unless set, so that streams last.
    pub timeout: Option<Duration>,
    pub retry: Retry,
    pub circuit_breaker: CircuitBreaker,
    pub upstream: Upstream,
    pub rollout: Option<Rollout>,
    pub strategy: Strategy,
    pub depends_on: BTreeSet<ServiceName>,
    pub pre_start: Option<Hook>,
    pub egress: BTreeSet<ServiceName>,
    pub maintenance: Option<Maintenance>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backend_api: Option<BackendApi>,
}

/// The reader admits no NaN. With this, two `Arc`s of one service compare by their address alone.
impl Eq for Service {}

impl Service {
    pub const DRAIN_TIMEOUT: Duration = Duration::from_secs(30);

    /// A server that something else runs may be another host with several versions behind one
    /// port, so its probe names the version, as its requests do.
    pub fn health_of(&self, name: &VersionName) -> Health {
        let mut health = self.health.clone();
        let is_container = matches!(self.versions.get(name), Some(Version::Container(_)));
        if let Some(header) = self.version_header.as_ref().filter(|_| !is_container) {
            health
                .headers
                .entry(header.name.clone())
                .or_insert_with(|| name.as_str().into());
        }
        let own_path = self
            .backend_api
            .as_ref()
            .and_then(|api| api.health_paths.get(name));
        Health {
            path: own_path.cloned().or(health.path),
            ..health
        }
    }

    pub fn needs_envoy(&self) -> bool {
        self.protocol != Protocol::None || !self.egress.is_empty()
    }

    /// The volumes and binds that any version may write.
    pub fn written_volumes(&self) -> impl Iterator<Item = &VolumeSource> {
        let containers = self.versions.values().filter_map(|version| match version {
            Version::Container(container) => Some(container),
            _ => None,
        });
        let volumes = containers.flat_map(|container| container.spec.volumes.values());
        volumes
            .filter(|volume| !volume.read_only && volume.source != VolumeSource::Tmpfs)
            .map(|volume| &volume.source)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Protocol {
    #[default]
    Http,
    Grpc,
    Tcp,
    /// A worker, which takes no traffic.
    None,
}

impl Protocol {
    /// The name as a manifest spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Http => "http",
            Self::Grpc => "grpc",
            Self::Tcp => "tcp",
            Self::None => "none",
        }
    }

    /// Envoy routes its traffic request by request.
    pub fn takes_requests(self) -> bool {
        matches!(self, Self::Http | Self::Grpc)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Version {
    Container(Box<Container>),
    /// Servers that something else runs. Never empty.
    Endpoints(BTreeSet<Endpoint>),
    /// Such servers, as a lookup finds them.
    Discovered(Discover),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Strategy {
    /// New before old, with at most `max` (at least 1) more instances than asked for.
    Surge { max: Option<u32> },
    /// Never two revisions at once. Such a service has one version, and no rollout.
    Recreate,
}

/// A one-off container of a new revision.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Hook {
    /// The revision's own when not set.
    pub entrypoint: Option<Vec<String>>,
    pub command: Option<Vec<String>>,
    pub timeout: Duration,
    /// One host runs it for the whole fleet.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_for_fleet: bool,
}

impl Hook {
    pub const TIMEOUT: Duration = Duration::from_secs(300);
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BackendApi {
    /// On loopback, unless there is a `token_file`.
    pub listen: SocketAddr,
    pub token_file: Option<PathBuf>,
    /// Empty if a socket may be anywhere.
    pub socket_dirs: BTreeSet<PathBuf>,
    /// The versions that were added with a health path of their own.
    pub health_paths: BTreeMap<VersionName, String>,
}
