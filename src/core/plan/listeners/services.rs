//! The routes and listeners of each service: its own `listen`, its egress, and those of gateways.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
};

use super::{Claim, Draft, GatewayPlan, ports::BlockedPorts};
use crate::{
    base::{ServiceName, overlap},
    manifest::{Protocol, Service},
    plan::{
        Condition,
        effects::Effects,
        input::Input,
        service::{Decided, Routing},
    },
    xds::{GatewayListener, HostMatch, Listener, ListenerKey, RouteAction, ServiceRoute},
};

/// What each service would have if no other service and no gateway existed.
pub fn propose<'a>(input: &Input<'_>, services: &'a [Decided<'a>]) -> Vec<Draft<'a>> {
    let mut callers: BTreeMap<&ServiceName, BTreeSet<ListenerKey>> = BTreeMap::new();
    for service in services {
        for callee in service.egress_callers().flat_map(|spec| &spec.egress) {
            callers
                .entry(callee)
                .or_default()
                .insert(ListenerKey::Egress(service.name().clone()));
        }
    }
    // A TCP listener that has rules belongs to a gateway, and not to the service that it leads to.
    let mut tcp_listeners: BTreeMap<&ServiceName, Vec<&Listener>> = BTreeMap::new();
    for listener in input.published.all_listeners() {
        if let Listener::Tcp {
            service, options, ..
        } = listener
            && !options.has_rules
        {
            tcp_listeners.entry(service).or_default().push(listener);
        }
    }

    let mut drafts = Vec::new();
    for service in services {
        let open_tcp = tcp_listeners.remove(service.name()).unwrap_or_default();
        let mut routing = Routing {
            listeners: egress_listeners(service),
            ..Routing::default()
        };
        if service.input.is_frozen {
            routing
                .routes
                .extend(own_published_routes(service).cloned());
            routing.listeners.extend(open_tcp.into_iter().cloned());
            routing.listeners.extend(
                routing
                    .routes
                    .iter()
                    .filter_map(ServiceRoute::address)
                    .map(Listener::http),
            );
        } else if let Some(definition) = service.input.active() {
            add_own_port(service, definition, &open_tcp, &mut routing);
            if let Some(callers) = callers.remove(service.name())
                && definition.protocol.takes_requests()
            {
                routing.routes.push(ServiceRoute {
                    listener_keys: callers.into_iter().collect(),
                    hosts: vec![HostMatch::Exact(service.name().as_str().to_lowercase())],
                    action: service.egress_action(),
                });
            }
        }
        drafts.push(Draft { service, routing });
    }
    drafts
}

fn egress_listeners(service: &Decided<'_>) -> Vec<Listener> {
    let versions: BTreeSet<_> = service.egress_callers().map(|spec| &spec.version).collect();
    let listener = |version| Listener::Egress {
        service: service.name().clone(),
        version,
    };
    versions.into_iter().cloned().map(listener).collect()
}

/// The published routes that match hosts by themselves. The others are reached by a gateway's rules.
fn own_published_routes<'a>(service: &Decided<'a>) -> impl Iterator<Item = &'a ServiceRoute> {
    service
        .input
        .published
        .routes
        .iter()
        .copied()
        .filter(|route| !route.hosts.is_empty())
}

/// Adds the listener and the route for `listen`. After an edit of `listen`, the old address serves
/// until the new one does, unless the two cannot be bound at the same time.
fn add_own_port(
    service: &Decided<'_>,
    definition: &Service,
    open_tcp: &[&Listener],
    routing: &mut Routing,
) {
    let Some(address) = definition.listen else {
        return;
    };
    let host = service.input.host;
    let listener_at = |address| match definition.protocol {
        Protocol::Tcp => Listener::tcp(address, service.name().clone()),
        _ => Listener::http(address),
    };
    let mut listeners = BTreeSet::from([listener_at(address)]);
    if !host.is_listening(&listener_at(address)) {
        let old_http = own_published_routes(service).filter_map(ServiceRoute::address);
        let old_tcp = open_tcp.iter().filter_map(|listener| listener.address());
        let old = old_http
            .chain(old_tcp)
            .filter(|old| !overlap(*old, address))
            .map(listener_at);
        listeners.extend(old.filter(|old| host.published.has_listener(old)));
    }
    for key in listeners.iter().filter_map(Listener::key) {
        routing.routes.push(ServiceRoute {
            listener_keys: vec![key],
            hosts: HostMatch::all_of(&definition.hosts),
            action: service.public_action(),
        });
    }
    routing.listeners.extend(listeners);
}

/// A service gives up a port when a gateway has it, and no sooner, so that a move from `listen` to a
/// Gateway has no gap.
pub fn yield_to_gateways(draft: &mut Draft<'_>, gateways: &GatewayPlan) {
    let Draft { service, routing } = draft;
    let is_taken = |address: Option<SocketAddr>| {
        address.is_some_and(|address| gateways.has_port(address.port()))
    };
    routing.routes.retain(|route| !is_taken(route.address()));
    routing
        .listeners
        .retain(|listener| !is_taken(listener.address()));
    if service.input.active().is_none() {
        return;
    }
    for route in own_published_routes(service) {
        if let Some(address) = route.address()
            && gateways.pending.contains(&address)
            && routing
                .routes
                .iter()
                .all(|other| other.listener_keys != route.listener_keys)
        {
            routing.routes.push(ServiceRoute {
                action: service.public_action(),
                ..route.clone()
            });
            routing.listeners.push(Listener::http(address));
        }
    }
}

/// Gives each host of each address to the one service with the best claim on it.
pub fn resolve_host_conflicts(input: &Input<'_>, drafts: &mut [Draft<'_>]) {
    let mut winners: BTreeMap<(SocketAddr, HostMatch), (Claim, usize)> = BTreeMap::new();
    for (index, draft) in drafts.iter().enumerate() {
        for route in &draft.routing.routes {
            let Some(address) = route.address() else {
                continue;
            };
            for host in &route.hosts {
                let bid = (claim_on_host(input, draft.service, route, host), index);
                let best = winners.entry((address, host.clone())).or_insert(bid);
                *best = bid.min(*best);
            }
        }
    }
    for (index, draft) in drafts.iter_mut().enumerate() {
        for route in &mut draft.routing.routes {
            if let Some(address) = route.address() {
                route.hosts.retain(|host| {
                    winners
                        .get(&(address, host.clone()))
                        .is_some_and(|(_, winner)| *winner == index)
                });
            }
        }
        draft.routing.routes.retain(|route| !route.hosts.is_empty());
    }
}

fn claim_on_host(
    input: &Input<'_>,
    service: &Decided<'_>,
    route: &ServiceRoute,
    host: &HostMatch,
) -> Claim {
    let can_serve = route.action != RouteAction::Unavailable;
    let mut published = service.input.published.routes.iter();
    let has_host =
        published.any(|old| old.listener_keys == route.listener_keys && old.hosts.contains(host));
    if service.input.spec.is_requested() && can_serve {
        Claim::RequestedAndReady
    } else if has_host || (input.routes_are_unknown() && can_serve) {
        Claim::CurrentOwner
    } else {
        Claim::NotReady
    }
}

/// Gives each service a route on every gateway listener whose rules lead to it.
pub fn attach_to_gateways(
    input: &Input<'_>,
    drafts: &mut [Draft<'_>],
    gateways: &GatewayPlan,
    blocked: &BlockedPorts,
    effects: &mut Effects<'_>,
) {
    let by_service = gateways.by_service();
    for Draft { service, routing } in drafts {
        let effects = &mut effects.for_service(service.name());
        routing.has_tcp_gateway = gateways.tcp_backends.contains(service.name());
        for GatewayListener { listener, .. } in by_service.get(service.name()).into_iter().flatten()
        {
            routing.has_tcp_gateway |= listener.tcp_service().is_some();
            routing.listeners.push(listener.clone());
            if let Some(error) = blocked.get(listener) {
                effects.report(Condition::PortTaken(error.clone()));
            }
            let Some(key) = listener.key() else { continue };
            routing.routes.extend(gateway_route(service, key));
            if !input.is_listening(listener) {
                effects.report(Condition::Listener(listener.name()));
            }
        }
        // This is the order in which the published routes are read back, and compared with these.
        routing.routes.sort_by_key(ServiceRoute::table);
    }
}

fn gateway_route(service: &Decided<'_>, key: ListenerKey) -> Option<ServiceRoute> {
    let listener_keys = vec![key];
    let action = if service.input.is_frozen {
        let mut published = service.input.published.routes.iter();
        published
            .find(|route| route.listener_keys == listener_keys)?
            .action
            .clone()
    } else if service.input.active()?.protocol.takes_requests() {
        service.public_action()
    } else {
        return None;
    };
    Some(ServiceRoute {
        listener_keys,
        hosts: Vec::new(),
        action,
    })
}
