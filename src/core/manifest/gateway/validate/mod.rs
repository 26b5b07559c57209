//! Turns a raw Gateway into a validated one: fills in the defaults, and checks the rules between keys.

mod routes;
mod tls;

use self::{
    routes::{pipeline_name, validate_routes},
    tls::validate_tls,
};
use super::{
    Gateway, Guard, Tracing,
    raw::{self, EscapedSlashes, GatewayProtocol, OtlpProtocol},
};
use crate::{
    base::{ServiceName, Weight},
    manifest::{
        kind::ObjectName,
        validator::{Validator, value, values},
    },
    yaml::Field,
};

/// Validates one Gateway document.
pub fn validate(
    validator: &mut Validator,
    document: &Field<raw::Gateway>,
) -> Option<(ObjectName, Gateway)> {
    let (written, at) = document.located()?;
    let name = validator
        .need(&written.name, at, "name: public")
        .map(|name| name.0.as_str());
    let listen = validator
        .need(&written.listen, at, "listen: 8080")
        .map(|listen| listen.0);
    validator.places.name = written.name.at();
    validator
        .places
        .ports
        .extend(listen.map(|listen| (listen.port(), written.listen.at())));
    if validator
        .need(&written.routes, at, "routes: [{service: web}]")
        .is_some_and(Vec::is_empty)
    {
        validator.refuse(
            written.routes.at(),
            "`routes` is empty",
            "add one, like `{service: web}`",
        );
    }
    validator.at_most(
        2000,
        written.routes.items().count(),
        "routes",
        written.routes.at(),
    );

    let is_tcp = written.protocol.get() == Some(&GatewayProtocol::Tcp);
    let default = Guard::default();
    let guard = Guard {
        trusted_proxies: values!(written.trusted_proxies),
        max_connections: value!(written.max_connections).unwrap_or(default.max_connections),
        header_timeout: value!(written.header_timeout).unwrap_or(default.header_timeout),
        idle_timeout: value!(written.idle_timeout).unwrap_or(if is_tcp {
            Guard::TCP_IDLE_TIMEOUT
        } else {
            default.idle_timeout
        }),
        keeps_escaped_slashes: written.escaped_slashes.get() == Some(&EscapedSlashes::Keep),
    };
    validator.at_most(
        256,
        guard.trusted_proxies.len(),
        "address ranges",
        written.trusted_proxies.at(),
    );
    let (tcp_service, routes) = if is_tcp {
        (tcp_service(validator, written), Vec::new())
    } else {
        (None, validate_routes(validator, written))
    };
    let tls = written
        .tls
        .located()
        .map(|(tls, at)| validate_tls(validator, tls, at));
    let before = pipeline_name(validator, &written.before);
    let tracing = written.tracing.located().and_then(|(tracing, at)| {
        Some(Tracing {
            service: validator.needed_service(&tracing.service, at)?,
            grpc: tracing.protocol.get() != Some(&OtlpProtocol::Http),
            sample: value!(tracing.sample).unwrap_or(Weight::ALL),
            name: name?.to_owned(),
        })
    });
    let gateway = Gateway {
        listen: listen?,
        tcp_service,
        tls,
        guard,
        before,
        routes,
        tracing,
    };
    Some((ObjectName::gateway(name?), gateway))
}

/// The one service of a TCP gateway. Reports every key that only HTTP gives a meaning.
fn tcp_service(validator: &mut Validator, gateway: &raw::Gateway) -> Option<ServiceName> {
    let (route, at) = gateway.routes.items().next()?;
    let for_http = [
        ("maxBodySize", gateway.max_body_size.place()),
        ("trustedProxies", gateway.trusted_proxies.place()),
        ("headerTimeout", gateway.header_timeout.place()),
        ("escapedSlashes", gateway.escaped_slashes.place()),
        ("before", gateway.before.place()),
        ("tracing", gateway.tracing.place()),
        ("hosts", route.hosts.place()),
        ("path", route.path.place()),
        ("prefix", route.prefix.place()),
        ("regex", route.regex.place()),
        ("methods", route.methods.place()),
        ("headers", route.headers.place()),
        ("rewrite", route.rewrite.place()),
        ("maxBodySize", route.max_body_size.place()),
        ("pipeline", route.pipeline.place()),
        ("redirect", route.redirect.place()),
    ];
    let hint = "a tcp gateway has one route, like `routes: [{service: broker}]`";
    for (key, at) in for_http
        .into_iter()
        .filter_map(|(key, place)| Some((key, place?)))
    {
        validator.refuse(
            at,
            format!("`{key}` has no meaning with `protocol: tcp`"),
            hint,
        );
    }
    if let Some((_, at)) = gateway.routes.items().nth(1) {
        validator.refuse(at, "this route can never be reached", hint);
    }
    validator.needed_service(&route.service, at)
}
