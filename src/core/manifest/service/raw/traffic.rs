//! A service's keys for health checks and for requests, as users write them.
//!
//! The doc comments here become the descriptions in the JSON Schema, which users read in their
//! editors.

use schemars::JsonSchema;
use serde::Deserialize;

use crate::{
    manifest::{
        service,
        values::{
            Authority, Body, CookieName, Delay, FailureStatus, Flag, GrpcService, HeaderName,
            Headers, Interval, Limit, OneOrMore, OwnHeaderName, Range, RequestPath, Status,
            StatusRange, Streak, Timeout, closed, scalar, whole,
        },
    },
    yaml::Field,
};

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

scalar!(Attempts(u32) from String as u32, |text| whole(&text, 0..=service::Retry::MOST_ATTEMPTS.into()));
