//! One service's clusters.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::ConfigVersion;
use crate::{
    base::{Address, InstanceId, RevisionId, ServiceName, Timestamp, VersionName, digest, slug},
    manifest::{CircuitBreaker, Endpoint, Protocol, Upstream},
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ServiceClusters {
    #[serde(rename = "pools")]
    pub revisions: BTreeMap<RevisionId, RevisionCluster>,
    /// In order of `path`.
    #[serde(rename = "entries")]
    pub failovers: Vec<FailoverCluster>,
    /// A TCP listener has no routes, so its split is a cluster of its own.
    pub tcp: Option<TcpSplit>,
}

impl ServiceClusters {
    pub fn is_empty(&self) -> bool {
        self.revisions.is_empty() && self.failovers.is_empty() && self.tcp.is_none()
    }

    pub fn failover_cluster(&self, path: &Failover) -> Option<&FailoverCluster> {
        let index = self
            .failovers
            .binary_search_by(|entry| entry.failover.cmp(path))
            .ok()?;
        self.failovers.get(index)
    }

    pub fn endpoint(&self, id: &InstanceId) -> Option<&ClusterEndpoint> {
        let pooled = self
            .revisions
            .values()
            .find_map(|pool| pool.endpoints.get(id));
        pooled.or_else(|| Some(&self.tcp.as_ref()?.endpoints.get(id)?.endpoint))
    }

    pub fn endpoints(&self) -> impl Iterator<Item = (&InstanceId, &ClusterEndpoint)> {
        let pooled = self.revisions.values().flat_map(|pool| &pool.endpoints);
        let split = self
            .tcp
            .iter()
            .flat_map(|tcp| &tcp.endpoints)
            .map(|(id, tcp)| (id, &tcp.endpoint));
        pooled.chain(split)
    }
}

/// The instances of one revision. It is never empty, as Envoy would not retry past it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RevisionCluster {
    pub version: VersionName,
    pub protocol: Protocol,
    pub upstream: Upstream,
    pub circuit_breaker: CircuitBreaker,
    /// The header in which its members are told their version.
    #[serde(default)]
    pub version_header: Option<String>,
    #[serde(rename = "members")]
    pub endpoints: BTreeMap<InstanceId, ClusterEndpoint>,
    /// Empty for containers. With this, endpoints are still known after the state is lost.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    #[serde(rename = "endpoints")]
    pub external_servers: BTreeSet<Endpoint>,
    /// The write that added the pool.
    pub since: ConfigVersion,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClusterEndpoint {
    pub address: Address,
    pub weight: u32,
    /// The write that added the member.
    pub since: ConfigVersion,
}

/// What a route names: the revision that is tried first, and the one that stands in for it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Failover {
    #[serde(rename = "first")]
    pub primary: RevisionId,
    pub fallback: RevisionId,
}

impl Failover {
    pub fn only(revision: &RevisionId) -> Self {
        Self {
            primary: revision.clone(),
            fallback: revision.clone(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FailoverCluster {
    #[serde(rename = "path")]
    pub failover: Failover,
    /// The pool for each attempt.
    pub attempts: Vec<RevisionId>,
    /// When a pool of `path` went. The name then leads to the default for a while, for a request
    /// that has chosen it and has yet to be sent.
    pub retired: Option<Timestamp>,
    /// The write from which it has led where `path` says.
    pub since: ConfigVersion,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TcpSplit {
    #[serde(rename = "members")]
    pub endpoints: BTreeMap<InstanceId, TcpEndpoint>,
    #[serde(rename = "shares")]
    pub weights: BTreeMap<RevisionId, crate::base::Weight>,
    pub sticky: bool,
    pub upstream: Upstream,
    pub since: ConfigVersion,
}

impl TcpSplit {
    pub fn revisions(&self) -> BTreeSet<&RevisionId> {
        self.endpoints
            .values()
            .map(|member| &member.revision)
            .collect()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TcpEndpoint {
    pub revision: RevisionId,
    pub version: VersionName,
    #[serde(rename = "member")]
    pub endpoint: ClusterEndpoint,
    /// It gets connections only when the others refuse them.
    pub is_fallback: bool,
}

pub fn revision_cluster_name(service: &ServiceName, revision: &RevisionId) -> String {
    format!("{}/{revision}", slug(service.as_str()))
}

pub fn failover_cluster_name(service: &ServiceName, path: &Failover) -> String {
    format!(
        "{}/{}/{}",
        slug(service.as_str()),
        path.primary,
        path.fallback
    )
}

pub fn tcp_split_name(service: &ServiceName) -> String {
    format!(
        "{}/tcp-{}",
        slug(service.as_str()),
        digest(service.as_str(), 12)
    )
}

/// Followed by a revision's key, it names the statistics of the requests that try that revision first.
pub const FAILOVER_STAT_PREFIX: &str = "entry_";

/// The name of a cluster's statistics lists its members. Envoy keeps them for as long as a request
/// uses the cluster, even one since replaced, so they tell which instances may still be busy.
pub fn endpoints_stat_name<'a>(key: &str, members: impl Iterator<Item = &'a InstanceId>) -> String {
    members.fold(format!("pool_{key}"), |name, member| {
        name + "_" + member.as_str()
    })
}

/// The inverse of [`member_stat_name`].
pub fn endpoints_in_stat_name(name: &str) -> impl Iterator<Item = InstanceId> {
    name.strip_prefix("pool_")
        .unwrap_or_default()
        .split('_')
        .skip(1)
        .map(InstanceId::from)
}
