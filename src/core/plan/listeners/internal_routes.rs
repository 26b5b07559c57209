//! An internal route is added one write before any rule leads to it, and kept for a while after.
//!
//! A request meets its rule and its internal route at different times, and perhaps on different
//! threads of Envoy. The threads do not all switch to a new route table at the same instant.

use std::{net::SocketAddr, sync::Arc};

use crate::{
    base::Timestamp,
    plan::{Condition, effects::Effects, input::Input, retention::Retention},
    xds::{FileId, GatewayListener, InternalRoute, InternalRouteKey},
};

const MAX_RETIRED: usize = 128;

/// The next step from the listener that is published at `address` toward `wanted`.
pub fn next_listener(
    input: &Input<'_>,
    wanted: GatewayListener,
    address: SocketAddr,
    effects: &mut Effects<'_>,
) -> Arc<GatewayListener> {
    let Some(published) = input.published.gateway_listener(address) else {
        return Arc::new(wanted);
    };
    let old = &published.content;
    let table = old.listener.key().map(|key| FileId::Routes(key.table()));
    let is_confirmed =
        table.is_none_or(|table| input.is_confirmed(table, published.config_version));
    let is_loaded = |key: &InternalRouteKey| {
        old.internal_routes
            .get(key)
            .is_some_and(|route| route.retired.is_none() || is_confirmed)
    };
    if wanted.internal_routes.keys().all(is_loaded) {
        return with_retired_routes(wanted, old, input.now);
    }
    // Keep the old rules, and add the new internal routes. No rule leads to them, so they count as retired.
    effects.report_object(&wanted.gateway, Condition::Confirmation);
    let mut next = GatewayListener::clone(old);
    for (key, route) in wanted.internal_routes {
        next.internal_routes.entry(key).or_insert(InternalRoute {
            retired: Some(input.now),
            ..route
        });
    }
    Arc::new(next)
}

fn with_retired_routes(
    mut next: GatewayListener,
    old: &Arc<GatewayListener>,
    now: Timestamp,
) -> Arc<GatewayListener> {
    for (key, route) in &old.internal_routes {
        next.internal_routes
            .entry(key.clone())
            .or_insert_with(|| InternalRoute {
                retired: route.retired.or(Some(now)),
                ..route.clone()
            });
    }
    if next == **old {
        return old.clone();
    }
    // Expired routes are dropped only when the table is written anyway, so that a converged host
    // writes nothing.
    let retired = next
        .internal_routes
        .values()
        .filter_map(|route| route.retired)
        .collect();
    let retention = Retention::new(retired, MAX_RETIRED, now);
    next.internal_routes
        .retain(|_, route| retention.keeps(route.retired));
    Arc::new(next)
}
