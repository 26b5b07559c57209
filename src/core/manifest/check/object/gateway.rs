//! A gateway's port, certificates and routes.

use std::net::{Ipv4Addr, SocketAddr};

use super::{ObjectChecker, ObjectDraft, value, values};
use crate::{
    base::{ServiceName, Weight},
    manifest::{
        Acme, FileKind, Gateway, Guard, Match, ObjectName, PathMatch, Pattern, Redirect, Route,
        RouteTarget, Spec, Tls, Tracing,
        written::{self, EscapedSlashes, GatewayProtocol, OtlpProtocol},
    },
    yaml::{Field, finding::Span, text::quote},
};

const LETS_ENCRYPT: &str = "https://acme-v02.api.letsencrypt.org/directory";
/// Each costs Envoy an inotify instance, of which Linux allows a user 128.
const MOST_CERTIFICATES: usize = 31;

impl ObjectChecker<'_> {
    pub fn gateway(mut self, document: &Field<written::Gateway>) -> Option<ObjectDraft> {
        let (written, at) = document.located()?;
        let name = self
            .base
            .need(&written.name, at, "name: public")
            .map(|name| name.0.as_str());
        let listen = self
            .base
            .need(&written.listen, at, "listen: 8080")
            .map(|listen| listen.0);
        self.places.name = written.name.at();
        self.places
            .ports
            .extend(listen.map(|listen| (listen.port(), written.listen.at())));
        if self
            .base
            .need(&written.routes, at, "routes: [{service: web}]")
            .is_some_and(Vec::is_empty)
        {
            self.refuse(
                written.routes.at(),
                "`routes` is empty",
                "add one, like `{service: web}`",
            );
        }
        self.base.at_most(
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
        self.base.at_most(
            256,
            guard.trusted_proxies.len(),
            "address ranges",
            written.trusted_proxies.at(),
        );
        let (tcp_service, routes) = if is_tcp {
            (self.tcp_service(written), Vec::new())
        } else {
            (None, self.routes(written))
        };
        let tls = written.tls.located().map(|(tls, at)| self.tls(tls, at));
        let before = self.pipeline_name(&written.before);
        let tracing = written.tracing.located().and_then(|(tracing, at)| {
            Some(Tracing {
                service: self.needed_service(&tracing.service, at)?,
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
        Some(self.finish(ObjectName::gateway(name?), Spec::Gateway(Box::new(gateway))))
    }

    fn pipeline_name(&mut self, field: &Field<written::Word>) -> Option<ObjectName> {
        let name = ObjectName::pipeline(&field.get()?.0);
        self.places
            .pipelines
            .entry(name.clone())
            .or_insert(field.at());
        Some(name)
    }

    fn tcp_service(&mut self, gateway: &written::Gateway) -> Option<ServiceName> {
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
            self.refuse(
                at,
                format!("`{key}` has no meaning with `protocol: tcp`"),
                hint,
            );
        }
        if let Some((_, at)) = gateway.routes.items().nth(1) {
            self.refuse(at, "this route can never be reached", hint);
        }
        self.needed_service(&route.service, at)
    }

    fn routes(&mut self, gateway: &written::Gateway) -> Vec<Route> {
        let max_body = value!(gateway.max_body_size).flatten();
        let routes: Vec<_> = gateway
            .routes
            .items()
            .filter_map(|(route, at)| Some((self.route(route, at, max_body)?, at)))
            .collect();
        // A condition that is wrong has been left out, so its route would seem to take more than it does.
        if self.base.findings.is_empty() {
            self.hidden_routes(&routes);
        }
        routes.into_iter().map(|(route, _)| route).collect()
    }

    /// The pipeline of such a route would guard nothing, in silence.
    fn hidden_routes(&mut self, routes: &[(Route, Span)]) {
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
                self.refuse(*at, "this route can never be reached", hint);
            }
        }
    }

    fn route(&mut self, route: &written::Route, at: Span, max_body: Option<u64>) -> Option<Route> {
        let written::Route {
            path,
            prefix,
            regex,
            service,
            pipeline,
            redirect,
            ..
        } = route;
        self.one_of(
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
        self.one_of(&targets, true, at);
        self.refuse_empty_list(&route.hosts);
        self.refuse_empty_list(&route.methods);
        self.refuse_empty_tests(&route.headers);

        let mut headers = self.header_tests(&route.headers);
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
        let start = |prefix: String| match needs_boundary && !prefix.ends_with('/') {
            true => PathMatch::Under(prefix),
            false => PathMatch::Prefix(prefix),
        };
        let path = (value!(path).map(PathMatch::Exact))
            .or(value!(prefix).map(start))
            .or(value!(regex).map(PathMatch::Regex));
        let matches = Match {
            hosts: values!(route.hosts),
            path: path.unwrap_or_default(),
            headers,
        };
        self.base
            .at_most(100, matches.hosts.len(), "hosts", route.hosts.at());
        if let Some((rewrite, at)) = route.rewrite.located().filter(|_| !regex.is_wrong()) {
            self.rewrite(&rewrite.0, &matches.path, at);
        }
        let target = (service
            .located()
            .map(|(name, at)| RouteTarget::Service(self.service(name, at))))
        .or(self.pipeline_name(pipeline).map(RouteTarget::Pipeline))
        .or(redirect
            .located()
            .map(|(to, at)| RouteTarget::Redirect(self.redirect(to, route, at))))?;
        let max_body = value!(route.max_body_size).unwrap_or(max_body);
        Some(Route {
            matches,
            rewrite: value!(route.rewrite),
            max_body,
            target,
        })
    }

    fn rewrite(&mut self, rewrite: &str, path: &PathMatch, at: Span) {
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
            self.refuse(
                at,
                "`rewrite` refers to a group that there is not",
                r"`\1` to `\9` are the groups of `regex`",
            );
        }
    }

    fn redirect(&mut self, to: &written::Redirect, route: &written::Route, at: Span) -> Redirect {
        self.one_of(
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
            self.refuse(
                at,
                "this redirect leads back to itself",
                "add `scheme`, `host`, `port` or `path`",
            );
        }
        if to.host.get().is_some_and(|host| host.0.starts_with('*')) {
            self.refuse(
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

    fn tls(&mut self, tls: &written::Tls, at: Span) -> Tls {
        if !tls.acme.is_set()
            && !tls.certificates.is_wrong()
            && tls.certificates.get().is_none_or(Vec::is_empty)
        {
            self.refuse(
                at,
                "`tls` has no certificate",
                "add `certificates` or `acme`",
            );
        }
        let mut certificates = Vec::new();
        for (pair, at) in tls.certificates.items() {
            self.base.need(&pair.cert, at, "cert: shop.pem");
            self.base.need(&pair.key, at, "key: shop.key");
            let Some(key) = self.file(&pair.key, FileKind::Key) else {
                continue;
            };
            certificates.extend(
                self.file(&pair.cert, FileKind::Certificate(key.clone()))
                    .map(|cert| (cert, key)),
            );
        }
        self.base.at_most(
            MOST_CERTIFICATES,
            certificates.len(),
            "certificates",
            tls.certificates.at(),
        );
        Tls {
            certificates,
            client_ca: self.file(&tls.client_ca, FileKind::Authorities),
            acme: tls.acme.located().map(|(acme, at)| self.acme(acme, at)),
        }
    }

    fn acme(&mut self, acme: &written::Acme, at: Span) -> Acme {
        self.base.need(&acme.hosts, at, "hosts: [shop.example.com]");
        self.refuse_empty_list(&acme.hosts);
        self.base
            .at_most(100, acme.hosts.items().len(), "hosts", acme.hosts.at());
        for (host, at) in acme
            .hosts
            .items()
            .into_iter()
            .filter(|(host, _)| host.0.starts_with('*'))
        {
            let message = format!("the HTTP-01 challenge cannot prove {}", quote(&host.0));
            self.refuse(
                at,
                message,
                "list each name, or bring a wildcard in `certificates`",
            );
        }
        let http_listen =
            value!(acme.http_listen).unwrap_or(SocketAddr::new(Ipv4Addr::UNSPECIFIED.into(), 80));
        let place = acme.http_listen.place().unwrap_or(at);
        if self
            .places
            .ports
            .insert(http_listen.port(), place)
            .is_some()
        {
            self.refuse(
                place,
                "`httpListen` has the port of `listen`",
                "challenges need a port without TLS",
            );
        }
        let directory = acme
            .directory
            .get()
            .map_or(LETS_ENCRYPT, |url| url.0.expose());
        if !directory.starts_with("https://") || directory.contains('@') {
            self.refuse(
                acme.directory.at(),
                "this is not an ACME directory",
                "use `https://`, with no user",
            );
        }
        Acme {
            email: value!(acme.email),
            hosts: values!(acme.hosts),
            http_listen,
            directory: directory.to_owned(),
            ca: self.file(&acme.ca, FileKind::Authorities),
        }
    }
}
