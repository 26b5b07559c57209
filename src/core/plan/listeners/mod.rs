//! Stage: assigns what services and gateways share. It decides who gets each host of each address,
//! and which listeners are open.

mod certificates;
mod filter_chains;
mod gateways;
mod internal_routes;
mod ports;
mod services;

use std::collections::BTreeSet;

pub use self::gateways::GatewayPlan;
use super::{
    effects::Effects,
    input::Input,
    service::{Decided, Routing},
    specs::Objects,
};
use crate::xds::Listener;

pub struct Listeners {
    /// The listeners that should be open.
    pub open: BTreeSet<Listener>,
    pub gateways: GatewayPlan,
}

/// A service, and the routes and listeners that it has been given so far.
struct Draft<'a> {
    service: &'a Decided<'a>,
    routing: Routing,
}

/// Who wins when two services want the same host or port, as during a rename. The first is best.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Claim {
    /// The source asks for the service, and it can serve.
    RequestedAndReady,
    /// The service has the host or port now.
    CurrentOwner,
    NotReady,
}

/// Returns the listeners, and the routing of each service in the order of `services`.
pub fn assign_listeners(
    input: &Input<'_>,
    services: &[Decided<'_>],
    objects: &Objects,
    effects: &mut Effects<'_>,
) -> (Listeners, Vec<Routing>) {
    let mut drafts = services::propose(input, services);
    let gateways = gateways::plan_gateways(input, objects, &drafts, effects);
    for draft in &mut drafts {
        services::yield_to_gateways(draft, &gateways);
    }
    services::resolve_host_conflicts(input, &mut drafts);

    let mut open = ports::open_service_listeners(input, &drafts, effects);
    let blocked = ports::open_gateway_listeners(input, &gateways, &mut open, effects);
    services::attach_to_gateways(input, &mut drafts, &gateways, &blocked, effects);
    ports::describe_closing(input, &open, effects);

    let routings = drafts.into_iter().map(|draft| draft.routing).collect();
    (Listeners { open, gateways }, routings)
}

#[cfg(test)]
mod tests;
