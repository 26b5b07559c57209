//! Relays are added before any rule leads to them, and kept for a while after.
//!
//! A request meets its rule and its relay at different moments, and perhaps on different threads of
//! Envoy, which do not take up a new table at the same instant.

use std::sync::Arc;

use crate::{
    base::Moment,
    plan::{Wait, pass::Pass, retention},
    xds::{FileId, Part, Relay, RelayKey, Site},
};

const MOST_RETIRED_RELAYS: usize = 128;

/// The next step from the site that is published toward `wanted`.
pub fn advance(
    wanted: Site,
    published: Option<&Part<Site>>,
    waits: &mut Vec<Wait>,
    pass: &Pass<'_>,
) -> Arc<Site> {
    let Some(Part {
        content: old,
        serial,
    }) = published
    else {
        return Arc::new(wanted);
    };
    let is_confirmed = old
        .listener
        .gate()
        .is_none_or(|gate| pass.is_confirmed(FileId::Routes(gate.table()), *serial));
    let is_loaded = |key: &RelayKey| {
        old.relays
            .get(key)
            .is_some_and(|relay| relay.retired.is_none() || is_confirmed)
    };
    if wanted.relays.keys().all(is_loaded) {
        return with_retired_relays(wanted, old, pass.now);
    }
    waits.push(Wait::Confirmation);
    let mut site = Site::clone(old);
    for (key, relay) in wanted.relays {
        site.relays.entry(key).or_insert(Relay {
            retired: Some(pass.now),
            ..relay
        });
    }
    Arc::new(site)
}

fn with_retired_relays(mut site: Site, old: &Arc<Site>, now: Moment) -> Arc<Site> {
    for (key, relay) in &old.relays {
        site.relays.entry(key.clone()).or_insert_with(|| Relay {
            retired: relay.retired.or(Some(now)),
            ..relay.clone()
        });
    }
    if site == **old {
        return old.clone();
    }
    // Only when the table is written anyway, so that a converged host writes nothing.
    let retired = site
        .relays
        .values()
        .filter_map(|relay| relay.retired)
        .collect();
    let keeps = retention::keeps(retired, MOST_RETIRED_RELAYS, now);
    site.relays.retain(|_, relay| keeps(relay.retired));
    Arc::new(site)
}
