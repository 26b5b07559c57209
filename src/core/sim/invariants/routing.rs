//! Works out from Envoy's active configuration where it would send a request.

use std::net::SocketAddr;

use crate::{
    base::{InstanceId, RevisionId, ServiceName, VersionName, Weight},
    manifest::Service,
    xds::{
        Failover, File, HostMatch, Listener, ListenerKey, Proxy, Published, RouteAction,
        ServiceRoute,
    },
};

/// How a client reaches a service: the address that it connects to, and the host name that it asks
/// for. TCP has no host name.
pub type Frontend = (SocketAddr, Option<String>);

/// The frontend of a service, or `None` if it has no `listen`.
pub fn frontend(service: &Service) -> Option<Frontend> {
    Some((service.listen?, service.hosts.first().cloned()))
}

/// Whether `files` has the same config version of this file as `write`.
pub fn contains_write(files: &Published, write: &File) -> bool {
    files
        .files()
        .any(|file| (file.id(), file.config_version()) == (write.id(), write.config_version()))
}

/// One part of a traffic split.
pub struct Branch<'a> {
    pub service: &'a ServiceName,
    pub version: &'a VersionName,
    pub weight: Weight,
    /// The revisions that Envoy tries for these requests, including the fallback.
    pub revisions: Vec<&'a RevisionId>,
    /// The instances of those revisions.
    pub instances: Vec<&'a InstanceId>,
}

/// The traffic split of the requests to a frontend that have no version header. It is empty if no
/// route proxies them.
pub fn default_branches<'a>(active: &'a Published, (address, host): &Frontend) -> Vec<Branch<'a>> {
    match (
        active
            .all_listeners()
            .find(|listener| listener.address() == Some(*address)),
        host,
    ) {
        (Some(Listener::Tcp { service, .. }), None) => {
            let Some(split) = active
                .clusters_of(service)
                .and_then(|clusters| clusters.tcp.as_ref())
            else {
                return Vec::new();
            };
            let branch = |(revision, weight): (&RevisionId, &Weight)| {
                Some(Branch {
                    service,
                    version: &split
                        .endpoints
                        .values()
                        .find(|endpoint| endpoint.revision == *revision)?
                        .version,
                    weight: *weight,
                    revisions: split
                        .endpoints
                        .values()
                        .map(|endpoint| &endpoint.revision)
                        .collect(),
                    instances: split.endpoints.keys().collect(),
                })
            };
            split.weights.iter().filter_map(branch).collect()
        }
        (Some(Listener::Http { .. }), Some(host)) => {
            let host = HostMatch::Exact(host.clone());
            // In the simulation, a gateway sends all requests to one service.
            let by_rule = active
                .gateway_listener(*address)
                .and_then(|gateway| gateway.content.services().pop_first());
            let route = active_routes(active).find(|(service, route)| {
                route.listener_keys.contains(&ListenerKey::Public(*address))
                    && (route.hosts.contains(&host) || by_rule == Some(*service))
            });
            let Some((
                service,
                ServiceRoute {
                    action: RouteAction::Proxy(proxy),
                    ..
                },
            )) = route
            else {
                return Vec::new();
            };
            let branches = proxy.split.iter().map(|target| Branch {
                service,
                version: &target.version,
                weight: target.weight,
                revisions: vec![&target.failover.primary, &target.failover.fallback],
                instances: endpoints_of(active, service, &target.failover).unwrap_or_default(),
            });
            branches.collect()
        }
        _ => Vec::new(),
    }
}

/// The service routes that some active listener uses.
fn active_routes(active: &Published) -> impl Iterator<Item = (&ServiceName, &ServiceRoute)> {
    let parts = active.tables.values().flat_map(|table| &table.parts);
    let routes =
        parts.flat_map(|(service, part)| part.content.iter().map(move |route| (service, route)));
    routes.filter(|(_, route)| {
        active
            .all_listeners()
            .filter_map(Listener::key)
            .any(|key| route.listener_keys.contains(&key))
    })
}

/// The revisions that the active routes name.
pub fn referenced_revisions(
    active: &Published,
) -> impl Iterator<Item = (&ServiceName, &RevisionId)> {
    active_routes(active).flat_map(|(service, route)| {
        let failovers = route.action.proxy().into_iter().flat_map(Proxy::failovers);
        failovers
            .flat_map(move |failover| [(service, &failover.primary), (service, &failover.fallback)])
    })
}

/// The instances behind a failover cluster, or `None` if Envoy lacks it or a cluster that it names.
fn endpoints_of<'a>(
    active: &'a Published,
    service: &ServiceName,
    failover: &Failover,
) -> Option<Vec<&'a InstanceId>> {
    let clusters = active.clusters_of(service)?;
    let mut attempts: Vec<_> = clusters
        .failovers
        .iter()
        .find(|cluster| cluster.failover == *failover)?
        .attempts
        .iter()
        .collect();
    attempts.dedup();
    let revision_clusters: Option<Vec<_>> = attempts
        .into_iter()
        .map(|id| clusters.revisions.get(id))
        .collect();
    Some(
        revision_clusters?
            .into_iter()
            .flat_map(|cluster| cluster.endpoints.keys())
            .collect(),
    )
}

/// A reference to a cluster that Envoy lacks.
#[derive(Debug)]
pub struct Dangling<'a> {
    pub service: &'a ServiceName,
    /// What the route names, or `None` if the reference is a TCP listener's.
    pub failover: Option<&'a Failover>,
}

/// Every instance that some request could reach, and every dangling reference.
pub fn reachable_instances(active: &Published) -> (Vec<InstanceId>, Vec<Dangling<'_>>) {
    let (mut routed, mut dangling) = (Vec::new(), Vec::new());
    for (service, route) in active_routes(active) {
        let RouteAction::Proxy(proxy) = &route.action else {
            continue;
        };
        let header_targets = proxy.header_routes.iter().map(|route| &route.target);
        for target in proxy
            .split
            .iter()
            .chain(&proxy.mirrors)
            .chain(header_targets)
        {
            match endpoints_of(active, service, &target.failover) {
                Some(endpoints) => routed.extend(endpoints.into_iter().cloned()),
                None => dangling.push(Dangling {
                    service,
                    failover: Some(&target.failover),
                }),
            }
        }
    }
    for listener in active.all_listeners() {
        if let Listener::Tcp { service, .. } = listener {
            match active
                .clusters_of(service)
                .and_then(|clusters| clusters.tcp.as_ref())
            {
                Some(split) => routed.extend(split.endpoints.keys().cloned()),
                None => dangling.push(Dangling {
                    service,
                    failover: None,
                }),
            }
        }
    }
    (routed, dangling)
}
