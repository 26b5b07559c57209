//! Where Envoy would send a request, worked out from what it holds.

use std::net::SocketAddr;

use crate::{
    base::{InstanceId, RevisionId, ServiceName, VersionName, Weight},
    manifest::Service,
    xds::{
        Failover, File, HostMatch, Listener, ListenerKey, Proxy, Published, RouteAction,
        ServiceRoute,
    },
};

/// An address, and the host that is asked for unless it is TCP.
pub type Entrance = (SocketAddr, Option<String>);

pub fn entrance(service: &Service) -> Option<Entrance> {
    Some((service.listen?, service.hosts.first().cloned()))
}

pub fn has_write(files: &Published, write: &File) -> bool {
    files
        .files()
        .any(|file| (file.id(), file.config_version()) == (write.id(), write.config_version()))
}

/// A part of the requests that name no version.
pub struct Branch<'a> {
    pub service: &'a ServiceName,
    pub version: &'a VersionName,
    pub share: Weight,
    /// Each that gets an attempt.
    pub revisions: Vec<&'a RevisionId>,
    pub instances: Vec<&'a InstanceId>,
}

pub fn branches<'a>(held: &'a Published, (address, host): &Entrance) -> Vec<Branch<'a>> {
    match (
        held.all_listeners()
            .find(|listener| listener.address() == Some(*address)),
        host,
    ) {
        (Some(Listener::Tcp { service, .. }), None) => {
            let Some(split) = held
                .clusters_of(service)
                .and_then(|clusters| clusters.tcp.as_ref())
            else {
                return Vec::new();
            };
            let branch = |(revision, share): (&RevisionId, &Weight)| {
                Some(Branch {
                    service,
                    version: &split
                        .endpoints
                        .values()
                        .find(|member| member.revision == *revision)?
                        .version,
                    share: *share,
                    revisions: split
                        .endpoints
                        .values()
                        .map(|member| &member.revision)
                        .collect(),
                    instances: split.endpoints.keys().collect(),
                })
            };
            split.weights.iter().filter_map(branch).collect()
        }
        (Some(Listener::Http { .. }), Some(host)) => {
            let host = HostMatch::Exact(host.clone());
            // The gateways of the simulation lead all requests to one service.
            let by_rule = held
                .gateway_listener(*address)
                .and_then(|site| site.content.services().pop_first());
            let door = open_doors(held).find(|(service, door)| {
                door.listener_keys.contains(&ListenerKey::Public(*address))
                    && (door.hosts.contains(&host) || by_rule == Some(*service))
            });
            let Some((
                service,
                ServiceRoute {
                    action: RouteAction::Proxy(proxy),
                    ..
                },
            )) = door
            else {
                return Vec::new();
            };
            let branches = proxy.split.iter().map(|target| Branch {
                service,
                version: &target.version,
                share: target.weight,
                revisions: vec![&target.failover.primary, &target.failover.fallback],
                instances: members(held, service, &target.failover).unwrap_or_default(),
            });
            branches.collect()
        }
        _ => Vec::new(),
    }
}

fn open_doors(held: &Published) -> impl Iterator<Item = (&ServiceName, &ServiceRoute)> {
    let parts = held.tables.values().flat_map(|table| &table.parts);
    let doors =
        parts.flat_map(|(service, part)| part.content.iter().map(move |door| (service, door)));
    doors.filter(|(_, door)| {
        held.all_listeners()
            .filter_map(Listener::key)
            .any(|gate| door.listener_keys.contains(&gate))
    })
}

/// The revisions that the routes name.
pub fn named(held: &Published) -> impl Iterator<Item = (&ServiceName, &RevisionId)> {
    open_doors(held).flat_map(|(service, door)| {
        let paths = door.action.proxy().into_iter().flat_map(Proxy::failovers);
        paths.flat_map(move |path| [(service, &path.primary), (service, &path.fallback)])
    })
}

/// `None` if the path names a cluster that Envoy lacks.
fn members<'a>(
    held: &'a Published,
    service: &ServiceName,
    path: &Failover,
) -> Option<Vec<&'a InstanceId>> {
    let clusters = held.clusters_of(service)?;
    let mut attempts: Vec<_> = clusters
        .failovers
        .iter()
        .find(|entry| entry.failover == *path)?
        .attempts
        .iter()
        .collect();
    attempts.dedup();
    let pools: Option<Vec<_>> = attempts
        .into_iter()
        .map(|id| clusters.revisions.get(id))
        .collect();
    Some(
        pools?
            .into_iter()
            .flat_map(|pool| pool.endpoints.keys())
            .collect(),
    )
}

/// A cluster that Envoy lacks, though a route names it, or a TCP listener if there is no `path`.
#[derive(Debug)]
pub struct Dangling<'a> {
    pub service: &'a ServiceName,
    pub path: Option<&'a Failover>,
}

/// Every instance that some request could reach, and the names that lead nowhere.
pub fn routed(held: &Published) -> (Vec<InstanceId>, Vec<Dangling<'_>>) {
    let (mut routed, mut dangling) = (Vec::new(), Vec::new());
    for (service, door) in open_doors(held) {
        let RouteAction::Proxy(proxy) = &door.action else {
            continue;
        };
        let picked = proxy.header_routes.iter().map(|pick| &pick.target);
        for target in proxy.split.iter().chain(&proxy.mirrors).chain(picked) {
            match members(held, service, &target.failover) {
                Some(members) => routed.extend(members.into_iter().cloned()),
                None => dangling.push(Dangling {
                    service,
                    path: Some(&target.failover),
                }),
            }
        }
    }
    for listener in held.all_listeners() {
        if let Listener::Tcp { service, .. } = listener {
            match held
                .clusters_of(service)
                .and_then(|clusters| clusters.tcp.as_ref())
            {
                Some(split) => routed.extend(split.endpoints.keys().cloned()),
                None => dangling.push(Dangling {
                    service,
                    path: None,
                }),
            }
        }
    }
    (routed, dangling)
}
