//! What `routes.json.j2` and `virtual_host.json.j2` see.
//!
//! A listener sets `x-cutover-host` to `GATE||HOST`, and virtual hosts match on that. Envoy has
//! wildcards only at either end of a name, so wildcard hosts are routes of a gate's catch-all, as
//! are all the rules of a gateway. The exits of a rule, and each relay, are virtual hosts that only
//! a filter can name.

mod doors;
mod route;
mod rules;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    sync::Arc,
};

use serde::Serialize;

use self::{route::RouteView, rules::Rules};
use crate::{
    base::ServiceName,
    manifest::{Maintenance, Match},
    xds::{Forward, HostMatch, ListenerKey, RoutesFile, Rule, RuleAction, ServiceRoute, TableId},
};

#[derive(Serialize)]
pub struct View {
    serial: String,
    name: String,
    largest_body: usize,
    /// As text.
    virtual_hosts: String,
}

#[derive(Clone, Default, PartialEq, Serialize)]
pub struct HostView {
    name: String,
    domains: Vec<String>,
    /// A relay tells its two attempts apart by their number.
    counts_attempts: bool,
    private_headers: &'static [&'static str],
    routes: Vec<RouteView>,
}

/// All that the text of a virtual host depends on, in a form that is quick to make and to compare.
#[derive(PartialEq)]
pub enum VirtualHost {
    /// The exact hosts of one of a service's doors.
    Door {
        service: ServiceName,
        doors: Arc<Vec<ServiceRoute>>,
        index: usize,
        domains: Vec<String>,
    },
    View(HostView),
}

impl VirtualHost {
    pub fn name(&self) -> &str {
        match self {
            Self::Door { domains, .. } => domains.first().map_or("", String::as_str),
            Self::View(view) => &view.name,
        }
    }

    pub fn view(&self, table: TableId) -> HostView {
        match self {
            Self::Door {
                service,
                doors,
                index,
                domains,
            } => HostView {
                name: self.name().to_owned(),
                domains: domains.clone(),
                routes: shorthand(table, service, &doors[*index], ""),
                ..HostView::default()
            },
            Self::View(view) => view.clone(),
        }
    }
}

type Doors<'a> = BTreeMap<&'a ServiceName, &'a ServiceRoute>;

pub fn of(table: TableId, file: &RoutesFile, virtual_hosts: String) -> View {
    View {
        serial: file.config_version.0.to_string(),
        name: table.to_string(),
        largest_body: Maintenance::MAX_BODY_SIZE,
        virtual_hosts,
    }
}

pub fn hosts(table: TableId, file: &RoutesFile) -> Vec<VirtualHost> {
    let mut hosts = Vec::new();
    let mut taken = BTreeSet::new();
    let mut catch_alls: BTreeMap<&ListenerKey, Vec<(&str, &ServiceName, &ServiceRoute)>> =
        BTreeMap::new();
    let mut behind_rules: BTreeMap<SocketAddr, Doors> = BTreeMap::new();
    for (service, part) in &file.parts {
        for (index, door) in part.content.iter().enumerate() {
            if let Some(address) = door.address().filter(|_| door.hosts.is_empty()) {
                behind_rules
                    .entry(address)
                    .or_default()
                    .insert(service, door);
            }
            let mut domains = Vec::new();
            for gate in &door.listener_keys {
                for host in &door.hosts {
                    match host {
                        HostMatch::Exact(host) => {
                            domains.push(format!("{}||{host}", gate.host_prefix()))
                        }
                        HostMatch::Suffix(end) => catch_alls
                            .entry(gate)
                            .or_default()
                            .push((end, service, door)),
                        HostMatch::Rest => catch_alls
                            .entry(gate)
                            .or_default()
                            .push(("", service, door)),
                    }
                }
            }
            // Envoy would reject the whole table for one repeated name.
            domains.retain(|domain| taken.insert(domain.clone()));
            if !domains.is_empty() {
                let (service, doors) = (service.clone(), part.content.clone());
                hosts.push(VirtualHost::Door {
                    service,
                    doors,
                    index,
                    domains,
                });
            }
        }
    }
    for (gate, mut doors) in catch_alls {
        doors.sort_by_key(|(suffix, ..)| Reverse(suffix.len()));
        let routes = doors
            .into_iter()
            .flat_map(|(suffix, service, door)| shorthand(table, service, door, suffix));
        hosts.push(VirtualHost::View(HostView::catch_all(
            gate,
            routes.collect(),
        )));
    }
    for (address, site) in file
        .gateways
        .iter()
        .filter(|(_, site)| site.content.listener.key().is_some())
    {
        let rules = Rules {
            table,
            doors: behind_rules.remove(address).unwrap_or_default(),
        };
        hosts.extend(
            rules
                .site(&ListenerKey::Public(*address), &site.content)
                .into_iter()
                .map(VirtualHost::View),
        );
    }
    hosts
}

/// A door with hosts of its own stands for a rule that leads those hosts to it.
fn shorthand(
    table: TableId,
    service: &ServiceName,
    door: &ServiceRoute,
    suffix: &str,
) -> Vec<RouteView> {
    let hosts = Vec::from_iter((!suffix.is_empty()).then(|| format!("*{suffix}")));
    let rule = Rule::new(
        Match {
            hosts,
            ..Match::default()
        },
        RuleAction::Forward(Box::new(Forward::to(service))),
    );
    Rules {
        table,
        doors: [(service, door)].into(),
    }
    .entry(&rule, "")
}

impl HostView {
    fn catch_all(gate: &ListenerKey, routes: Vec<RouteView>) -> Self {
        Self {
            name: gate.host_prefix(),
            domains: vec![format!("{}|*", gate.host_prefix())],
            routes,
            ..Self::default()
        }
    }

    fn named(name: String, routes: Vec<RouteView>) -> Self {
        Self {
            domains: vec![name.clone()],
            name,
            routes,
            ..Self::default()
        }
    }
}
