//! A container that carries this controller's ownership label.

use std::{net::SocketAddr, path::PathBuf};

use crate::{
    base::{Address, ImageId, InstanceId, RevisionId, ServiceName, Timestamp, VersionName},
    manifest::Protocol,
};

/// What a container's labels say, which is enough to keep it serving after the state is lost.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    pub service: ServiceName,
    pub version: VersionName,
    pub revision: RevisionId,
    pub protocol: Protocol,
    pub role: ContainerRole,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ContainerRole {
    /// The slot makes the container's name, so that a repeated create collides.
    Instance {
        slot: u32,
    },
    PreStart,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ObservedContainer {
    pub id: InstanceId,
    pub identity: Identity,
    pub image_id: ImageId,
    pub state: ContainerState,
    /// When it last started, or was created if it never has.
    pub since: Timestamp,
    /// `None` for a worker or a hook, and for a `port` while the container has no address.
    pub app_address: Option<AppAddress>,
    /// `None` if the image has no HEALTHCHECK.
    pub docker_health: Option<DockerHealth>,
    /// The paths of its image's `VOLUME`s that the manifest does not mount.
    pub unnamed_volumes: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ContainerState {
    /// Created, and not started.
    Created,
    Running,
    Paused,
    /// Ended, dead or being removed.
    Exited {
        code: i64,
        out_of_memory: bool,
    },
}

/// Where the host finds an application.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AppAddress {
    /// A path on the host that the application can write, and so is never connected to.
    Socket(PathBuf),
    Port(SocketAddr),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DockerHealth {
    Starting,
    Healthy,
    /// With the check's last output.
    Unhealthy(String),
}

/// What probing has found of an instance.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ProbeState {
    /// It has not passed yet. `finding` is the probe and its last answer, once there is one.
    Starting {
        finding: Option<String>,
    },
    Ready {
        address: Address,
    },
    /// It passed once, and has failed since `since`. `refused` means that nothing listens.
    Failing {
        address: Address,
        finding: String,
        since: Timestamp,
        refused: bool,
    },
}
