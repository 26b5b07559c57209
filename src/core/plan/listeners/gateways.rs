//! Decides what each gateway's ports serve.
//!
//! An edit of a gateway is applied as a whole, and only once Envoy has everything that it leads to:
//! its pipelines, the internal listener, and an instance of each service that is new to it. Until
//! then, the port serves as before.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    sync::Arc,
};

use super::{Draft, certificates::Secrets, filter_chains, internal_routes};
use crate::{
    base::ServiceName,
    manifest::{Gateway, Object, ObjectName},
    plan::{Condition, effects::Effects, input::Input, specs::Objects},
    xds::{
        File, FileId, FilterChains, GatewayListener, GatewayListeners, Listener, ListenerKey,
        ListenerOptions, RouteAction, acme_challenge_listener, compile_gateway,
    },
};

/// What the gateways need from Envoy in this pass.
#[derive(Default)]
pub struct GatewayPlan {
    /// Each port that a gateway serves, with its rules.
    pub listeners: GatewayListeners,
    /// The addresses on which a gateway will open once it is ready.
    pub(super) pending: BTreeSet<SocketAddr>,
    /// The services that a TCP gateway is about to lead to.
    pub(super) tcp_backends: BTreeSet<ServiceName>,
    /// The filter chains that the gateways' current definitions need, even if they do not serve yet.
    pub(super) filter_chains: FilterChains,
    /// The same for internal listeners.
    internal: BTreeSet<Listener>,
    secrets: Secrets,
}

pub(super) fn plan_gateways(
    input: &Input<'_>,
    objects: &Objects,
    services: &[Draft<'_>],
    effects: &mut Effects<'_>,
) -> GatewayPlan {
    let mut plan = GatewayPlan::default();
    // The gateways that the source asks for get their ports before those that were deleted.
    let mut specs: Vec<_> = objects.iter().map(|(_, spec)| spec).collect();
    specs.sort_by_key(|spec| Reverse(spec.is_requested));
    for spec in specs {
        if let Some(gateway) = spec.definition.gateway()
            && (spec.is_requested || !has_successor(gateway, &plan, services))
        {
            let wanted = WantedGateway {
                input,
                objects,
                services,
                object: &spec.definition,
                gateway,
            };
            add_gateway(&wanted, &mut plan, effects);
        }
    }
    // A gateway whose stored state was lost keeps serving while the source may yet turn out to have it.
    if !input.desired.is_complete {
        for (address, old) in input.published.gateway_listeners() {
            if objects.get(&old.content.gateway).is_none() && !plan.has_port(address.port()) {
                plan.listeners.insert(*address, old.content.clone());
            }
        }
    }
    plan
}

/// Whether another gateway, or a service, is ready to take a port of this deleted gateway.
fn has_successor(gateway: &Gateway, plan: &GatewayPlan, services: &[Draft<'_>]) -> bool {
    let takes_port = |draft: &Draft<'_>, port: u16| {
        let has_port =
            |address: Option<SocketAddr>| address.is_some_and(|address| address.port() == port);
        let mut routes = draft.routing.routes.iter();
        let mut listeners = draft.routing.listeners.iter();
        routes.any(|route| {
            has_port(route.address())
                && !route.hosts.is_empty()
                && route.action != RouteAction::Unavailable
        }) || listeners
            .any(|listener| listener.tcp_service().is_some() && has_port(listener.address()))
    };
    gateway.addresses().any(|address| {
        let mut requested = services
            .iter()
            .filter(|draft| draft.service.input.spec.is_requested());
        plan.has_port(address.port()) || requested.any(|draft| takes_port(draft, address.port()))
    })
}

/// One gateway, and the earlier results that planning it needs.
struct WantedGateway<'a> {
    input: &'a Input<'a>,
    objects: &'a Objects,
    services: &'a [Draft<'a>],
    object: &'a Object,
    gateway: &'a Gateway,
}

fn add_gateway(wanted: &WantedGateway<'_>, plan: &mut GatewayPlan, effects: &mut Effects<'_>) {
    let WantedGateway {
        input,
        object,
        gateway,
        ..
    } = *wanted;
    if let Some(condition) = input.envoy_condition() {
        effects.report_object(&object.name, condition);
    }
    if let Some(acme) = gateway.acme() {
        let challenges = acme_challenge_listener(&object.name, acme, gateway.listen);
        plan.listeners
            .insert(acme.http_listen, Arc::new(challenges));
    }
    let ready = ready_listener(wanted, plan, effects);
    let is_open = ready
        .as_ref()
        .is_some_and(|ready| input.is_listening(&ready.listener));
    let old = input
        .published
        .gateway_listener(gateway.listen)
        .map(|old| old.content.clone());
    if let Some(listener) = ready.or(old) {
        plan.listeners.insert(gateway.listen, listener);
    } else {
        plan.pending.insert(gateway.listen);
    }
    // An old address serves until the new one does, unless the two cannot be bound at the same time.
    if !is_open {
        for (address, old) in input.published.gateway_listeners() {
            if old.content.gateway == object.name && !plan.has_port(address.port()) {
                plan.listeners.insert(*address, old.content.clone());
            }
        }
    }
}

/// The listener for the gateway's current definition, or `None` while Envoy lacks something it needs.
fn ready_listener(
    wanted: &WantedGateway<'_>,
    plan: &mut GatewayPlan,
    effects: &mut Effects<'_>,
) -> Option<Arc<GatewayListener>> {
    let WantedGateway {
        input,
        objects,
        object,
        gateway,
        ..
    } = *wanted;
    let tls = plan.secrets.add_gateway(input, object, gateway, effects);
    let options = ListenerOptions {
        limits: gateway.limits.clone(),
        has_rules: true,
        tls,
        tracing: gateway.tracing.clone(),
    };
    let find_pipeline = |name: &ObjectName| objects.get(name).map(|pipeline| &*pipeline.definition);
    let (listener, chains) = match compile_gateway(&object.name, gateway, options, find_pipeline) {
        Ok(compiled) => compiled,
        Err(pipeline) => {
            effects.report_object(&object.name, Condition::MissingPipeline(pipeline.clone()));
            return None;
        }
    };
    let obstacles = find_obstacles(wanted, &listener, &chains);
    plan.filter_chains.extend(chains);
    plan.internal.extend(internal_listener(&listener));
    if listener.listener.tcp_service().is_some() {
        plan.tcp_backends
            .extend(listener.services().into_iter().cloned());
    }

    let awaits_certificate = gateway.tls.is_some() && tls.is_none();
    let is_ready = obstacles.is_empty() && !awaits_certificate;
    for condition in obstacles {
        effects.report_object(&object.name, condition);
    }
    is_ready.then(|| internal_routes::next_listener(input, listener, gateway.listen, effects))
}

/// What keeps `listener` from being published now.
fn find_obstacles(
    wanted: &WantedGateway<'_>,
    listener: &GatewayListener,
    chains: &FilterChains,
) -> Vec<Condition> {
    let input = wanted.input;
    let mut obstacles = Vec::new();
    // Envoy may be serving this very listener from lost files, and holding it back would close it.
    if input.routes_are_unknown() {
        return obstacles;
    }
    let lacks_chains = !chains.keys().all(|id| filter_chains::is_loaded(input, id));
    if lacks_chains
        || internal_listener(listener).is_some_and(|internal| !input.is_listening(&internal))
    {
        obstacles.push(Condition::Confirmation);
    }
    let old = input.published.gateway_listener(wanted.gateway.listen);
    let known = old.map(|old| old.content.services()).unwrap_or_default();
    let needed = listener.services();
    let is_tcp = listener.listener.tcp_service().is_some();
    for Draft { service, .. } in wanted.services {
        let is_new = needed.contains(service.name()) && !known.contains(service.name());
        // A new HTTP port does not wait for a broken service, so that it opens for those that work.
        // A port that already serves keeps its old rules instead.
        if is_new
            && (old.is_some() || is_tcp || service.is_on_track())
            && !service.is_routable(is_tcp)
        {
            obstacles.push(Condition::Dependency(service.name().clone()));
        }
    }
    obstacles
}

/// The internal listener that the gateway's rules need, if they need one.
fn internal_listener(gateway: &GatewayListener) -> Option<Listener> {
    let key = gateway
        .listener
        .key()
        .filter(|_| !gateway.internal_routes.is_empty())?;
    Some(Listener::Internal { table: key.table() })
}

impl GatewayPlan {
    pub(super) fn has_port(&self, port: u16) -> bool {
        self.listeners.keys().any(|address| address.port() == port)
    }

    /// The gateway listeners that lead to each service.
    pub(super) fn by_service(&self) -> BTreeMap<&ServiceName, Vec<&GatewayListener>> {
        let mut by_service = BTreeMap::<_, Vec<_>>::new();
        for listener in self.listeners.values() {
            for service in listener.reachable_services() {
                by_service.entry(service).or_default().push(&**listener);
            }
        }
        by_service
    }

    pub(super) fn internal_listeners(&self) -> impl Iterator<Item = Listener> {
        let in_use = self
            .listeners
            .values()
            .filter_map(|listener| internal_listener(listener));
        in_use.chain(self.internal.iter().cloned())
    }

    /// The files of secrets and of pipelines that differ from the published ones.
    pub fn changed_files(
        &self,
        input: &Input<'_>,
        open: &BTreeSet<Listener>,
        effects: &mut Effects<'_>,
    ) -> Vec<File> {
        let mut files = self.secrets.changed_files(input, open, effects);
        files.extend(filter_chains::changed_file(input, self, open, effects));
        files
    }

    /// Reports each gateway that Envoy does not serve as planned yet. `files` are those of this pass.
    pub fn report_unconfirmed(&self, input: &Input<'_>, files: &[File], effects: &mut Effects<'_>) {
        let is_settled = |id: FileId| {
            files.iter().all(|file| file.id() != id)
                && input
                    .published
                    .files()
                    .all(|file| file.id() != id || input.is_confirmed(id, file.config_version()))
        };
        for (address, wanted) in &self.listeners {
            // The route table is shared, so only this gateway's own part of it has to be confirmed.
            let table = FileId::Routes(ListenerKey::Public(*address).table());
            let published = input.published.gateway_listener(*address);
            let has_rules = published.is_some_and(|old| {
                old.content == *wanted && input.is_confirmed(table, old.config_version)
            });
            let mut other_files = wanted
                .listener
                .files()
                .into_iter()
                .filter(|id| *id != table);
            if !input.is_listening(&wanted.listener) {
                effects.report_object(&wanted.gateway, Condition::Listener(wanted.listener.name()));
            } else if !has_rules || !other_files.all(is_settled) || !is_settled(FileId::Listeners) {
                effects.report_object(&wanted.gateway, Condition::Confirmation);
            }
        }
    }
}
