//! What `clusters.json.j2` sees.

use serde::Serialize;

use super::seconds;
use crate::{
    base::{Address, RevisionId, ServiceName, VersionName},
    manifest::{CircuitBreaker, Protocol, Upstream},
    xds::{
        ClusterEndpoint, ClustersFile, FAILOVER_STAT_PREFIX, RevisionCluster, TcpSplit,
        endpoints_stat_name, failover_cluster_name, revision_cluster_name, tcp_split_name,
    },
};

/// Envoy's own default of 1,024 would turn a burst into errors.
const NO_LIMIT: u32 = 1_000_000_000;

#[derive(Serialize)]
pub struct View<'a> {
    serial: String,
    pools: Vec<PoolView<'a>>,
    entries: Vec<EntryView>,
}

#[derive(Serialize)]
struct PoolView<'a> {
    name: String,
    stat_name: String,
    service: &'a ServiceName,
    balancing: &'static str,
    /// HTTP's major version, if the pool speaks it.
    http: Option<u8>,
    ejects: bool,
    failures_to_eject: u32,
    #[serde(flatten)]
    limits: Limits,
    priorities: Vec<Vec<MemberView<'a>>>,
}

#[derive(Serialize)]
struct Limits {
    connect_timeout: String,
    idle_timeout: String,
    max_connections: u32,
    max_pending: u32,
    max_requests: u32,
    max_requests_per_connection: Option<u32>,
}

#[derive(Serialize)]
struct MemberView<'a> {
    socket: Option<String>,
    ip: Option<String>,
    port: Option<u16>,
    weight: u32,
    version: &'a VersionName,
}

#[derive(Serialize)]
struct EntryView {
    name: String,
    stat_name: String,
    attempts: Vec<String>,
    /// Set if an attempt can reach another revision than the one that the route chose.
    version_header: Option<String>,
}

pub fn of(file: &ClustersFile) -> View<'_> {
    let mut view = View {
        serial: file.config_version.0.to_string(),
        pools: Vec::new(),
        entries: Vec::new(),
    };
    for (service, part) in &file.parts {
        let clusters = &part.content;
        view.pools.extend(
            clusters
                .revisions
                .iter()
                .map(|(revision, pool)| pool_view(service, revision, pool)),
        );
        view.pools
            .extend(clusters.tcp.iter().map(|split| tcp_view(service, split)));
        view.entries.extend(clusters.failovers.iter().map(|entry| {
            EntryView {
                name: failover_cluster_name(service, &entry.failover),
                // Shared, so that a revision has one set of counters whatever stands in for it.
                stat_name: format!("{FAILOVER_STAT_PREFIX}{}", entry.failover.primary.key()),
                attempts: entry
                    .attempts
                    .iter()
                    .map(|revision| revision_cluster_name(service, revision))
                    .collect(),
                version_header: (entry
                    .attempts
                    .iter()
                    .find(|revision| **revision != entry.failover.primary))
                .and_then(|stand_in| clusters.revisions.get(stand_in)?.version_header.clone()),
            }
        }));
    }
    view
}

fn pool_view<'a>(
    service: &'a ServiceName,
    revision: &RevisionId,
    pool: &'a RevisionCluster,
) -> PoolView<'a> {
    PoolView {
        name: revision_cluster_name(service, revision),
        stat_name: endpoints_stat_name(revision.key(), pool.endpoints.keys()),
        service,
        balancing: "LEAST_REQUEST",
        http: Some(if pool.protocol == Protocol::Grpc {
            2
        } else {
            1
        }),
        ejects: pool.endpoints.len() > 1,
        failures_to_eject: 3,
        limits: limits(pool.upstream, pool.circuit_breaker),
        priorities: vec![
            pool.endpoints
                .values()
                .map(|member| member_view(member, &pool.version))
                .collect(),
        ],
    }
}

fn tcp_view<'a>(service: &'a ServiceName, split: &'a TcpSplit) -> PoolView<'a> {
    let tier = |is_fallback: bool| -> Vec<_> {
        let members = split
            .endpoints
            .values()
            .filter(|tcp| tcp.is_fallback == is_fallback);
        members
            .map(|tcp| member_view(&tcp.endpoint, &tcp.version))
            .collect()
    };
    PoolView {
        name: tcp_split_name(service),
        stat_name: endpoints_stat_name("tcp", split.endpoints.keys()),
        service,
        balancing: if split.sticky {
            "RING_HASH"
        } else {
            "ROUND_ROBIN"
        },
        http: None,
        ejects: split.endpoints.len() > 1,
        // The proxy cannot be told to avoid the member that it just tried.
        failures_to_eject: 1,
        limits: limits(split.upstream, CircuitBreaker::default()),
        priorities: [tier(false), tier(true)]
            .into_iter()
            .filter(|members| !members.is_empty())
            .collect(),
    }
}

fn limits(upstream: Upstream, breaker: CircuitBreaker) -> Limits {
    Limits {
        connect_timeout: seconds(upstream.connect_timeout),
        idle_timeout: seconds(upstream.idle_timeout),
        max_connections: upstream.max_connections.unwrap_or(NO_LIMIT),
        max_pending: breaker.max_pending.unwrap_or(NO_LIMIT),
        max_requests: breaker.max_requests.unwrap_or(NO_LIMIT),
        max_requests_per_connection: upstream.max_requests_per_connection,
    }
}

fn member_view<'a>(member: &ClusterEndpoint, version: &'a VersionName) -> MemberView<'a> {
    let (socket, ip, port) = match &member.address {
        Address::Unix(path) => (Some(path.to_string_lossy().into_owned()), None, None),
        Address::Tcp(address) => (None, Some(address.ip().to_string()), Some(address.port())),
    };
    MemberView {
        socket,
        ip,
        port,
        weight: member.weight,
        version,
    }
}
