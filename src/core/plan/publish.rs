//! Gathers the services' clusters and doors into Envoy's files, and writes those that differ.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use super::{
    Action, Condition, gateways::Fronts, pass::Pass, route_steps::describe_routes,
    service::ServicePass,
};
use crate::{
    base::ServiceName,
    state::observed::EnvoyProcess,
    xds::{
        File, FileId, GatewayListeners, Listener, ListenerKey, ListenersFile, PartitionedFile,
        ServiceRoute, TableId,
    },
};

/// Envoy may have missed a write, or the cause for which it rejected one may have gone.
const WRITE_AGAIN_AFTER: Duration = Duration::from_secs(2);

pub fn publish<'a>(
    pass: &mut Pass<'a>,
    services: &[ServicePass<'a>],
    listeners: BTreeSet<Listener>,
    fronts: &Fronts,
    source_is_whole: bool,
) {
    let published = &pass.observed.published;
    let is_starting = pass.observed.envoy.process == EnvoyProcess::Absent
        && pass.plan.conditions.contains(&Condition::EnvoyStarting);
    let is_used = is_starting
        || pass.observed.envoy.process != EnvoyProcess::Absent
            && (pass.observed.envoy.loaded.is_some()
                || services.iter().any(ServicePass::needs_envoy));
    if published.listeners.is_none() && !is_used {
        return;
    }
    // Envoy may be serving from files of which the record is lost. They are replaced only by
    // ones that lead to all that is healthy.
    let is_lost = pass.routes_are_unknown();
    let is_blind = pass.observed.envoy.loaded.is_none()
        || !source_is_whole
        || services.iter().any(ServicePass::is_unprobed);
    if is_lost && is_blind {
        pass.plan.conditions.push(Condition::FirstLook);
    } else {
        let parts = services
            .iter()
            .filter(|service| !service.clusters.is_empty());
        let parts = parts
            .map(|service| (service.name.clone(), service.clusters.clone()))
            .collect();
        let clusters = rewrite(
            published.clusters.as_deref(),
            parts,
            GatewayListeners::new(),
            pass,
        )
        .map(File::Clusters);
        let is_ready = |service: &ServicePass<'a>| {
            !service.is_undecided(pass) && pass.clusters_confirmed(&service.name)
        };
        let is_settled = clusters.is_none() && services.iter().all(is_ready);
        pass.plan.files.extend(clusters);
        if is_lost && !is_settled {
            pass.plan.conditions.push(Condition::Confirmation);
        } else {
            let files = fronts.files(&listeners, pass);
            pass.plan.files.extend(files);
            publish_tables(pass, services, &listeners, fronts);
            if published
                .listeners
                .as_ref()
                .is_none_or(|file| file.listeners != listeners)
            {
                pass.plan
                    .files
                    .push(File::Listeners(Arc::new(ListenersFile {
                        config_version: pass.serial,
                        listeners,
                    })));
            }
        }
    }
    let written: BTreeSet<_> = pass.plan.files.iter().map(File::id).collect();
    pass.plan
        .steps
        .retain(|step| step.file.is_none_or(|file| written.contains(&file)));
    // Routes are written before the listener that uses them.
    pass.plan
        .steps
        .sort_by_key(|step| step.file == Some(FileId::Listeners));
    chase_unconfirmed(pass, &written);
}

fn rewrite<T: PartialEq>(
    published: Option<&PartitionedFile<T>>,
    parts: BTreeMap<ServiceName, Arc<T>>,
    sites: GatewayListeners,
    pass: &Pass<'_>,
) -> Option<Arc<PartitionedFile<T>>> {
    match published {
        Some(file) if file.holds(&parts, &sites) => None,
        Some(file) => Some(Arc::new(file.rewritten(parts, sites, pass.serial))),
        // What an earlier file held is not known, so any service may be losing its part.
        None => Some(Arc::new(PartitionedFile {
            last_removal: pass.serial,
            ..PartitionedFile::default().rewritten(parts, sites, pass.serial)
        })),
    }
}

fn publish_tables<'a>(
    pass: &mut Pass<'a>,
    services: &[ServicePass<'a>],
    listeners: &BTreeSet<Listener>,
    fronts: &Fronts,
) {
    let published = &pass.observed.published;
    let loaded = pass
        .observed
        .envoy
        .loaded
        .iter()
        .flat_map(|loaded| loaded.files.keys());
    let loaded = loaded.filter_map(|file| {
        if let FileId::Routes(table) = file {
            Some(*table)
        } else {
            None
        }
    });
    let listened = listeners
        .iter()
        .filter_map(Listener::key)
        .map(|gate| gate.table());
    let mut tables: BTreeMap<TableId, BTreeMap<ServiceName, Vec<ServiceRoute>>> = published
        .tables
        .keys()
        .copied()
        .chain(loaded)
        .chain(listened)
        .chain(
            fronts
                .sites
                .keys()
                .map(|address| ListenerKey::Public(*address).table()),
        )
        .map(|table| (table, BTreeMap::new()))
        .collect();
    for service in services {
        for (door, table) in service
            .doors
            .iter()
            .filter_map(|door| Some((door, door.table()?)))
        {
            tables
                .entry(table)
                .or_default()
                .entry(service.name.clone())
                .or_default()
                .push(door.clone());
        }
    }
    services
        .iter()
        .for_each(|service| describe_routes(service, pass));
    for (table, parts) in tables {
        let parts = parts
            .into_iter()
            .map(|(name, doors)| (name, Arc::new(doors)))
            .collect();
        let sites = fronts
            .sites
            .iter()
            .filter(|(address, _)| ListenerKey::Public(**address).table() == table);
        let sites: GatewayListeners = sites
            .map(|(address, site)| (*address, site.clone()))
            .collect();
        for (address, site) in sites.iter().filter(|(_, site)| !site.rules.is_empty()) {
            if published
                .gateway_listener(*address)
                .is_none_or(|old| old.content.rules != site.rules)
            {
                let text = format!("{}: route the requests on {address}", site.gateway);
                pass.step(None, Action::Route, text, Some(FileId::Routes(table)));
            }
        }
        let file = rewrite(
            published.tables.get(&table).map(Arc::as_ref),
            parts,
            sites,
            pass,
        );
        pass.plan
            .files
            .extend(file.map(|file| File::Routes(table, file)));
    }
}

fn chase_unconfirmed(pass: &mut Pass<'_>, written: &BTreeSet<FileId>) {
    let mut is_waiting = !written.is_empty();
    for file in pass
        .observed
        .published
        .files()
        .filter(|file| !written.contains(&file.id()))
    {
        if pass.is_confirmed(file.id(), file.config_version()) {
            continue;
        }
        is_waiting = true;
        if pass.envoy_wait().is_none()
            && pass.has_come(file.config_version().timestamp() + WRITE_AGAIN_AFTER)
        {
            pass.plan.files.push(file.reissued(pass.serial));
        }
    }
    pass.plan.files.sort_by_key(File::id);
    pass.plan.awaits_envoy = is_waiting;
    if is_waiting && pass.plan.conditions.is_empty() {
        pass.plan.conditions.push(Condition::Confirmation);
    }
}
