//! Listeners. They hold nothing that a release changes, as a changed listener drains.

use std::{fmt, net::SocketAddr};

use serde::{Deserialize, Serialize};

use super::{FileId, SecretId};
use crate::{
    base::{ServiceName, VersionName, digest},
    manifest::{Guard, Tracing},
};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Listener {
    Http {
        address: SocketAddr,
        #[serde(default)]
        #[serde(rename = "edge")]
        options: ListenerOptions,
    },
    Tcp {
        address: SocketAddr,
        service: ServiceName,
        #[serde(default)]
        #[serde(rename = "edge")]
        options: ListenerOptions,
    },
    /// The socket through which one version of a service calls others.
    Egress {
        service: ServiceName,
        version: VersionName,
    },
    /// The socket behind which a table has its [`Relay`](super::Relay)s.
    #[serde(rename = "relay")]
    Internal { table: TableId },
}

/// What a port does before any route. The default is that of a Service's `listen`.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ListenerOptions {
    pub guard: Guard,
    /// It has the filters that a gateway's rules can turn on.
    pub has_rules: bool,
    pub tls: Option<TlsSlots>,
    pub tracing: Option<Tracing>,
}

/// The secrets that a listener names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TlsSlots {
    pub certificates: u8,
    pub client_ca: bool,
}

impl Listener {
    pub fn http(address: SocketAddr) -> Self {
        Self::Http {
            address,
            options: ListenerOptions::default(),
        }
    }

    pub fn tcp(address: SocketAddr, service: ServiceName) -> Self {
        let guard = Guard {
            idle_timeout: Guard::TCP_IDLE_TIMEOUT,
            ..Guard::default()
        };
        Self::Tcp {
            address,
            service,
            options: ListenerOptions {
                guard,
                ..ListenerOptions::default()
            },
        }
    }

    pub fn options(&self) -> Option<&ListenerOptions> {
        match self {
            Self::Http { options: edge, .. } | Self::Tcp { options: edge, .. } => Some(edge),
            Self::Egress { .. } | Self::Internal { .. } => None,
        }
    }

    pub fn tcp_service(&self) -> Option<&ServiceName> {
        if let Self::Tcp { service, .. } = self {
            Some(service)
        } else {
            None
        }
    }

    /// The files that Envoy reads for as long as it has this listener.
    pub fn files(&self) -> Vec<FileId> {
        let mut files = Vec::from_iter(self.key().map(|gate| FileId::Routes(gate.table())));
        files.extend(
            matches!(self, Self::Http { options: edge, .. } if edge.has_rules)
                .then_some(FileId::Pipelines),
        );
        if let Some((address, tls)) = self.address().zip(self.options().and_then(|edge| edge.tls)) {
            let slots = (0..tls.certificates)
                .map(Some)
                .chain(tls.client_ca.then_some(None));
            files.extend(slots.map(|slot| {
                FileId::Secret(SecretId {
                    port: address.port(),
                    slot,
                })
            }));
        }
        files
    }

    pub fn name(&self) -> String {
        match self {
            Self::Http { address, .. } | Self::Tcp { address, .. } => address.to_string(),
            Self::Internal { table } => format!("relay-{}", table.0),
            Self::Egress { service, version } => format!("egress-{}", egress_key(service, version)),
        }
    }

    pub fn address(&self) -> Option<SocketAddr> {
        match self {
            Self::Http { address, .. } | Self::Tcp { address, .. } => Some(*address),
            Self::Egress { .. } | Self::Internal { .. } => None,
        }
    }

    pub fn key(&self) -> Option<ListenerKey> {
        match self {
            Self::Http { address, .. } => Some(ListenerKey::Public(*address)),
            Self::Internal { table } => Some(ListenerKey::Internal(*table)),
            Self::Tcp { .. } => None,
            Self::Egress { service, .. } => Some(ListenerKey::Egress(service.clone())),
        }
    }
}

/// The folder, under `egress/`, of the socket for one version of a service.
pub fn egress_key(service: &ServiceName, version: &VersionName) -> String {
    digest(format!("{service}\n{version}"), 12)
}

/// Where HTTP requests come in.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum ListenerKey {
    Public(SocketAddr),
    /// From the instances of this service.
    Egress(ServiceName),
    #[serde(rename = "relay")]
    Internal(TableId),
}

impl ListenerKey {
    /// What the listener puts before the host, to tell apart the gates that share a table.
    pub fn host_prefix(&self) -> String {
        match self {
            Self::Public(address) => address.to_string().replace(':', "-"),
            Self::Egress(caller) => format!("egress-{}", digest(caller.as_str(), 12)),
            Self::Internal(_) => "relay".to_owned(),
        }
    }

    pub fn table(&self) -> TableId {
        match self {
            Self::Public(address) => TableId(address.port() % TableId::PUBLIC),
            Self::Egress(_) => TableId(TableId::PUBLIC),
            Self::Internal(table) => *table,
        }
    }
}

/// One route file. Gates share a few, because each file costs Envoy an inotify instance, of which
/// Linux allows a user 128.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct TableId(pub u16);

impl TableId {
    const PUBLIC: u16 = 8;

    pub fn public() -> impl Iterator<Item = Self> {
        (0..Self::PUBLIC).map(Self)
    }
}

impl fmt::Display for TableId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "routes-{}", self.0)
    }
}
