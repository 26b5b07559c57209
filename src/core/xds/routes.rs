//! One service's routes.

use std::{net::SocketAddr, time::Duration};

use serde::{Deserialize, Serialize};

use super::{Failover, ListenerKey, TableId};
use crate::{
    base::{RevisionId, VersionName, Weight},
    manifest::{Maintenance, Retry, Sticky, VersionHeader},
};

/// The requests that reach a service through some gates of one table, and what becomes of them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ServiceRoute {
    #[serde(rename = "gates")]
    pub listener_keys: Vec<ListenerKey>,
    /// Each is short for a [`Rule`](super::Rule) that leads here. With none, a gateway's rules do.
    pub hosts: Vec<HostMatch>,
    #[serde(rename = "answer")]
    pub action: RouteAction,
}

impl ServiceRoute {
    /// `None` for the door of callers inside the host.
    pub fn address(&self) -> Option<SocketAddr> {
        match self.listener_keys.first() {
            Some(ListenerKey::Public(address)) => Some(*address),
            Some(ListenerKey::Egress(_) | ListenerKey::Internal(_)) | None => None,
        }
    }

    pub fn is_egress(&self) -> bool {
        self.address().is_none()
    }

    pub fn table(&self) -> Option<TableId> {
        self.listener_keys.first().map(ListenerKey::table)
    }

    /// The door that stands for a service's traffic: a public one, if it has any.
    pub fn main<'a>(doors: impl Iterator<Item = &'a Self>) -> Option<&'a Self> {
        doors.min_by_key(|door| door.is_egress())
    }

    pub fn split(door: Option<&Self>) -> Vec<(RevisionId, Weight)> {
        let targets = door
            .and_then(|door| door.action.proxy())
            .into_iter()
            .flat_map(|proxy| &proxy.split);
        targets
            .map(|target| (target.failover.primary.clone(), target.weight))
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
pub enum RouteAction {
    /// No instance can take the request.
    Unavailable,
    Maintenance(Maintenance),
    Proxy(Box<Proxy>),
}

impl RouteAction {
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
    pub split: Vec<WeightedTarget>,
    /// For a request that names a version, by header or by coming from a version of that name.
    #[serde(rename = "picks")]
    pub header_routes: Vec<HeaderRoute>,
    pub mirrors: Vec<WeightedTarget>,
    pub version_header: Option<VersionHeader>,
    pub sticky: Option<Sticky>,
    pub timeout: Option<Duration>,
    pub retry: Retry,
}

impl Proxy {
    pub fn failovers(&self) -> impl Iterator<Item = &Failover> {
        let picked = self.header_routes.iter().map(|pick| &pick.target);
        self.split
            .iter()
            .chain(picked)
            .chain(&self.mirrors)
            .map(|target| &target.failover)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WeightedTarget {
    #[serde(rename = "path")]
    pub failover: Failover,
    pub version: VersionName,
    #[serde(rename = "share")]
    pub weight: Weight,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HeaderRoute {
    #[serde(rename = "asked")]
    pub requested_version: VersionName,
    pub target: WeightedTarget,
}
