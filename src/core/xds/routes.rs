//! One service's routes.

use std::{net::SocketAddr, time::Duration};

use serde::{Deserialize, Serialize};

use super::{Gate, Path, TableId};
use crate::{
    base::{RevisionId, Share, VersionName},
    manifest::{Maintenance, Retry, Sticky, VersionHeader},
};

/// The requests that reach a service through some gates of one table, and what becomes of them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Door {
    pub gates: Vec<Gate>,
    /// Each is short for a [`Rule`](super::Rule) that leads here. With none, a gateway's rules do.
    pub hosts: Vec<HostMatch>,
    pub answer: Answer,
}

impl Door {
    /// `None` for the door of callers inside the host.
    pub fn address(&self) -> Option<SocketAddr> {
        match self.gates.first() {
            Some(Gate::Public(address)) => Some(*address),
            Some(Gate::Egress(_) | Gate::Relay(_)) | None => None,
        }
    }

    pub fn is_egress(&self) -> bool {
        self.address().is_none()
    }

    pub fn table(&self) -> Option<TableId> {
        self.gates.first().map(Gate::table)
    }

    /// The door that stands for a service's traffic: a public one, if it has any.
    pub fn main<'a>(doors: impl Iterator<Item = &'a Self>) -> Option<&'a Self> {
        doors.min_by_key(|door| door.is_egress())
    }

    pub fn split(door: Option<&Self>) -> Vec<(RevisionId, Share)> {
        let targets = door
            .and_then(|door| door.answer.proxy())
            .into_iter()
            .flat_map(|proxy| &proxy.split);
        targets
            .map(|target| (target.path.first.clone(), target.share))
            .collect()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum HostMatch {
    Exact(String),
    /// `.example.com` for `*.example.com`.
    Suffix(String),
    /// Whatever no other door of the gate takes.
    Rest,
}

impl HostMatch {
    pub fn all_of(hosts: &[String]) -> Vec<Self> {
        if hosts.is_empty() {
            return vec![Self::Rest];
        }
        let one = |host: &String| match host.strip_prefix('*') {
            Some(suffix) => Self::Suffix(suffix.to_owned()),
            None => Self::Exact(host.clone()),
        };
        hosts.iter().map(one).collect()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Answer {
    /// No instance can take the request.
    Unavailable,
    Maintenance(Maintenance),
    Proxy(Box<Proxy>),
}

impl Answer {
    pub fn proxy(&self) -> Option<&Proxy> {
        match self {
            Self::Proxy(proxy) => Some(proxy),
            Self::Unavailable | Self::Maintenance(_) => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Proxy {
    /// Shares that sum to 100%, with the default last: a sticky user then only moves toward a
    /// canary whose share grows.
    pub split: Vec<Target>,
    /// For a request that names a version, by header or by coming from a version of that name.
    pub picks: Vec<Pick>,
    pub mirrors: Vec<Target>,
    pub version_header: Option<VersionHeader>,
    pub sticky: Option<Sticky>,
    pub timeout: Option<Duration>,
    pub retry: Retry,
}

impl Proxy {
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        let picked = self.picks.iter().map(|pick| &pick.target);
        self.split
            .iter()
            .chain(picked)
            .chain(&self.mirrors)
            .map(|target| &target.path)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Target {
    pub path: Path,
    pub version: VersionName,
    pub share: Share,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pick {
    pub asked: VersionName,
    pub target: Target,
}
