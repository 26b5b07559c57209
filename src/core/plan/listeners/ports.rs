//! Decides which of the wanted listeners are opened.
//!
//! Envoy rejects its whole file of listeners if one port cannot be bound, which would hold up every
//! service. So the controller tries to bind each new port itself first.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::{Claim, Draft, GatewayPlan};
use crate::{
    base::ServiceName,
    plan::{
        Action, Condition, Job, Step,
        effects::{Effects, JobRequest},
        input::Input,
    },
    state::observed::{JobKey, JobResult},
    xds::{ConfigVersion, FileId, Listener, RouteAction},
};

/// A port that was free may be taken while its service starts, so it is checked again.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// After this many failed checks in a row, another process has the port. A check can also fail
/// because Envoy itself has just bound the port, but not this many times.
const FAILURES_WHEN_TAKEN: u32 = 5;

/// The gateway listeners that cannot be opened, each with the error of binding its port.
pub type BlockedPorts = BTreeMap<Listener, String>;

enum Port {
    /// The listener is published, and stays so.
    Held,
    Free,
    /// The check has no result yet.
    Unchecked,
    Taken(String),
}

pub fn open_service_listeners(
    input: &Input<'_>,
    drafts: &[Draft<'_>],
    effects: &mut Effects<'_>,
) -> BTreeSet<Listener> {
    // Several services can share a port, and two may want it with different protocols.
    let mut winners: BTreeMap<String, (Claim, &Listener, &ServiceName)> = BTreeMap::new();
    for draft in drafts {
        let name = draft.service.name();
        let effects = &mut effects.for_service(name);
        for listener in &draft.routing.listeners {
            let can_serve = can_serve(draft, listener);
            let should_be_open = match check_listener(input, listener, effects) {
                Port::Held => true,
                Port::Free => can_serve,
                Port::Unchecked => false,
                Port::Taken(error) => {
                    effects.report(Condition::PortTaken(error));
                    false
                }
            };
            if should_be_open {
                let claim = if can_serve && draft.service.input.spec.is_requested() {
                    Claim::RequestedAndReady
                } else {
                    Claim::CurrentOwner
                };
                let bid = (claim, listener, name);
                let best = winners.entry(listener.name()).or_insert(bid);
                *best = bid.min(*best);
            }
            if can_serve && !input.is_listening(listener) {
                effects.report(Condition::Listener(listener.name()));
            }
        }
    }
    let mut open = BTreeSet::new();
    for (_, listener, service) in winners.into_values() {
        if !input.published.has_listener(listener) {
            effects.for_service(service).file_step(
                FileId::Listeners,
                Action::Listen,
                describe(listener),
            );
        }
        open.insert(listener.clone());
    }
    open
}

/// Adds the gateways' listeners to `open`, and returns those whose port is taken.
pub fn open_gateway_listeners(
    input: &Input<'_>,
    gateways: &GatewayPlan,
    open: &mut BTreeSet<Listener>,
    effects: &mut Effects<'_>,
) -> BlockedPorts {
    let mut blocked = BlockedPorts::new();
    open.extend(gateways.internal_listeners());
    for wanted in gateways.listeners.values() {
        let listener = &wanted.listener;
        match check_listener(input, listener, effects) {
            Port::Held => {}
            Port::Free => {
                let text = format!("{}: {}", wanted.gateway, describe(listener));
                effects.add_step(Step::new(Action::Listen, text).in_file(FileId::Listeners));
            }
            Port::Unchecked => continue,
            Port::Taken(error) => {
                effects.report_object(&wanted.gateway, Condition::PortTaken(error.clone()));
                blocked.insert(listener.clone(), error);
                continue;
            }
        }
        open.insert(listener.clone());
    }
    blocked
}

pub fn describe_closing(input: &Input<'_>, open: &BTreeSet<Listener>, effects: &mut Effects<'_>) {
    let closing = input
        .published
        .all_listeners()
        .filter(|listener| !open.contains(listener));
    for address in closing.filter_map(Listener::address) {
        let is_replaced = open
            .iter()
            .any(|listener| listener.address() == Some(address));
        let text = if is_replaced {
            format!("drain the connections of the old listener on {address}")
        } else {
            format!("stop listening on {address}")
        };
        effects.add_step(Step::new(Action::Close, text).in_file(FileId::Listeners));
    }
}

fn describe(listener: &Listener) -> String {
    match listener {
        Listener::Http { address, .. } | Listener::Tcp { address, .. } => {
            format!("listen on {address}")
        }
        Listener::Internal { .. } => "open an internal listener".to_owned(),
        Listener::Egress { version, .. } => format!("open the egress socket of {version}"),
    }
}

/// A port opens only once its service has something to serve on it.
fn can_serve(draft: &Draft<'_>, listener: &Listener) -> bool {
    match listener {
        Listener::Egress { .. } | Listener::Internal { .. } => true,
        Listener::Tcp { .. } => draft.service.input.is_tcp_cluster_confirmed(),
        Listener::Http { address, .. } => {
            let mut routes = draft.routing.routes.iter();
            routes.any(|route| {
                route.address() == Some(*address) && route.action != RouteAction::Unavailable
            })
        }
    }
}

/// A published listener normally stays. But if another process took its port while Envoy was down,
/// it has to go, or the new Envoy would reject the file of listeners for ever.
fn check_listener(input: &Input<'_>, listener: &Listener, effects: &mut Effects<'_>) -> Port {
    let is_published = input.published.has_listener(listener);
    if is_published && !has_rejected_all_listeners(input) {
        return Port::Held;
    }
    let port = check_port(input, listener, effects);
    let is_lost = matches!(port, Port::Taken(_)) && has_failed_repeatedly(input, listener);
    if is_published && !is_lost {
        Port::Held
    } else {
        port
    }
}

fn has_rejected_all_listeners(input: &Input<'_>) -> bool {
    let loaded = input.observed.envoy.loaded.as_ref();
    let version = loaded.and_then(|loaded| loaded.files.get(&FileId::Listeners));
    version == Some(&ConfigVersion::default()) && input.is_envoy_available()
}

fn has_failed_repeatedly(input: &Input<'_>, listener: &Listener) -> bool {
    let check = listener
        .address()
        .and_then(|address| input.observed.jobs.get(&JobKey::CheckPort(address)));
    matches!(
        check.and_then(|check| check.last.as_ref()),
        Some(JobResult::Failed {
            failures: FAILURES_WHEN_TAKEN..,
            ..
        })
    )
}

fn check_port(input: &Input<'_>, listener: &Listener, effects: &mut Effects<'_>) -> Port {
    let Some(address) = listener.address() else {
        return Port::Free;
    };
    // Envoy itself has the address, for a listener that this one replaces.
    let loaded = input.observed.envoy.loaded.as_ref();
    if loaded.is_some_and(|loaded| loaded.listening.contains(&listener.name())) {
        return Port::Free;
    }
    let check = effects.run_job(JobRequest::every(CHECK_INTERVAL, Job::CheckPort(address)));
    match (check.error_message(), check.output) {
        (Some(error), _) => Port::Taken(error),
        (None, Some(_)) => Port::Free,
        (None, None) => Port::Unchecked,
    }
}
