//! A Service as users write it.
//!
//! The doc comments here become the descriptions in the JSON Schema, which users read in their
//! editors.

mod rollout;
mod traffic;

use schemars::JsonSchema;
use serde::Deserialize;

pub use self::{rollout::*, traffic::*};
use crate::{
    base::Weight,
    manifest::{
        container::raw::{Command, Container},
        values::{
            ApiVersion, Delay, Flag, HostPath, HostPattern, Listen, Name, Numeric, OneOrMore,
            Percent, Timeout, closed, percentage, scalar, whole,
        },
    },
    yaml::{Entries, Field, ScalarOr, finding::Refusal},
};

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

/// An HTTP API through which deploy scripts add and remove versions.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = closed, extend("required" = ["listen"]))]
pub struct BackendApi {
    /// Where the API listens, like `127.0.0.1:7530`.
    pub listen: Field<Listen>,
    /// A file with the bearer token that each request must carry. Required off loopback.
    pub token_file: Field<HostPath>,
    /// The only folders whose sockets may be added.
    pub socket_dirs: Field<OneOrMore<HostPath>>,
}

/// The two forms of `maxSurge`.
#[derive(Clone, Copy)]
pub enum Amount {
    Instances(u32),
    OfReplicas(Weight),
}

scalar!(Surge(Amount) from String as Numeric, |text| {
    if !text.ends_with('%') {
        return whole(&text, 1..=256).map(Amount::Instances);
    }
    match percentage(&text)? {
        Weight::NONE => Err(Refusal::not(&text, "above zero", "use `strategy: recreate` to never run more")),
        share => Ok(Amount::OfReplicas(share)),
    }
});
