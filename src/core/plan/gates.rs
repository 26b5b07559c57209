//! What services and gateways share: who gets each host of each address, and which listeners are open.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    time::Duration,
};

use super::{
    Action, Condition, Job, gateways::Fronts, objects::Objects, pass::Pass, service::ServicePass,
};
use crate::{
    base::{ServiceName, Timestamp, overlap},
    manifest::Protocol,
    state::observed::{JobKey, JobResult},
    xds::{
        ConfigVersion, FileId, GatewayListener, HostMatch, Listener, ListenerKey, RouteAction,
        ServiceRoute,
    },
};

/// A port that was free may be taken while its service starts.
const CHECK_PORT_EVERY: Duration = Duration::from_secs(1);

/// Who gets what two services ask for, as when one is renamed. The first is best.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Claim {
    AskedAndReady,
    Holder,
    Unready,
}

/// The gateways' listeners that cannot be opened, and why.
type Blocked = BTreeMap<Listener, Condition>;

/// Gives each service its doors, and returns the listeners that should be open and the gateways' sites.
pub fn assign<'a>(
    pass: &mut Pass<'a>,
    services: &mut [ServicePass<'a>],
    objects: &mut Objects,
    source_is_whole: bool,
) -> (BTreeSet<Listener>, Fronts) {
    let mut callers: BTreeMap<ServiceName, BTreeSet<ListenerKey>> = BTreeMap::new();
    let mut tcp_listeners: BTreeMap<&ServiceName, Vec<&Listener>> = BTreeMap::new();
    for listener in pass.observed.published.all_listeners() {
        if let Listener::Tcp {
            service,
            options: edge,
            ..
        } = listener
            && !edge.has_rules
        {
            tcp_listeners.entry(service).or_default().push(listener);
        }
    }
    for service in services.iter_mut() {
        let mut listeners = BTreeSet::new();
        for revision in service.callers() {
            listeners.insert(Listener::Egress {
                service: service.name.clone(),
                version: revision.version.clone(),
            });
            for callee in &revision.egress {
                callers
                    .entry(callee.clone())
                    .or_default()
                    .insert(ListenerKey::Egress(service.name.clone()));
            }
        }
        service.listeners.extend(listeners);
    }
    for service in services.iter_mut() {
        let open_tcp = tcp_listeners.remove(&service.name).unwrap_or_default();
        propose(service, callers.remove(&service.name), &open_tcp, pass);
    }
    let fronts = Fronts::decide(objects, services, source_is_whole, pass);
    services
        .iter_mut()
        .for_each(|service| make_way(service, &fronts, pass));
    settle_hosts(services, pass);
    let mut open = open_listeners(services, pass);
    let blocked = open_sites(&fronts, objects, &mut open, pass);
    let sites = fronts.by_service();
    for service in services {
        lead_to(
            service,
            sites.get(&service.name).map_or(&[], Vec::as_slice),
            &blocked,
            pass,
        );
    }
    describe_closing(&open, pass);
    (open, fronts)
}

/// A service leaves a port when a gateway has it, and no sooner, so that a move from `listen` to a
/// Gateway has no gap.
fn make_way<'a>(service: &mut ServicePass<'a>, fronts: &Fronts, pass: &Pass<'a>) {
    let is_taken =
        |address: Option<SocketAddr>| address.is_some_and(|address| fronts.holds(address.port()));
    service.doors.retain(|door| !is_taken(door.address()));
    service
        .listeners
        .retain(|listener| !is_taken(listener.address()));
    let Some(definition) = service.in_force().filter(|_| !service.is_frozen) else {
        return;
    };
    for door in pass
        .observed
        .published
        .routes_of(&service.name)
        .filter(|door| !door.hosts.is_empty())
    {
        if let Some(address) = door
            .address()
            .filter(|address| fronts.coming.contains(address))
            && service
                .doors
                .iter()
                .all(|other| other.listener_keys != door.listener_keys)
        {
            service.doors.push(ServiceRoute {
                action: service.answer(&definition, false, pass),
                ..door.clone()
            });
            service.listeners.push(Listener::http(address));
        }
    }
}

/// Gives a service a door on each site whose rules lead to it.
fn lead_to<'a>(
    service: &mut ServicePass<'a>,
    sites: &[&GatewayListener],
    blocked: &Blocked,
    pass: &Pass<'a>,
) {
    let definition = service
        .in_force()
        .filter(|service| service.protocol.takes_requests());
    for site in sites {
        service.has_tcp_gateway |= site.listener.tcp_service().is_some();
        service.listeners.push(site.listener.clone());
        blocked
            .get(&site.listener)
            .into_iter()
            .for_each(|wait| service.wait(wait.clone()));
        let Some(gates) = site.listener.key().map(|gate| vec![gate]) else {
            continue;
        };
        let answer = if service.is_frozen {
            let mut published = pass.observed.published.routes_of(&service.name);
            published
                .find(|door| door.listener_keys == gates)
                .map(|door| door.action.clone())
        } else {
            definition
                .as_ref()
                .map(|definition| service.answer(definition, false, pass))
        };
        service.doors.extend(answer.map(|answer| ServiceRoute {
            listener_keys: gates,
            hosts: Vec::new(),
            action: answer,
        }));
        if !pass.is_listening(&site.listener) {
            service.wait(Condition::Listener(site.listener.name()));
        }
    }
    // In the order in which the tables give them back.
    service.doors.sort_by_key(ServiceRoute::table);
}

fn open_sites(
    fronts: &Fronts,
    objects: &mut Objects,
    open: &mut BTreeSet<Listener>,
    pass: &mut Pass<'_>,
) -> Blocked {
    let mut blocked = Blocked::new();
    open.extend(fronts.relay_listeners());
    for GatewayListener {
        gateway, listener, ..
    } in fronts.sites.values().map(|site| &**site)
    {
        if !is_held(listener, pass) {
            match check_port(listener, pass) {
                Ok(true) => pass.step(
                    None,
                    Action::Listen,
                    format!("{gateway}: {}", describe(listener)),
                    Some(FileId::Listeners),
                ),
                Ok(false) => continue,
                Err(wait) => {
                    blocked.insert(listener.clone(), wait.clone());
                    objects
                        .entry(gateway.clone())
                        .and_modify(|gateway| gateway.waits.push(wait));
                    continue;
                }
            }
        }
        open.insert(listener.clone());
    }
    blocked
}

fn propose<'a>(
    service: &mut ServicePass<'a>,
    callers: Option<BTreeSet<ListenerKey>>,
    open_tcp: &[&Listener],
    pass: &Pass<'a>,
) {
    let published: Vec<&ServiceRoute> = pass
        .observed
        .published
        .routes_of(&service.name)
        .filter(|door| !door.hosts.is_empty())
        .collect();
    if service.is_frozen {
        service.doors = published.iter().map(|door| (*door).clone()).collect();
        service
            .listeners
            .extend(open_tcp.iter().map(|listener| (*listener).clone()));
        service.listeners.extend(
            published
                .iter()
                .filter_map(|door| door.address())
                .map(Listener::http),
        );
        return;
    }
    let Some(definition) = service.in_force() else {
        return;
    };
    if let Some(address) = definition.listen {
        let listener = |address| match definition.protocol {
            Protocol::Tcp => Listener::tcp(address, service.name.clone()),
            _ => Listener::http(address),
        };
        // The old address serves until the new one does, unless the two cannot be bound together.
        let is_moving = !pass.is_listening(&listener(address));
        let earlier = published
            .iter()
            .filter_map(|door| door.address())
            .chain(open_tcp.iter().filter_map(|listener| listener.address()));
        let earlier = earlier.filter(|old| {
            is_moving
                && !overlap(*old, address)
                && pass.observed.published.has_listener(&listener(*old))
        });
        let listeners: BTreeSet<_> = earlier.chain([address]).map(listener).collect();
        for gate in listeners.iter().filter_map(Listener::key) {
            let hosts = HostMatch::all_of(&definition.hosts);
            service.doors.push(ServiceRoute {
                listener_keys: vec![gate],
                hosts,
                action: service.answer(&definition, false, pass),
            });
        }
        service.listeners.extend(listeners);
    }
    if let Some(callers) = callers.filter(|_| definition.protocol.takes_requests()) {
        let hosts = vec![HostMatch::Exact(service.name.as_str().to_lowercase())];
        service.doors.push(ServiceRoute {
            listener_keys: callers.into_iter().collect(),
            hosts,
            action: service.answer(&definition, true, pass),
        });
    }
}

fn settle_hosts<'a>(services: &mut [ServicePass<'a>], pass: &Pass<'a>) {
    let mut best: BTreeMap<(SocketAddr, HostMatch), (Claim, usize)> = BTreeMap::new();
    for (index, service) in services.iter().enumerate() {
        for (door, address) in service
            .doors
            .iter()
            .filter_map(|door| Some((door, door.address()?)))
        {
            for host in &door.hosts {
                let mut published = pass.observed.published.routes_of(&service.name);
                let claim = if service.is_asked_for() && door.action != RouteAction::Unavailable {
                    Claim::AskedAndReady
                } else if published
                    .any(|old| old.listener_keys == door.listener_keys && old.hosts.contains(host))
                    || (pass.routes_are_unknown() && door.action != RouteAction::Unavailable)
                {
                    Claim::Holder
                } else {
                    Claim::Unready
                };
                let entry = best
                    .entry((address, host.clone()))
                    .or_insert((claim, index));
                *entry = (claim, index).min(*entry);
            }
        }
    }
    for (index, service) in services.iter_mut().enumerate() {
        for door in &mut service.doors {
            let Some(address) = door.address() else {
                continue;
            };
            door.hosts.retain(|host| {
                best.get(&(address, host.clone()))
                    .is_some_and(|(_, winner)| *winner == index)
            });
        }
        service.doors.retain(|door| !door.hosts.is_empty());
    }
}

fn open_listeners<'a>(services: &mut [ServicePass<'a>], pass: &mut Pass<'a>) -> BTreeSet<Listener> {
    let published = &pass.observed.published;
    let mut best: BTreeMap<String, (Claim, Listener, ServiceName)> = BTreeMap::new();
    for service in services.iter_mut() {
        for listener in service.listeners.clone() {
            let has_answer = has_answer(service, &listener, pass);
            if is_held(&listener, pass) || (is_free(service, &listener, pass) && has_answer) {
                let claim = if has_answer && service.is_asked_for() {
                    Claim::AskedAndReady
                } else {
                    Claim::Holder
                };
                let bid = (claim, listener.clone(), service.name.clone());
                best.entry(listener.name())
                    .and_modify(|best| *best = bid.clone().min(best.clone()))
                    .or_insert(bid);
            }
            if has_answer && !pass.is_listening(&listener) {
                service.wait(Condition::Listener(listener.name()));
            }
        }
    }
    let mut open = BTreeSet::new();
    for (_, listener, service) in best.into_values() {
        if !published.has_listener(&listener) {
            pass.step(
                Some(&service),
                Action::Listen,
                describe(&listener),
                Some(FileId::Listeners),
            );
        }
        open.insert(listener);
    }
    open
}

fn describe_closing(open: &BTreeSet<Listener>, pass: &mut Pass<'_>) {
    let closing = pass
        .observed
        .published
        .all_listeners()
        .filter(|listener| !open.contains(listener));
    for address in closing.filter_map(Listener::address) {
        let text = match open
            .iter()
            .any(|listener| listener.address() == Some(address))
        {
            true => format!("drain the connections of the old listener on {address}"),
            false => format!("stop listening on {address}"),
        };
        pass.step(None, Action::Close, text, Some(FileId::Listeners));
    }
}

fn describe(listener: &Listener) -> String {
    match listener {
        Listener::Http { address, .. } | Listener::Tcp { address, .. } => {
            format!("listen on {address}")
        }
        Listener::Internal { .. } => "open a relay".to_owned(),
        Listener::Egress { version, .. } => format!("open the egress socket of {version}"),
    }
}

/// A port opens only once there is something to answer with, and its routes or cluster are written.
fn has_answer<'a>(service: &ServicePass<'a>, listener: &Listener, pass: &Pass<'a>) -> bool {
    match listener {
        Listener::Egress { .. } | Listener::Internal { .. } => true,
        Listener::Tcp { .. } => service.has_tcp_split(pass),
        Listener::Http { address, .. } => {
            let mut doors = service
                .doors
                .iter()
                .filter(|door| door.address() == Some(*address));
            doors.any(|door| door.action != RouteAction::Unavailable)
        }
    }
}

/// Whether a listener is published and should stay so. One whose port was taken while Envoy was
/// down must go, or the new Envoy would refuse the file for ever, and so hold up every service.
fn is_held(listener: &Listener, pass: &mut Pass<'_>) -> bool {
    /// Far more than can fail while Envoy itself has just bound the port.
    const SURELY_TAKEN: u32 = 5;
    let observed = pass.observed;
    let has_refused_all = observed
        .envoy
        .loaded
        .as_ref()
        .and_then(|loaded| loaded.files.get(&FileId::Listeners))
        == Some(&ConfigVersion::default());
    let is_lost = |pass: &mut Pass<'_>| {
        let check = listener
            .address()
            .and_then(|address| observed.jobs.get(&JobKey::CheckPort(address)));
        check_port(listener, pass).is_err()
            && matches!(
                check.and_then(|check| check.last.as_ref()),
                Some(JobResult::Failed {
                    failures: SURELY_TAKEN..,
                    ..
                })
            )
    };
    observed.published.has_listener(listener)
        && !(has_refused_all && pass.envoy_wait().is_none() && is_lost(pass))
}

fn is_free<'a>(service: &mut ServicePass<'a>, listener: &Listener, pass: &mut Pass<'a>) -> bool {
    check_port(listener, pass).map_err(|wait| service.wait(wait)) == Ok(true)
}

/// Envoy rejects its whole file of listeners for one port that is taken, so each is tried first.
fn check_port(listener: &Listener, pass: &mut Pass<'_>) -> Result<bool, Condition> {
    let Some(address) = listener.address() else {
        return Ok(true);
    };
    let name = listener.name();
    if pass
        .observed
        .envoy
        .loaded
        .as_ref()
        .is_some_and(|loaded| loaded.listening.contains(&name))
    {
        return Ok(true);
    }
    let asked = pass.ask(
        Job::CheckPort(address),
        Timestamp::default(),
        Some(CHECK_PORT_EVERY),
    );
    match asked.error {
        Some(error) => Err(Condition::PortTaken(error.to_owned())),
        None => Ok(asked.outcome.is_some()),
    }
}
