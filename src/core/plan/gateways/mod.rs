//! Decides what each gateway's ports serve.
//!
//! An edit goes into force whole, and only once Envoy has all that it leads to: the pipelines, the
//! relay, and an instance of each service that is new to it. Until then the port serves as before.

mod certificates;
mod programs;
mod relays;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    sync::Arc,
};

use self::certificates::Secrets;
use super::{Condition, objects::Objects, pass::Pass, service::ServicePass};
use crate::{
    base::ServiceName,
    manifest::{Gateway, Object, ObjectName},
    xds::{
        File, FileId, FilterChains, GatewayListener, GatewayListeners, Listener, ListenerKey,
        ListenerOptions, RouteAction, acme_challenge_listener, compile_gateway,
    },
};

/// What the gateways ask of Envoy.
#[derive(Default)]
pub struct Fronts {
    pub sites: GatewayListeners,
    /// Addresses on which a gateway is about to open.
    pub coming: BTreeSet<SocketAddr>,
    relays: BTreeSet<Listener>,
    programs: FilterChains,
    secrets: Secrets,
}

impl Fronts {
    pub fn decide<'a>(
        objects: &mut Objects,
        services: &mut [ServicePass<'a>],
        source_is_whole: bool,
        pass: &mut Pass<'a>,
    ) -> Self {
        let mut fronts = Self::default();
        let mut gateways: Vec<_> = objects
            .values()
            .map(|object| (object.is_asked_for, object.definition.clone()))
            .collect();
        gateways.sort_by_key(|(is_asked_for, _)| Reverse(*is_asked_for));
        for (is_asked_for, object) in gateways {
            let Some(gateway) = object.gateway() else {
                continue;
            };
            if is_asked_for || !fronts.has_successor(gateway, services) {
                let waits = fronts.add(&object, gateway, objects, services, pass);
                objects
                    .entry(object.name.clone())
                    .and_modify(|object| object.waits.extend(waits));
            }
        }
        // The record of these is lost, and the source may yet turn out to have them.
        for (address, site) in pass
            .observed
            .published
            .gateway_listeners()
            .filter(|_| !source_is_whole)
        {
            if !objects.contains_key(&site.content.gateway) && !fronts.holds(address.port()) {
                fronts.sites.insert(*address, site.content.clone());
            }
        }
        fronts
    }

    pub fn holds(&self, port: u16) -> bool {
        self.sites.keys().any(|address| address.port() == port)
    }

    /// A gateway that has left the source gives up its port to whatever is ready to take it.
    fn has_successor(&self, gateway: &Gateway, services: &[ServicePass<'_>]) -> bool {
        let is_taken = |port: u16| {
            let mut doors = services
                .iter()
                .filter(|service| service.is_asked_for())
                .flat_map(|service| &service.doors);
            let mut tcp = services
                .iter()
                .filter(|service| service.is_asked_for())
                .flat_map(|service| &service.listeners);
            let is_there =
                |address: Option<SocketAddr>| address.is_some_and(|address| address.port() == port);
            self.holds(port)
                || doors.any(|door| {
                    is_there(door.address())
                        && !door.hosts.is_empty()
                        && door.action != RouteAction::Unavailable
                })
                || tcp.any(|listener| {
                    listener.tcp_service().is_some() && is_there(listener.address())
                })
        };
        gateway.addresses().any(|address| is_taken(address.port()))
    }

    fn add<'a>(
        &mut self,
        object: &Object,
        gateway: &Gateway,
        objects: &Objects,
        services: &mut [ServicePass<'a>],
        pass: &mut Pass<'a>,
    ) -> Vec<Condition> {
        let (name, address, published) = (&object.name, gateway.listen, &pass.observed.published);
        let old = published
            .gateway_listener(address)
            .map(|site| &site.content);
        let mut waits = Vec::from_iter(pass.envoy_wait());
        if let Some(acme) = gateway.acme() {
            self.sites.insert(
                acme.http_listen,
                Arc::new(acme_challenge_listener(name, acme, address)),
            );
        }
        let tls = self.secrets.provide(object, gateway, &mut waits, pass);
        let edge = ListenerOptions {
            guard: gateway.guard.clone(),
            has_rules: true,
            tls,
            tracing: gateway.tracing.clone(),
        };

        let find = |name: &ObjectName| objects.get(name).map(|pipeline| &*pipeline.definition);
        let ready = match compile_gateway(name, gateway, edge, find) {
            Ok((site, programs)) => {
                let obstacles = self.prepare(&site, programs, old.map(Arc::as_ref), services, pass);
                let is_ready = obstacles.is_empty() && tls.is_some() == gateway.tls.is_some();
                waits.extend(obstacles);
                is_ready.then(|| {
                    relays::advance(site, published.gateway_listener(address), &mut waits, pass)
                })
            }
            Err(pipeline) => {
                waits.push(Condition::MissingPipeline(pipeline.clone()));
                None
            }
        };
        let is_open = ready
            .as_ref()
            .is_some_and(|site| pass.is_listening(&site.listener));
        match ready.or(old.cloned()) {
            Some(site) => drop(self.sites.insert(address, site)),
            None => drop(self.coming.insert(address)),
        }
        // An old address serves until the new one does, unless the two cannot be bound together.
        for (earlier, site) in published
            .gateway_listeners()
            .filter(|(_, site)| !is_open && site.content.gateway == *name)
        {
            if !self.holds(earlier.port()) {
                self.sites.insert(*earlier, site.content.clone());
            }
        }
        waits
    }

    /// Asks for all that `site` needs, and says what is still missing.
    fn prepare<'a>(
        &mut self,
        site: &GatewayListener,
        programs: FilterChains,
        old: Option<&GatewayListener>,
        services: &mut [ServicePass<'a>],
        pass: &Pass<'a>,
    ) -> Vec<Condition> {
        let mut waits = Vec::new();
        if !programs.keys().all(|id| programs::is_loaded(id, pass)) {
            waits.push(Condition::Confirmation);
        }
        self.programs.extend(programs);
        if let Some(relay) = relay_of(site) {
            waits.extend((!pass.is_listening(&relay)).then_some(Condition::Confirmation));
            self.relays.insert(relay);
        }
        let (needed, known) = (
            site.services(),
            old.map(GatewayListener::services).unwrap_or_default(),
        );
        let is_tcp = site.listener.tcp_service().is_some();
        for service in services
            .iter_mut()
            .filter(|service| needed.contains(&service.name))
        {
            service.has_tcp_gateway |= is_tcp;
            // A new port opens for the services that work. One that serves keeps to what it has.
            let is_patient = old.is_some() || is_tcp || service.is_coming_up(pass);
            if !known.contains(&service.name) && is_patient && !service.can_be_led_to(is_tcp, pass)
            {
                waits.push(Condition::Dependency(service.name.clone()));
            }
        }
        // With the records lost, Envoy may be serving this very site, and to hold it back would close it.
        if pass.routes_are_unknown() {
            Vec::new()
        } else {
            waits
        }
    }

    /// The sites that lead to each service.
    pub fn by_service(&self) -> BTreeMap<&ServiceName, Vec<&GatewayListener>> {
        let mut sites = BTreeMap::<_, Vec<_>>::new();
        for site in self.sites.values() {
            site.reachable_services()
                .into_iter()
                .for_each(|service| sites.entry(service).or_default().push(&**site));
        }
        sites
    }

    pub fn relay_listeners(&self) -> BTreeSet<Listener> {
        self.sites
            .values()
            .filter_map(|site| relay_of(site))
            .chain(self.relays.iter().cloned())
            .collect()
    }

    /// The pipelines and secrets that differ from what is published.
    pub fn files(&self, listeners: &BTreeSet<Listener>, pass: &mut Pass<'_>) -> Vec<File> {
        let mut files = self.secrets.files(listeners, pass);
        files.extend(programs::file(self, listeners, pass));
        files
    }

    /// Once the files of this pass are known, tells each object what Envoy has yet to confirm.
    pub fn note_progress(&self, objects: &mut Objects, pass: &Pass<'_>) {
        let published = &pass.observed.published;
        for (address, site) in &self.sites {
            let Some(gateway) = objects.get_mut(&site.gateway) else {
                continue;
            };
            let table = FileId::Routes(ListenerKey::Public(*address).table());
            let is_routed = published.gateway_listener(*address).is_some_and(|old| {
                old.content == *site && pass.is_confirmed(table, old.config_version)
            });
            let mut others = site
                .listener
                .files()
                .into_iter()
                .filter(|file| *file != table)
                .chain([FileId::Listeners]);
            let is_settled = |file: FileId| {
                pass.plan.files.iter().all(|written| written.id() != file)
                    && published.files().all(|held| {
                        held.id() != file || pass.is_confirmed(file, held.config_version())
                    })
            };
            if !pass.is_listening(&site.listener) {
                gateway
                    .waits
                    .push(Condition::Listener(site.listener.name()));
            } else if !is_routed || !others.all(is_settled) {
                gateway.waits.push(Condition::Confirmation);
            }
        }
        // A pipeline is in force once each gateway that uses it has taken it up.
        let holds_back = |wait: &&Condition| {
            matches!(
                wait,
                Condition::Confirmation
                    | Condition::Dependency(_)
                    | Condition::Listener(_)
                    | Condition::MissingPipeline(_)
            )
        };
        let mut unsettled = BTreeMap::new();
        for object in objects.values() {
            if let Some(wait) = object.waits.iter().find(holds_back) {
                unsettled.extend(
                    object
                        .definition
                        .pipelines()
                        .map(|name| (name.clone(), wait.clone())),
                );
            }
        }
        for (name, wait) in unsettled {
            objects
                .entry(name)
                .and_modify(|pipeline| pipeline.waits.push(wait));
        }
    }
}

fn relay_of(site: &GatewayListener) -> Option<Listener> {
    let gate = site
        .listener
        .key()
        .filter(|_| !site.internal_routes.is_empty())?;
    Some(Listener::Internal {
        table: gate.table(),
    })
}
