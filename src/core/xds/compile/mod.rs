//! From a gateway and its pipelines to rules, programs and relays.

mod proxy;
mod stages;

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc};

use self::stages::{Compiled, compile};
use super::{
    FilterChain, FilterChainId, Forward, GatewayListener, Handling, InternalRoute,
    InternalRouteKey, Listener, ListenerOptions, PipelineRoute, Rule, RuleAction, TerminalRoute,
};
use crate::manifest::{
    Acme, Gateway, Match, NO_RESULT, Object, ObjectName, PathMatch, Redirect, Route, RouteTarget,
};

pub const CHALLENGE_PREFIX: &str = "/.well-known/acme-challenge/";
/// The exit of a route that has no pipeline of its own.
const ROUTE_LABEL: &str = "route";

pub type FilterChains = BTreeMap<FilterChainId, Arc<FilterChain>>;

pub fn tracing_relay(port: u16) -> InternalRouteKey {
    format!("tracing-{port}")
}

/// The gateway's own port, or else the name of a pipeline that `find` does not have.
pub fn compile_gateway<'a>(
    name: &ObjectName,
    gateway: &'a Gateway,
    edge: ListenerOptions,
    find: impl Fn(&ObjectName) -> Option<&'a Object>,
) -> Result<(GatewayListener, FilterChains), &'a ObjectName> {
    let address = gateway.listen;
    let compiled = |name: &'a ObjectName, is_before| {
        find(name)
            .and_then(|object| compile(object, address, is_before))
            .ok_or(name)
    };
    let before = gateway
        .before
        .as_ref()
        .map(|name| compiled(name, true))
        .transpose()?;
    let mut own = BTreeMap::new();
    for name in gateway.route_pipelines() {
        if !own.contains_key(name) {
            own.insert(name, compiled(name, false)?);
        }
    }
    let rules = gateway
        .routes
        .iter()
        .filter_map(|route| rule(route, before.as_ref(), &own))
        .collect();

    let (mut programs, mut relays) = (FilterChains::new(), BTreeMap::new());
    for pipeline in before.into_iter().chain(own.into_values()) {
        programs.insert(pipeline.id, Arc::new(pipeline.program));
        relays.extend(pipeline.relays);
    }
    if let Some(tracing) = &gateway.tracing {
        let relay = InternalRoute {
            attempts: vec![Forward::to(&tracing.service)],
            retired: None,
        };
        relays.insert(tracing_relay(address.port()), relay);
    }
    let listener = match gateway.tcp_service.clone() {
        Some(service) => Listener::Tcp {
            address,
            service,
            options: edge,
        },
        None => Listener::Http {
            address,
            options: edge,
        },
    };
    Ok((
        GatewayListener {
            gateway: name.clone(),
            listener,
            rules,
            internal_routes: relays,
        },
        programs,
    ))
}

fn rule(
    route: &Route,
    before: Option<&Compiled>,
    own: &BTreeMap<&ObjectName, Compiled>,
) -> Option<Rule> {
    let plain = |ending: RuleAction| match before {
        None => Handling::Direct(ending),
        Some(before) => {
            let outcome = Some(format!("{}:{NO_RESULT}", before.name));
            let exit = TerminalRoute {
                label: ROUTE_LABEL.to_owned(),
                outcome,
                ending,
            };
            Handling::Piped(passage(&[before], Some(exit)))
        }
    };
    let handling = match &route.target {
        RouteTarget::Service(service) => plain(RuleAction::Forward(Box::new(Forward::to(service)))),
        RouteTarget::Redirect(redirect) => plain(RuleAction::Redirect(redirect.clone())),
        RouteTarget::Pipeline(name) => Handling::Piped(passage(
            &Vec::from_iter(before.into_iter().chain([own.get(name)?])),
            None,
        )),
    };
    let Route {
        matches,
        rewrite,
        max_body,
        target: _,
    } = route.clone();
    Some(Rule {
        matches,
        rewrite,
        max_body,
        handling,
    })
}

fn passage(pipelines: &[&Compiled], route: Option<TerminalRoute>) -> PipelineRoute {
    let start = |index: usize| {
        pipelines
            .get(index)
            .map_or(ROUTE_LABEL, |pipeline| &pipeline.start)
            .to_owned()
    };
    let names: Vec<_> = pipelines
        .iter()
        .map(|pipeline| pipeline.name.as_str())
        .collect();
    PipelineRoute {
        programs: pipelines
            .iter()
            .map(|pipeline| pipeline.id.clone())
            .collect(),
        start: start(0),
        onward: start(1),
        exits: pipelines
            .iter()
            .flat_map(|pipeline| pipeline.exits.clone())
            .chain(route)
            .collect(),
        stopped: format!("{}:stopped", names.join("+")),
    }
}

/// The port without TLS, which answers challenges and sends all else to `secure`.
pub fn acme_challenge_listener(
    name: &ObjectName,
    acme: &Acme,
    secure: SocketAddr,
) -> GatewayListener {
    let challenges = Match {
        path: PathMatch::Prefix(CHALLENGE_PREFIX.to_owned()),
        ..Match::default()
    };
    let scheme = Some("https".to_owned());
    let redirect = Redirect {
        scheme,
        // Envoy drops a port from the request's host only if it is 80.
        port: Some(secure.port()).filter(|port| (*port, acme.http_listen.port()) != (443, 80)),
        status: 308,
        ..Redirect::default()
    };
    GatewayListener {
        gateway: name.clone(),
        listener: Listener::http(acme.http_listen),
        rules: vec![
            Rule::new(challenges, RuleAction::Challenge),
            Rule::new(Match::default(), RuleAction::Redirect(redirect)),
        ],
        internal_routes: BTreeMap::new(),
    }
}

#[test]
fn the_redirect_to_tls_leaves_its_port_out_only_where_the_request_has_none() {
    let port = |(plain, secure): (u16, u16)| {
        let at = |port| SocketAddr::from(([0, 0, 0, 0], port));
        let acme = Acme {
            email: None,
            hosts: [].into(),
            http_listen: at(plain),
            directory: String::new(),
            ca: None,
        };
        match acme_challenge_listener(&ObjectName::gateway("public"), &acme, at(secure))
            .rules
            .pop()
            .unwrap()
            .handling
        {
            Handling::Direct(RuleAction::Redirect(redirect)) => redirect.port,
            other => panic!("{other:?}"),
        }
    };
    assert_eq!(
        [(80, 443), (8080, 443), (80, 8443)].map(port),
        [None, Some(443), Some(8443)]
    );
}
