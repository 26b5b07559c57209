//! A Gateway as users write it.
//!
//! The doc comments here become the descriptions in the JSON Schema, which users read in their
//! editors.

use schemars::JsonSchema;
use serde::Deserialize;

use crate::{
    manifest::{
        requests::raw::{HeaderTests, Method, Regex, is_normal_path},
        values::{
            ApiVersion, HostPath, HostPattern, Limit, Listen, Name, OneOrMore, Percent, Port,
            Range, RequestPath, Timeout, Url, Word, accept, closed, is_host_name, is_word, scalar,
            size,
        },
    },
    yaml::{self, Field, Hidden, List, finding::Refusal},
};

/// A port, and the routes that lead from it to services and pipelines.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = closed, extend("required" = ["kind", "name", "listen", "routes"]))]
pub struct Gateway {
    /// The version of the format.
    pub api_version: Field<ApiVersion>,
    /// What this document describes.
    pub kind: Field<GatewayKind>,
    /// Unique among the host's gateways.
    pub name: Field<Word>,
    /// A port, or an address and port.
    pub listen: Field<Listen>,
    /// What clients speak. The default is `http`.
    pub protocol: Field<GatewayProtocol>,
    /// Ends TLS here.
    pub tls: Field<Tls>,
    /// A larger request gets 413. There is no limit by default.
    pub max_body_size: Field<BodyLimit>,
    /// The address ranges whose `X-Forwarded-*` headers are believed.
    pub trusted_proxies: Field<OneOrMore<Range>>,
    /// Connections beyond this many are closed at once (100000).
    pub max_connections: Field<Limit>,
    /// The time that a client has to send a request's headers (60s).
    pub header_timeout: Field<Timeout>,
    /// When a silent connection or stream is closed (1h; 24h for tcp).
    pub idle_timeout: Field<Timeout>,
    /// What becomes of `%2F` and `%5C` in a path. The default is `redirect`.
    pub escaped_slashes: Field<EscapedSlashes>,
    /// A Pipeline that runs ahead of every route's own.
    pub before: Field<Word>,
    /// The first that matches takes the request.
    pub routes: Field<List<Route>>,
    /// Sends spans to an OpenTelemetry collector.
    pub tracing: Field<Tracing>,
}

/// The kind of a Gateway.
#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
pub enum GatewayKind {
    Gateway,
}

/// What a gateway's clients speak.
#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum GatewayProtocol {
    /// HTTP/1.1, HTTP/2, gRPC and WebSocket.
    Http,
    /// Any protocol over TCP, passed to one service.
    Tcp,
}

/// What becomes of an escaped slash in a path.
#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum EscapedSlashes {
    /// The client is sent to the unescaped path.
    Redirect,
    /// It passes as it is, and is no slash to a route.
    Keep,
}

/// The certificates of a gateway.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = closed)]
pub struct Tls {
    /// Chosen by the name that the client asks for. The first is for all other names.
    pub certificates: Field<List<Certificate>>,
    /// A PEM file of authorities. Each client must then show a certificate from one of them.
    pub client_ca: Field<HostPath>,
    /// Has a certificate issued and renewed.
    pub acme: Field<Acme>,
}

/// A certificate and its key.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = closed, extend("required" = ["cert", "key"]))]
pub struct Certificate {
    /// A PEM file with the chain, the gateway's own certificate first.
    pub cert: Field<HostPath>,
    /// A PEM file with the private key.
    pub key: Field<HostPath>,
}

/// A certificate from an ACME authority, by the HTTP-01 challenge.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = closed, extend("required" = ["hosts"]))]
pub struct Acme {
    /// The account's contact.
    pub email: Field<Email>,
    /// The names on the certificate.
    pub hosts: Field<OneOrMore<HostPattern>>,
    /// Where challenges are answered, and all else is redirected to HTTPS (80).
    pub http_listen: Field<Listen>,
    /// The authority's directory. The default is that of Let's Encrypt.
    pub directory: Field<Url>,
    /// A PEM file with the root by which a private directory is trusted.
    pub ca: Field<HostPath>,
}

/// Which requests a route takes, and where they go.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = closed)]
pub struct Route {
    /// Host names, or wildcards like `*.example.com`.
    pub hosts: Field<OneOrMore<HostPattern>>,
    /// The whole path.
    pub path: Field<RoutePath>,
    /// The start of the path.
    pub prefix: Field<RoutePath>,
    /// A regular expression for the whole path.
    pub regex: Field<Regex>,
    /// Methods, like `GET`.
    pub methods: Field<OneOrMore<Method>>,
    /// Headers that must all match.
    pub headers: Field<HeaderTests>,
    /// Replaces what `path`, `prefix` or `regex` matched.
    pub rewrite: Field<Rewrite>,
    /// Replaces the gateway's limit; `false` lifts it, for streaming.
    pub max_body_size: Field<BodyLimit>,
    /// The Service that answers.
    pub service: Field<Name>,
    /// The Pipeline that answers.
    pub pipeline: Field<Word>,
    /// Sends the client elsewhere.
    pub redirect: Field<Redirect>,
}

/// Where a client is sent. What is not set stays as it was.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = closed)]
pub struct Redirect {
    /// `http` or `https`.
    pub scheme: Field<Scheme>,
    /// A host name.
    pub host: Field<HostPattern>,
    /// A port.
    pub port: Field<Port>,
    /// Replaces the whole path.
    pub path: Field<RequestPath>,
    /// 301 (the default), 302, 303, 307 or 308.
    pub status: Field<RedirectStatus>,
}

/// Where spans go.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = closed, extend("required" = ["service"]))]
pub struct Tracing {
    /// The Service that is the collector.
    pub service: Field<Name>,
    /// The form of OTLP, which must be that service's protocol. The default is `grpc`.
    pub protocol: Field<OtlpProtocol>,
    /// The percentage of new traces that are kept (100).
    pub sample: Field<Percent>,
}

/// A form of OTLP.
#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum OtlpProtocol {
    /// Usually on port 4317.
    Grpc,
    /// Protobuf posted to `/v1/traces`, usually on port 4318.
    Http,
}

/// A body within the limit may have to be held in memory, and Envoy counts it in 32 bits.
const LARGEST_BODY_LIMIT: f64 = (2u64 << 30) as f64;

fn body_limit(text: &str) -> Result<Option<u64>, Refusal> {
    if yaml::boolean(text) == Some(false) {
        return Ok(None);
    }
    let bytes = size(text)
        .filter(|bytes| (0.0..=LARGEST_BODY_LIMIT).contains(bytes) && bytes.fract() == 0.0);
    let refusal = || {
        Refusal::not(
            text,
            "a size of up to 2GiB",
            "write it like `4MiB`, or `false` for no limit",
        )
    };
    bytes.map(|bytes| Some(bytes as u64)).ok_or_else(refusal)
}

fn is_path(text: &str, others: &str) -> bool {
    is_word(text, &format!("/-._~!$&'()*+,;=:@%[]{others}"), 2048)
}

scalar!(BodyLimit(Option<u64>) from String as Hidden, |text| body_limit(&text));
scalar!(RoutePath(String) from String as String, |text| {
    let hint = "start with `/`, percent-encode spaces, and leave out any query, `//` and `..`";
    accept(is_normal_path(&text) && is_path(&text, ""), text, "a path", hint)
});
scalar!(Rewrite(String) from String as String, |text| {
    let is_valid = text.starts_with(['/', '\\']) && is_path(&text, "\\");
    accept(is_valid, text, "a path", r"start with `/`; after `regex`, `\1` stands for the first group")
});
scalar!(Scheme(String) from String as String, |text| {
    accept(text == "http" || text == "https", text, "a scheme", "write `http` or `https`")
});
scalar!(RedirectStatus(u16) from String as u16, |text| {
    let status = text.parse().ok().filter(|status| [301, 302, 303, 307, 308].contains(status));
    status.ok_or_else(|| Refusal::not(&text, "the status of a redirect", "write 301, 302, 303, 307 or 308"))
});
scalar!(Email(String) from String as String, |text| {
    let is_valid = text.split_once('@').is_some_and(|(user, host)| is_word(user, "-_.+", 64) && is_host_name(host));
    accept(is_valid, text, "an email address", "write it like `ops@example.com`")
});
