//! All that is needed to run a revision after the manifest has moved on.

use std::{collections::BTreeSet, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::{
    base::{ImageId, InstanceId, RevisionId, ServiceName, Timestamp, VersionName, digest},
    manifest::{Container, ContainerSpec, Discover, Endpoint, Health, Protocol, Service, Version},
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Revision {
    pub version: VersionName,
    pub protocol: Protocol,
    pub backing: Backing,
    /// As the manifest had them when it last asked for this revision. A newer one's health path,
    /// for one, may not exist here.
    pub health: Arc<Health>,
    pub egress: BTreeSet<ServiceName>,
    pub pre_start: PreStart,
    pub run: RunState,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Backing {
    Container {
        container: Arc<Container>,
        image_id: ImageId,
    },
    Endpoints(BTreeSet<Endpoint>),
    Discovered(Servers),
    /// Found running after its record was lost. It can serve, and cannot be repaired.
    Adopted {
        image_id: ImageId,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Servers {
    pub source: Discover,
    /// By the last lookup that succeeded.
    pub listed: BTreeSet<Endpoint>,
    /// Listed earlier, and yet to drain.
    pub unlisted: BTreeSet<Endpoint>,
}

impl Servers {
    pub fn new(source: Discover, listed: BTreeSet<Endpoint>) -> Self {
        Self {
            source,
            listed,
            unlisted: BTreeSet::new(),
        }
    }

    pub fn relist(&mut self, found: &BTreeSet<Endpoint>) {
        self.unlisted = &(&self.unlisted | &self.listed) - found;
        self.listed.clone_from(found);
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum PreStart {
    Due,
    Done,
    Failed(String),
}

/// How a revision has fared since it was last asked to run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct RunState {
    /// A request through Envoy has reached it.
    pub reached: bool,
    /// The most instances that were ready at once. Fewer is a loss, not a start.
    #[serde(rename = "proven")]
    pub peak_ready: u32,
    /// When it last gained an instance, while it is short of more than ever were ready.
    pub starting_since: Option<Timestamp>,
    pub crash: Option<Crash>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Crash {
    pub instance: InstanceId,
    pub at: Timestamp,
    /// Losses in quick succession.
    pub streak: u32,
    /// The exit code and the last log lines.
    #[serde(rename = "account")]
    pub description: String,
}

impl Revision {
    pub fn container(&self) -> Option<&Arc<Container>> {
        match &self.backing {
            Backing::Container { container, .. } => Some(container),
            Backing::Endpoints(_) | Backing::Discovered(_) | Backing::Adopted { .. } => None,
        }
    }

    pub fn image_id(&self) -> Option<&ImageId> {
        match &self.backing {
            Backing::Container { image_id, .. } | Backing::Adopted { image_id } => Some(image_id),
            Backing::Endpoints(_) | Backing::Discovered(_) => None,
        }
    }

    pub fn is_adopted(&self) -> bool {
        matches!(self.backing, Backing::Adopted { .. })
    }
}

/// A digest of what a manifest says of a version, short of the image's id.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Settings(String);

impl Settings {
    /// What is hashed must never change for an existing manifest: that would replace containers.
    pub fn of(service: &Service, name: &VersionName, version: &Version) -> Self {
        #[derive(Serialize)]
        struct Hashed<'a> {
            hash: u32,
            service: &'a ServiceName,
            version: &'a VersionName,
            protocol: Protocol,
            #[serde(skip_serializing_if = "Option::is_none")]
            container: Option<&'a ContainerSpec>,
            #[serde(skip_serializing_if = "Option::is_none")]
            endpoints: Option<&'a BTreeSet<Endpoint>>,
            #[serde(skip_serializing_if = "Option::is_none")]
            discover: Option<&'a Discover>,
            #[serde(skip_serializing_if = "std::ops::Not::not")]
            egress: bool,
        }
        let (container, endpoints, discover) = match version {
            Version::Container(container) => (Some(&container.spec), None, None),
            Version::Endpoints(endpoints) => (None, Some(endpoints), None),
            Version::Discovered(source) => (None, None, Some(source)),
        };
        let hashed = Hashed {
            hash: 1,
            service: &service.name,
            version: name,
            protocol: service.protocol,
            container,
            endpoints,
            discover,
            egress: container.is_some() && !service.egress.is_empty(),
        };
        // Only a path that is not UTF-8 fails, and the reader admits none.
        Self(digest(
            serde_json::to_string(&hashed).unwrap_or_default(),
            32,
        ))
    }

    pub fn short(&self) -> String {
        self.0.chars().take(10).collect()
    }

    pub fn revision(&self, version: &VersionName, image_id: Option<&ImageId>) -> RevisionId {
        RevisionId::derive(
            version,
            &format!("{}\n{}", self.0, image_id.map_or("", ImageId::as_str)),
        )
    }
}
