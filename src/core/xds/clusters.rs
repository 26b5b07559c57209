//! One service's clusters.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::Serial;
use crate::{
    base::{Address, InstanceId, Moment, RevisionId, ServiceName, VersionName, digest, slug},
    manifest::{CircuitBreaker, Endpoint, Protocol, Upstream},
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ServiceClusters {
    pub pools: BTreeMap<RevisionId, Pool>,
    /// In order of `path`.
    pub entries: Vec<Entry>,
    /// A TCP listener has no routes, so its split is a cluster of its own.
    pub tcp: Option<TcpSplit>,
}

impl ServiceClusters {
    pub fn is_empty(&self) -> bool {
        self.pools.is_empty() && self.entries.is_empty() && self.tcp.is_none()
    }

    pub fn entry(&self, path: &Path) -> Option<&Entry> {
        let index = self
            .entries
            .binary_search_by(|entry| entry.path.cmp(path))
            .ok()?;
        self.entries.get(index)
    }

    pub fn member(&self, id: &InstanceId) -> Option<&Member> {
        let pooled = self.pools.values().find_map(|pool| pool.members.get(id));
        pooled.or_else(|| Some(&self.tcp.as_ref()?.members.get(id)?.member))
    }

    pub fn members(&self) -> impl Iterator<Item = (&InstanceId, &Member)> {
        let pooled = self.pools.values().flat_map(|pool| &pool.members);
        let split = self
            .tcp
            .iter()
            .flat_map(|tcp| &tcp.members)
            .map(|(id, tcp)| (id, &tcp.member));
        pooled.chain(split)
    }
}

/// The instances of one revision. It is never empty, as Envoy would not retry past it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Pool {
    pub version: VersionName,
    pub protocol: Protocol,
    pub upstream: Upstream,
    pub circuit_breaker: CircuitBreaker,
    /// The header in which its members are told their version.
    #[serde(default)]
    pub version_header: Option<String>,
    pub members: BTreeMap<InstanceId, Member>,
    /// Empty for containers. With this, endpoints are still known after the state is lost.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub endpoints: BTreeSet<Endpoint>,
    /// The write that added the pool.
    pub since: Serial,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub address: Address,
    pub weight: u32,
    /// The write that added the member.
    pub since: Serial,
}

/// What a route names: the revision that is tried first, and the one that stands in for it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Path {
    pub first: RevisionId,
    pub fallback: RevisionId,
}

impl Path {
    pub fn only(revision: &RevisionId) -> Self {
        Self {
            first: revision.clone(),
            fallback: revision.clone(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    pub path: Path,
    /// The pool for each attempt.
    pub attempts: Vec<RevisionId>,
    /// When a pool of `path` went. The name then leads to the default for a while, for a request
    /// that has chosen it and has yet to be sent.
    pub retired: Option<Moment>,
    /// The write from which it has led where `path` says.
    pub since: Serial,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TcpSplit {
    pub members: BTreeMap<InstanceId, TcpMember>,
    pub shares: BTreeMap<RevisionId, crate::base::Share>,
    pub sticky: bool,
    pub upstream: Upstream,
    pub since: Serial,
}

impl TcpSplit {
    pub fn revisions(&self) -> BTreeSet<&RevisionId> {
        self.members
            .values()
            .map(|member| &member.revision)
            .collect()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TcpMember {
    pub revision: RevisionId,
    pub version: VersionName,
    pub member: Member,
    /// It gets connections only when the others refuse them.
    pub is_fallback: bool,
}

pub fn pool_name(service: &ServiceName, revision: &RevisionId) -> String {
    format!("{}/{revision}", slug(service.as_str()))
}

pub fn entry_name(service: &ServiceName, path: &Path) -> String {
    format!(
        "{}/{}/{}",
        slug(service.as_str()),
        path.first,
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
pub const ENTRY_STAT_PREFIX: &str = "entry_";

/// The name of a cluster's statistics lists its members. Envoy keeps them for as long as a request
/// uses the cluster, even one since replaced, so they tell which instances may still be busy.
pub fn member_stat_name<'a>(key: &str, members: impl Iterator<Item = &'a InstanceId>) -> String {
    members.fold(format!("pool_{key}"), |name, member| {
        name + "_" + member.as_str()
    })
}

/// The inverse of [`member_stat_name`].
pub fn members_in_stat_name(name: &str) -> impl Iterator<Item = InstanceId> {
    name.strip_prefix("pool_")
        .unwrap_or_default()
        .split('_')
        .skip(1)
        .map(InstanceId::from)
}
