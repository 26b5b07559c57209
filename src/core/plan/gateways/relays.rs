//! Relays are added before any rule leads to them, and kept for a while after.
//!
//! A request meets its rule and its relay at different moments, and perhaps on different threads of
//! Envoy, which do not take up a new table at the same instant.

use std::sync::Arc;

use crate::{
    base::Timestamp,
    plan::{Condition, pass::Pass, retention},
    xds::{FileId, GatewayListener, InternalRoute, InternalRouteKey, Part},
};

const MOST_RETIRED_RELAYS: usize = 128;

/// The next step from the site that is published toward `wanted`.
pub fn advance(
    wanted: GatewayListener,
    published: Option<&Part<GatewayListener>>,
    waits: &mut Vec<Condition>,
    pass: &Pass<'_>,
) -> Arc<GatewayListener> {
    let Some(Part {
        content: old,
        config_version: serial,
    }) = published
    else {
        return Arc::new(wanted);
    };
    let is_confirmed = old
        .listener
        .key()
        .is_none_or(|gate| pass.is_confirmed(FileId::Routes(gate.table()), *serial));
    let is_loaded = |key: &InternalRouteKey| {
        old.internal_routes
            .get(key)
            .is_some_and(|relay| relay.retired.is_none() || is_confirmed)
    };
    if wanted.internal_routes.keys().all(is_loaded) {
        return with_retired_relays(wanted, old, pass.now);
    }
    waits.push(Condition::Confirmation);
    let mut site = GatewayListener::clone(old);
    for (key, relay) in wanted.internal_routes {
        site.internal_routes.entry(key).or_insert(InternalRoute {
            retired: Some(pass.now),
            ..relay
        });
    }
    Arc::new(site)
}

fn with_retired_relays(
    mut site: GatewayListener,
    old: &Arc<GatewayListener>,
    now: Timestamp,
) -> Arc<GatewayListener> {
    for (key, relay) in &old.internal_routes {
        site.internal_routes
            .entry(key.clone())
            .or_insert_with(|| InternalRoute {
                retired: relay.retired.or(Some(now)),
                ..relay.clone()
            });
    }
    if site == **old {
        return old.clone();
    }
    // Only when the table is written anyway, so that a converged host writes nothing.
    let retired = site
        .internal_routes
        .values()
        .filter_map(|relay| relay.retired)
        .collect();
    let keeps = retention::keeps(retired, MOST_RETIRED_RELAYS, now);
    site.internal_routes.retain(|_, relay| keeps(relay.retired));
    Arc::new(site)
}
