//! Where Envoy would send a request, worked out from what it holds.

use std::net::SocketAddr;

use crate::{
    base::{InstanceId, RevisionId, ServiceName, Share, VersionName},
    manifest::Service,
    xds::{Answer, Door, File, Gate, HostMatch, Listener, Path, Proxy, Published},
};

/// An address, and the host that is asked for unless it is TCP.
pub type Entrance = (SocketAddr, Option<String>);

pub fn entrance(service: &Service) -> Option<Entrance> {
    Some((service.listen?, service.hosts.first().cloned()))
}

pub fn has_write(files: &Published, write: &File) -> bool {
    files
        .files()
        .any(|file| (file.id(), file.serial()) == (write.id(), write.serial()))
}

/// A part of the requests that name no version.
pub struct Branch<'a> {
    pub service: &'a ServiceName,
    pub version: &'a VersionName,
    pub share: Share,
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
            let branch = |(revision, share): (&RevisionId, &Share)| {
                Some(Branch {
                    service,
                    version: &split
                        .members
                        .values()
                        .find(|member| member.revision == *revision)?
                        .version,
                    share: *share,
                    revisions: split
                        .members
                        .values()
                        .map(|member| &member.revision)
                        .collect(),
                    instances: split.members.keys().collect(),
                })
            };
            split.shares.iter().filter_map(branch).collect()
        }
        (Some(Listener::Http { .. }), Some(host)) => {
            let host = HostMatch::Exact(host.clone());
            // The gateways of the simulation lead all requests to one service.
            let by_rule = held
                .site(*address)
                .and_then(|site| site.content.services().pop_first());
            let door = open_doors(held).find(|(service, door)| {
                door.gates.contains(&Gate::Public(*address))
                    && (door.hosts.contains(&host) || by_rule == Some(*service))
            });
            let Some((
                service,
                Door {
                    answer: Answer::Proxy(proxy),
                    ..
                },
            )) = door
            else {
                return Vec::new();
            };
            let branches = proxy.split.iter().map(|target| Branch {
                service,
                version: &target.version,
                share: target.share,
                revisions: vec![&target.path.first, &target.path.fallback],
                instances: members(held, service, &target.path).unwrap_or_default(),
            });
            branches.collect()
        }
        _ => Vec::new(),
    }
}

fn open_doors(held: &Published) -> impl Iterator<Item = (&ServiceName, &Door)> {
    let parts = held.tables.values().flat_map(|table| &table.parts);
    let doors =
        parts.flat_map(|(service, part)| part.content.iter().map(move |door| (service, door)));
    doors.filter(|(_, door)| {
        held.all_listeners()
            .filter_map(Listener::gate)
            .any(|gate| door.gates.contains(&gate))
    })
}

/// The revisions that the routes name.
pub fn named(held: &Published) -> impl Iterator<Item = (&ServiceName, &RevisionId)> {
    open_doors(held).flat_map(|(service, door)| {
        let paths = door.answer.proxy().into_iter().flat_map(Proxy::paths);
        paths.flat_map(move |path| [(service, &path.first), (service, &path.fallback)])
    })
}

/// `None` if the path names a cluster that Envoy lacks.
fn members<'a>(
    held: &'a Published,
    service: &ServiceName,
    path: &Path,
) -> Option<Vec<&'a InstanceId>> {
    let clusters = held.clusters_of(service)?;
    let mut attempts: Vec<_> = clusters
        .entries
        .iter()
        .find(|entry| entry.path == *path)?
        .attempts
        .iter()
        .collect();
    attempts.dedup();
    let pools: Option<Vec<_>> = attempts
        .into_iter()
        .map(|id| clusters.pools.get(id))
        .collect();
    Some(
        pools?
            .into_iter()
            .flat_map(|pool| pool.members.keys())
            .collect(),
    )
}

/// A cluster that Envoy lacks, though a route names it, or a TCP listener if there is no `path`.
#[derive(Debug)]
pub struct Dangling<'a> {
    pub service: &'a ServiceName,
    pub path: Option<&'a Path>,
}

/// Every instance that some request could reach, and the names that lead nowhere.
pub fn routed(held: &Published) -> (Vec<InstanceId>, Vec<Dangling<'_>>) {
    let (mut routed, mut dangling) = (Vec::new(), Vec::new());
    for (service, door) in open_doors(held) {
        let Answer::Proxy(proxy) = &door.answer else {
            continue;
        };
        let picked = proxy.picks.iter().map(|pick| &pick.target);
        for target in proxy.split.iter().chain(&proxy.mirrors).chain(picked) {
            match members(held, service, &target.path) {
                Some(members) => routed.extend(members.into_iter().cloned()),
                None => dangling.push(Dangling {
                    service,
                    path: Some(&target.path),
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
                Some(split) => routed.extend(split.members.keys().cloned()),
                None => dangling.push(Dangling {
                    service,
                    path: None,
                }),
            }
        }
    }
    (routed, dangling)
}
