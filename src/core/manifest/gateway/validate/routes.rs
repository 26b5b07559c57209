//! Validates the routes of an HTTP gateway.

use crate::{
    manifest::{
        gateway::{Match, PathMatch, Redirect, Route, RouteTarget, raw},
        kind::ObjectName,
        requests::{Pattern, header_tests, refuse_empty_tests},
        validator::{Validator, value, values},
        values::Word,
    },
    yaml::{Field, finding::Span},
};

pub fn validate_routes(validator: &mut Validator, gateway: &raw::Gateway) -> Vec<Route> {
    let max_body = value!(gateway.max_body_size).flatten();
    let routes: Vec<_> = gateway
        .routes
        .items()
        .filter_map(|(route, at)| Some((validate_route(validator, route, at, max_body)?, at)))
        .collect();
    // A condition that is wrong has been left out, so its route would seem to take more than it does.
    if validator.findings.is_empty() {
        report_unreachable_routes(validator, &routes);
    }
    routes.into_iter().map(|(route, _)| route).collect()
}

/// The pipeline of such a route would guard nothing, in silence.
fn report_unreachable_routes(validator: &mut Validator, routes: &[(Route, Span)]) {
    for (index, (route, at)) in routes.iter().enumerate() {
        if let Some((_, first)) = routes
            .iter()
            .take(index)
            .find(|(other, _)| other.matches.covers(&route.matches))
        {
            let hint = format!(
                "the route on line {} takes all of its requests: move this one ahead, or remove it",
                first.line
            );
            validator.refuse(*at, "this route can never be reached", hint);
        }
    }
}

fn validate_route(
    validator: &mut Validator,
    route: &raw::Route,
    at: Span,
    max_body: Option<u64>,
) -> Option<Route> {
    let raw::Route {
        path,
        prefix,
        regex,
        service,
        pipeline,
        redirect,
        ..
    } = route;
    validator.one_of(
        &[
            ("path", path.place()),
            ("prefix", prefix.place()),
            ("regex", regex.place()),
        ],
        false,
        at,
    );
    let targets = [
        ("service", service.place()),
        ("pipeline", pipeline.place()),
        ("redirect", redirect.place()),
    ];
    validator.one_of(&targets, true, at);
    validator.refuse_empty_list(&route.hosts);
    validator.refuse_empty_list(&route.methods);
    refuse_empty_tests(validator, &route.headers);

    let mut headers = header_tests(validator, &route.headers);
    let methods: Vec<String> = values!(route.methods);
    if !methods.is_empty() {
        headers.insert(
            ":method".to_owned(),
            Pattern::one_of(methods.iter().map(String::as_str)),
        );
    }
    // Else `/api` to `/` would turn `/apiadmin` into `/admin`, and `/api../x` into `/../x`.
    let needs_boundary = route
        .rewrite
        .get()
        .is_some_and(|rewrite| rewrite.0.ends_with('/'));
    let start = |prefix: String| {
        if needs_boundary && !prefix.ends_with('/') {
            PathMatch::Under(prefix)
        } else {
            PathMatch::Prefix(prefix)
        }
    };
    let path = (value!(path).map(PathMatch::Exact))
        .or(value!(prefix).map(start))
        .or(value!(regex).map(PathMatch::Regex));
    let matches = Match {
        hosts: values!(route.hosts),
        path: path.unwrap_or_default(),
        headers,
    };
    validator.at_most(100, matches.hosts.len(), "hosts", route.hosts.at());
    if let Some((rewrite, at)) = route.rewrite.located().filter(|_| !regex.is_wrong()) {
        validate_rewrite(validator, &rewrite.0, &matches.path, at);
    }
    let target = (service
        .located()
        .map(|(name, at)| RouteTarget::Service(validator.service(name, at))))
    .or(pipeline_name(validator, pipeline).map(RouteTarget::Pipeline))
    .or(redirect
        .located()
        .map(|(to, at)| RouteTarget::Redirect(validate_redirect(validator, to, route, at))))?;
    let max_body = value!(route.max_body_size).unwrap_or(max_body);
    Some(Route {
        matches,
        rewrite: value!(route.rewrite),
        max_body,
        target,
    })
}

fn validate_rewrite(validator: &mut Validator, rewrite: &str, path: &PathMatch, at: Span) {
    let groups = if let PathMatch::Regex(pattern) = path {
        pattern.groups()
    } else {
        0
    };
    let group = |rest: &str| {
        rest.chars()
            .next()?
            .to_digit(10)
            .filter(|group| (1..=groups).contains(group))
    };
    if rewrite
        .split('\\')
        .skip(1)
        .any(|rest| group(rest).is_none())
    {
        validator.refuse(
            at,
            "`rewrite` refers to a group that there is not",
            r"`\1` to `\9` are the groups of `regex`",
        );
    }
}

fn validate_redirect(
    validator: &mut Validator,
    to: &raw::Redirect,
    route: &raw::Route,
    at: Span,
) -> Redirect {
    validator.one_of(
        &[
            ("rewrite", route.rewrite.place()),
            ("path", to.path.place()),
        ],
        false,
        at,
    );
    let changes = [
        to.scheme.place(),
        to.host.place(),
        to.port.place(),
        to.path.place(),
        route.rewrite.place(),
    ];
    if changes.iter().all(Option::is_none) {
        validator.refuse(
            at,
            "this redirect leads back to itself",
            "add `scheme`, `host`, `port` or `path`",
        );
    }
    if to.host.get().is_some_and(|host| host.0.starts_with('*')) {
        validator.refuse(
            to.host.at(),
            "a redirect cannot lead to a wildcard",
            "name one host",
        );
    }
    Redirect {
        scheme: value!(to.scheme),
        host: value!(to.host),
        port: value!(to.port),
        path: value!(to.path),
        status: value!(to.status).unwrap_or(301),
    }
}

/// Records that the gateway refers to this pipeline, so that admission can check that it exists.
pub fn pipeline_name(validator: &mut Validator, field: &Field<Word>) -> Option<ObjectName> {
    let name = ObjectName::pipeline(&field.get()?.0);
    validator
        .places
        .pipelines
        .entry(name.clone())
        .or_insert(field.at());
    Some(name)
}
