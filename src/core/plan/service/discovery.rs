//! Stages for revisions whose servers come from discovery.
//!
//! The list of servers is not part of a revision's identity. When the list changes, the same revision
//! gets other endpoints, and no release takes place.

use std::collections::BTreeSet;

use super::{
    input::ServiceInput,
    inventory::{Instance, Inventory, Origin},
    release::{Release, ReleaseRecord},
    revisions::Revisions,
};
use crate::{
    manifest::Endpoint,
    plan::{Action, Condition, effects::ServiceEffects},
    state::stored::Backing,
};

/// How many servers one message names.
const MAX_NAMED_SERVERS: usize = 5;

/// Stores the result of each lookup that has succeeded. A lookup that has failed changes nothing.
pub fn apply_lookups(
    input: &ServiceInput<'_>,
    release: &ReleaseRecord,
    revisions: &mut Revisions,
    effects: &mut ServiceEffects<'_, '_>,
) {
    let in_use = release.revisions_in_use(input, revisions);
    let mut changes = Vec::new();
    for (id, servers) in revisions.discovered().filter(|(id, _)| in_use.contains(id)) {
        if let Some(Ok(found)) = input.host.observed.lookups.get(&servers.source)
            && **found != servers.listed
        {
            describe_change(&revisions.label(id), &servers.listed, found, effects);
            changes.push((id.clone(), found));
        }
    }
    for (id, found) in changes {
        if let Some(Backing::Discovered(servers)) = revisions.backing_mut(&id) {
            servers.relist(found);
        }
    }
}

fn describe_change(
    label: &str,
    old: &BTreeSet<Endpoint>,
    new: &BTreeSet<Endpoint>,
    effects: &mut ServiceEffects<'_, '_>,
) {
    for (verb, change) in [
        ("add to", new.difference(old)),
        ("remove from", old.difference(new)),
    ] {
        if let Some(servers) = short_list(change.map(Endpoint::to_string).collect()) {
            effects.step(
                Action::UpdateCluster,
                format!("{verb} the servers of {label}: {servers}"),
            );
        }
    }
}

/// Keeps the lookups running, and reports those that fail or find nothing. Returns whether the result
/// of any lookup has yet to be stored.
pub fn request_lookups(
    input: &ServiceInput<'_>,
    revisions: &Revisions,
    inventory: &Inventory<'_>,
    release: &Release,
    effects: &mut ServiceEffects<'_, '_>,
) -> bool {
    let mut awaits_lookup = false;
    for (id, servers) in revisions
        .discovered()
        .filter(|(id, _)| release.in_use.contains(id))
    {
        effects.look_up(servers.source.clone());
        let subject = revisions.label(id);
        let source = servers.source.clone();
        let kept = inventory.count(id, Instance::is_live);
        match input.host.observed.lookups.get(&source) {
            Some(Err(error)) => effects.report(Condition::LookupFailed {
                subject,
                source,
                error: error.clone(),
                kept,
            }),
            Some(Ok(found)) if **found == servers.listed => {
                if found.is_empty() && kept > 0 {
                    let error = "it lists no server".to_owned();
                    effects.report(Condition::LookupFailed {
                        subject,
                        source,
                        error,
                        kept,
                    });
                } else if found.is_empty() && revisions.is_desired(id) {
                    effects.report(Condition::NoServers { subject, source });
                }
            }
            // Either there is no result yet, or the revision is new and stores it in the next pass.
            _ => {
                awaits_lookup = true;
                effects.report(Condition::Lookup { subject, source });
            }
        }
    }
    awaits_lookup
}

/// For each revision that has a ready server, a message that names its unhealthy ones.
pub fn describe_unhealthy_servers(revisions: &Revisions, inventory: &Inventory<'_>) -> Vec<String> {
    let mut messages = Vec::new();
    for (id, _) in revisions
        .discovered()
        .filter(|(id, _)| inventory.ready(id) > 0)
    {
        let unhealthy = inventory
            .of(id)
            .iter()
            .filter_map(|instance| match &instance.origin {
                Origin::Endpoint(endpoint) => Some(format!("{endpoint} ({})", instance.finding()?)),
                Origin::Container { .. } => None,
            });
        if let Some(servers) = short_list(unhealthy.collect()) {
            messages.push(format!(
                "{} has unhealthy servers that get no traffic: {servers}",
                revisions.label(id)
            ));
        }
    }
    messages
}

fn short_list(mut items: Vec<String>) -> Option<String> {
    if items.len() > MAX_NAMED_SERVERS {
        let others = items.split_off(MAX_NAMED_SERVERS).len();
        items.push(format!("and {others} more"));
    }
    (!items.is_empty()).then(|| items.join(", "))
}
