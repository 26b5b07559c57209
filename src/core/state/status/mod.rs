//! What `cutover status` reports. The JSON form is public: fields are only ever added, each with a
//! default, since after an upgrade a new command reads it from a controller that is still the old one.

mod fleet;
mod table;
mod text;

use std::collections::BTreeMap;

pub use fleet::FleetStatus;
use serde::{Deserialize, Serialize};
pub use table::{summary, table};
pub use text::{columns, printable, word};

use crate::{
    base::{ImageId, InstanceId, Owner, RevisionId, ServiceName, VersionName, Weight},
    manifest::ObjectName,
    yaml::Problem,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Status {
    pub converged: bool,
    /// What the host awaits, apart from its services.
    pub message: String,
    pub errors: Vec<StatusError>,
    /// `cutover drain` has taken the host out of `/readyz` and discovery.
    pub drained: bool,
    pub owner: Owner,
    pub controller: ControllerStatus,
    pub envoy: EnvoyStatus,
    pub services: Vec<ServiceStatus>,
    #[serde(default)]
    pub gateways: Vec<ObjectStatus>,
    #[serde(default)]
    pub pipelines: Vec<ObjectStatus>,
    /// The whole source has been read, and all that was decided is on disk.
    #[serde(rename = "current")]
    pub is_current: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fleet: Option<FleetStatus>,
}

/// Of a gateway or a pipeline.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ObjectStatus {
    pub name: String,
    pub phase: Phase,
    pub message: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub listen: Option<std::net::SocketAddr>,
    /// Its last good definition is in force, since the source has no usable one.
    #[serde(default)]
    pub stale: bool,
}

impl Status {
    /// In `message`, after every step.
    pub const SAVING: &str = "saving the state";

    /// Each gateway and pipeline, with a name that says which it is.
    pub fn objects(&self) -> impl Iterator<Item = (ObjectName, &ObjectStatus)> {
        let gateways = self
            .gateways
            .iter()
            .map(|status| (ObjectName::gateway(&status.name), status));
        gateways.chain(
            self.pipelines
                .iter()
                .map(|status| (ObjectName::pipeline(&status.name), status)),
        )
    }

    /// With no `names`, all.
    pub fn services_named(&self, names: &[String]) -> impl Iterator<Item = &ServiceStatus> {
        let is_named =
            |service: &ServiceStatus| names.iter().any(|name| name == service.name.as_str());
        self.services
            .iter()
            .filter(move |service| names.is_empty() || is_named(service))
    }

    /// With no `names`, all. `api` means all that is called so, and `pipeline/api` only the pipeline.
    pub fn objects_named(
        &self,
        names: &[String],
    ) -> impl Iterator<Item = (ObjectName, &ObjectStatus)> {
        let is_named = |object: &ObjectName| {
            names
                .iter()
                .any(|name| name == object.as_str() || name == object.short())
        };
        self.objects()
            .filter(move |(object, _)| names.is_empty() || is_named(object))
    }

    /// The services are in order of name.
    pub fn service(&self, name: &ServiceName) -> Option<&ServiceStatus> {
        self.services.get(
            self.services
                .binary_search_by(|service| service.name.cmp(name))
                .ok()?,
        )
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StatusError {
    /// A manifest's path, or one of [`Self::SOURCES`].
    pub source: String,
    /// The only service that it concerns.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub service: Option<ServiceName>,
    pub message: String,
    /// It is the input that is at fault.
    pub rejected: bool,
    /// The place and the hint, for a rejected manifest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub problem: Option<Problem>,
}

impl StatusError {
    pub const BACKEND_API: &str = "backendApi";
    pub const DOCKER: &str = "docker";
    pub const ENVOY: &str = "envoy";
    pub const FLEET: &str = "fleet";
    pub const STATE: &str = "state";
    pub const TEMPLATES: &str = "templates";
    pub const SOURCES: [&str; 6] = [
        Self::BACKEND_API,
        Self::DOCKER,
        Self::ENVOY,
        Self::FLEET,
        Self::STATE,
        Self::TEMPLATES,
    ];

    /// Of the whole host, and not of its input.
    pub fn new(source: &str, message: String) -> Self {
        Self {
            source: source.to_owned(),
            service: None,
            message,
            rejected: false,
            problem: None,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ControllerStatus {
    pub running: bool,
    pub pid: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct EnvoyStatus {
    pub pid: Option<u32>,
    pub version: Option<String>,
}

/// In order of concern.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Phase {
    Converged,
    Progressing,
    Waiting,
    Degraded,
    Failed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ServiceStatus {
    pub name: ServiceName,
    pub phase: Phase,
    pub message: String,
    /// What Envoy has confirmed, summed by version.
    pub traffic: BTreeMap<VersionName, Percent>,
    /// `None` until the source's definition has been taken up.
    #[serde(rename = "asked")]
    pub desired: Option<DesiredDefault>,
    pub pinned: Option<RevisionId>,
    pub rollout: Option<RolloutStatus>,
    pub revisions: Vec<RevisionStatus>,
    /// Earlier defaults that `rollback --to` can return to, the latest first.
    pub history: Vec<RevisionId>,
    /// The source offers no acceptable definition of it, or a rejected file has another.
    pub stale: bool,
    /// A write is on its way to Envoy, and `traffic` is as it was before.
    #[serde(skip)]
    pub traffic_is_unconfirmed: bool,
}

impl ServiceStatus {
    /// Whether Envoy sends some of its traffic to an instance that is ready.
    pub fn serves(&self) -> bool {
        self.revisions
            .iter()
            .any(|revision| revision.ready > 0 && revision.weight.0 > Weight::NONE)
    }
}

/// The default that the manifest asks for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DesiredDefault {
    pub version: VersionName,
    /// A digest that changes with the version's settings.
    pub settings: String,
    /// It has taken over.
    pub serves: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RevisionStatus {
    pub id: RevisionId,
    pub version: VersionName,
    pub role: Role,
    pub weight: Percent,
    pub image: Option<String>,
    pub image_id: Option<ImageId>,
    pub replicas: u32,
    pub ready: u32,
    pub instances: Vec<InstanceStatus>,
    /// For a mirrored revision, since Envoy began to count.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub requests: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub errors: Option<u64>,
}

/// A revision with several roles has the first that applies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Role {
    Default,
    /// It is to take over the default's share.
    Candidate,
    Canary,
    Standby,
    Mirror,
    /// Reached only by the version header.
    Header,
    Retiring,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct InstanceStatus {
    pub id: InstanceId,
    pub state: InstanceState,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum InstanceState {
    Starting,
    Ready,
    Unhealthy,
    Draining,
    Exited,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RolloutStatus {
    pub revision: Option<RevisionId>,
    /// Counted from 1.
    pub step: usize,
    pub steps: usize,
    pub state: RolloutState,
    /// `pass`, `fail` or `tooLittleData`.
    pub verdict: Option<String>,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum RolloutState {
    Starting,
    Holding,
    AwaitingApproval,
    Paused,
    Failed,
}

/// A share that is written as a percentage, and without a fraction if it has none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Percent(pub Weight);

impl Serialize for Percent {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0.hundredths() {
            whole if whole % 100 == 0 => serializer.serialize_u32(whole / 100),
            _ => serializer.serialize_f64(self.0.percent()),
        }
    }
}

impl<'de> Deserialize<'de> for Percent {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self(Weight::from_hundredths(
            (f64::deserialize(deserializer)? * 100.0).round() as u32,
        )))
    }
}
