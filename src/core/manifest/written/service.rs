//! The keys of a Service.

use schemars::JsonSchema;
use serde::Deserialize;

use super::*;
use crate::yaml::{Entries, Field, List};

pub type OneOrMore<T> = ScalarOr<T, List<T>>;
pub type Headers = Entries<HeaderName, HeaderValue>;

/// An application, its versions, and how traffic is shared among them.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = closed, extend("required" = ["kind", "name"], "oneOf" = [{"required": ["versions"]}, {"required": ["backendApi"]}]))]
pub struct Service {
    /// The version of the format.
    pub api_version: Field<ApiVersion>,
    /// What this document describes.
    pub kind: Field<Kind>,
    /// Unique on the host.
    pub name: Field<Name>,
    /// What the application speaks. The default is `http`.
    pub protocol: Field<Protocol>,
    /// A port, or an address and port, on which to take requests.
    pub listen: Field<Listen>,
    /// The host names that tell this service from others with the same `listen`.
    pub hosts: Field<OneOrMore<HostPattern>>,
    /// Container keys for all versions. A version's own win; `env` and `labels` are merged.
    pub container: Field<Container>,
    /// What can run, under names of your choice.
    pub versions: Field<Entries<Name, Container>>,
    /// In place of `versions`: the address of an HTTP API through which scripts add them.
    pub backend_api: Field<ScalarOr<Listen, BackendApi>>,
    /// The version that takes all other traffic. Optional when there is only one.
    pub default: Field<Name>,
    /// The percentage of traffic for other versions.
    pub canary: Field<Entries<Name, Percent>>,
    /// How an instance is judged ready.
    pub health: Field<Health>,
    /// How an instance retires.
    pub drain: Field<Drain>,
    /// The header that picks a version, or `false`.
    pub version_header: Field<ScalarOr<Flag, VersionHeader>>,
    /// What keeps a user on one version.
    pub sticky: Field<Sticky>,
    /// The time over which a new instance's share ramps up.
    pub warmup: Field<Delay>,
    /// The percentage of requests copied to other versions, whose answers are discarded.
    pub mirror: Field<Entries<Name, Percent>>,
    /// The limit for a whole answer, retries included. There is none by default.
    pub timeout: Field<Timeout>,
    /// When a request is sent again, or `false`.
    pub retry: Field<ScalarOr<Flag, Retry>>,
    /// Limits beyond which requests are refused at once.
    pub circuit_breaker: Field<CircuitBreaker>,
    /// Connections toward the application.
    pub upstream: Field<Upstream>,
    /// Moves to a new default in judged steps.
    pub rollout: Field<Rollout>,
    /// How instances are replaced. Required with a writable volume.
    pub strategy: Field<Strategy>,
    /// The most extra instances during a replacement: a number, or a percentage of `replicas`.
    pub max_surge: Field<Surge>,
    /// Services that must have converged before this one starts or changes.
    pub depends_on: Field<OneOrMore<Name>>,
    /// One-off containers.
    pub hooks: Field<Hooks>,
    /// Services that this one calls through the socket at `$CUTOVER_EGRESS`.
    pub egress: Field<OneOrMore<Name>>,
    /// Answers in the application's place: `true`, or a status and body.
    pub maintenance: Field<ScalarOr<Flag, Maintenance>>,
}

/// A version of the format.
#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
pub enum ApiVersion {
    #[serde(rename = "cutover/v1")]
    V1,
}

/// A kind of document.
#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
pub enum Kind {
    Service,
}

/// What an application speaks.
#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum Protocol {
    /// HTTP, with WebSockets and streams.
    Http,
    /// gRPC, with its own health checks.
    Grpc,
    /// Any other protocol over TCP.
    Tcp,
    /// A worker, which takes no traffic.
    None,
}

/// A way to replace instances.
#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum Strategy {
    /// New before old.
    Surge,
    /// Never two at once, at the price of a gap.
    Recreate,
}

/// How an instance is judged ready.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = closed)]
pub struct Health {
    /// With a path 2xx passes; with none, any answer to `/` below 500.
    pub path: Field<RequestPath>,
    /// The probe's `Host`. The default is the first of `hosts` that is no wildcard.
    pub host: Field<Authority>,
    /// Further headers of the probe.
    pub headers: Field<Headers>,
    /// The statuses that pass, like `[200, 300-399, 2xx]`.
    pub status: Field<OneOrMore<StatusRange>>,
    /// The name to ask for in a gRPC health check.
    pub service: Field<GrpcService>,
    /// The time between probes of a ready instance (1s).
    pub interval: Field<Interval>,
    /// The limit for one probe (2s).
    pub timeout: Field<Timeout>,
    /// Passes in a row that make an instance ready (3).
    pub successes: Field<Streak>,
    /// Failures in a row that make it unhealthy (3).
    pub failures: Field<Streak>,
    /// The time that a new instance has to become ready (60s).
    pub start_timeout: Field<Timeout>,
}

/// How an instance retires.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = closed)]
pub struct Drain {
    /// How long requests in flight may hold it up (30s).
    pub timeout: Field<Delay>,
}

/// The header that picks a version.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = closed)]
pub struct VersionHeader {
    /// The default is `x-server-version`.
    pub name: Field<OwnHeaderName>,
    /// Direct peers that may use it. With none: loopback, without `X-Forwarded-For`.
    pub from: Field<OneOrMore<Range>>,
}

/// What keeps a user on one version. Set exactly one key.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = closed)]
pub struct Sticky {
    /// A header that identifies the user.
    pub header: Field<HeaderName>,
    /// A cookie, which is issued to whoever lacks it.
    pub cookie: Field<CookieName>,
    /// The client's address.
    pub source_ip: Field<Flag>,
}

/// When a request is sent again.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = closed)]
pub struct Retry {
    /// Tries after the first (3), at most 5.
    pub attempts: Field<Attempts>,
    /// Statuses after which an idempotent request is also sent again.
    pub on: Field<OneOrMore<FailureStatus>>,
    /// The limit for each try.
    pub per_try_timeout: Field<Timeout>,
}

/// Limits for each revision. There are none by default.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = closed)]
pub struct CircuitBreaker {
    /// Requests in flight.
    pub max_requests: Field<Limit>,
    /// Requests waiting for a connection.
    pub max_pending: Field<Limit>,
}

/// Connections toward the application.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = closed)]
pub struct Upstream {
    /// The limit for connecting (1s).
    pub connect_timeout: Field<Timeout>,
    /// When an idle connection is closed (500ms). Keep it below the application's own.
    pub idle_timeout: Field<Timeout>,
    /// For each revision; further requests wait.
    pub max_connections: Field<Limit>,
    /// Requests after which a connection is closed.
    pub max_requests_per_connection: Field<Limit>,
    /// `false` uses each connection once.
    pub keep_alive: Field<Flag>,
}

/// One-off containers.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = closed)]
pub struct Hooks {
    /// Runs to success once for each revision, before any instance starts.
    pub pre_start: Field<Hook>,
}

/// A one-off container of the new revision.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = closed)]
pub struct Hook {
    /// Replaces the revision's entrypoint.
    pub entrypoint: Field<Command>,
    /// Replaces the revision's command.
    pub command: Field<Command>,
    /// The limit for the whole run (5m).
    pub timeout: Field<Timeout>,
    /// Where it runs (host).
    pub scope: Field<HookScope>,
}

/// Where a hook runs.
#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum HookScope {
    /// On each host.
    Host,
    /// On one host of the fleet, while the others wait for its result.
    Fleet,
}

/// The answer given in the application's place.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = closed)]
pub struct Maintenance {
    /// The default is 503.
    pub status: Field<Status>,
    /// At most 64 KiB.
    pub body: Field<Body>,
}
