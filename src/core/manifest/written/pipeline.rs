//! The keys of a Pipeline.

use schemars::JsonSchema;
use serde::Deserialize;

use super::*;
use crate::yaml::{Entries, Field, List};

/// Steps that a request passes in order, with jumps on their results.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = closed, extend("required" = ["kind", "name", "steps"]))]
pub struct Pipeline {
    /// The version of the format.
    pub api_version: Field<ApiVersion>,
    /// What this document describes.
    pub kind: Field<PipelineKind>,
    /// Unique among the host's pipelines.
    pub name: Field<Word>,
    /// In the order in which they run.
    pub steps: Field<List<PipelineStep>>,
}

/// The kind of a Pipeline.
#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
pub enum PipelineKind {
    Pipeline,
}

/// One step. It has one key that says what it does.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = closed)]
pub struct PipelineStep {
    /// What jumps and the access log call it. The default is its number.
    pub name: Field<Word>,
    /// From a result to a later step, or to `END`.
    pub jump_if: Field<Entries<Word, Word>>,
    /// Checks headers or credentials. Gives `invalid`.
    pub validate: Field<Validate>,
    /// Counts requests. Gives `rateLimited`.
    pub rate_limit: Field<RateLimit>,
    /// Lets requests in by address, path, query and header. Gives `blocked`.
    pub access: Field<Access>,
    /// Asks another service. Gives `denied`.
    pub authorize: Field<Authorize>,
    /// Answers browsers' preflights and checks their origin. Gives `rejected`.
    pub cors: Field<Cors>,
    /// Edits the headers of the request and of its answer.
    pub headers: Field<HeaderEdits>,
    /// Answers the request.
    pub respond: Field<Respond>,
    /// Runs a script.
    pub lua: Field<Lua>,
    /// Runs a proxy-wasm module.
    pub wasm: Field<Wasm>,
    /// Sends the request to a Service. Gives `failureCode`, `timeout` or `unavailable`.
    pub proxy: Field<ProxyStep>,
}

/// Checks, all of which must pass.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = closed)]
pub struct Validate {
    /// Headers that must all match (400).
    pub headers: Field<HeaderTests>,
    /// A signed token (401).
    pub jwt: Field<Jwt>,
    /// A user and password (401).
    pub basic_auth: Field<BasicAuth>,
}

/// How a token is verified. It has one of `secret`, `secretFile` and `jwksFile`.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = closed)]
pub struct Jwt {
    /// The key for HS256, HS384 and HS512.
    pub secret: Field<SecretText>,
    /// A file with that key. A final line break is dropped.
    pub secret_file: Field<HostPath>,
    /// A file with a JSON Web Key Set.
    pub jwks_file: Field<HostPath>,
    /// What `iss` must be.
    pub issuer: Field<Label>,
    /// What `aud` must have one of.
    pub audiences: Field<OneOrMore<Label>>,
    /// The cookie that holds the token, in place of `Authorization: Bearer`.
    pub cookie: Field<CookieName>,
    /// From a header's name to the claim that is passed on in it.
    pub claims: Field<Entries<HeaderName, Label>>,
}

/// Who may pass. It has one of `users` and `usersFile`.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = closed)]
pub struct BasicAuth {
    /// From a user to a password.
    pub users: Field<Entries<Label, HeaderValue>>,
    /// A file with lines of `user:password`.
    pub users_file: Field<HostPath>,
    /// What the browser shows. The default is the pipeline's name.
    pub realm: Field<Label>,
}

/// A bucket of `requests` tokens that refills evenly over `per`.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = closed, extend("required" = ["requests"]))]
pub struct RateLimit {
    /// How many may pass.
    pub requests: Field<Limit>,
    /// In how long (1s).
    pub per: Field<Timeout>,
    /// `address` or `{header: NAME}`, for a bucket to each client.
    pub by: Field<ScalarOr<ByAddress, ByHeader>>,
}

/// A bucket for each client address.
#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum ByAddress {
    Address,
}

/// A bucket for each value of a header.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = closed, extend("required" = ["header"]))]
pub struct ByHeader {
    /// Requests without it share one bucket.
    pub header: Field<HeaderName>,
}

/// Lists of address ranges and rules.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = closed)]
pub struct Access {
    /// If set, a request must match one of these.
    pub allow: Field<List<ScalarOr<Range, AccessRule>>>,
    /// A request that matches one of these is blocked, whatever `allow` says.
    pub deny: Field<List<ScalarOr<Range, AccessRule>>>,
}

/// Matches a request that passes all of its keys.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = closed)]
pub struct AccessRule {
    /// The client's address ranges.
    pub from: Field<OneOrMore<Range>>,
    /// The path, without the query.
    pub path: Field<TextTest>,
    /// The first value of each of these parameters.
    pub query: Field<Entries<Label, TextTest>>,
    /// Headers.
    pub headers: Field<HeaderTests>,
}

/// The service that decides.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = closed, extend("required" = ["service"]))]
pub struct Authorize {
    /// An http Service.
    pub service: Field<Name>,
    /// Where it gets a GET with the request's headers (`/`). 2xx allows.
    pub path: Field<RequestPath>,
    /// In place of `path`: the OPA rule that must be true, like `shop/allow`.
    pub opa: Field<OpaRule>,
    /// No answer within this time denies (1s).
    pub timeout: Field<Timeout>,
    /// Headers of its answer that are put on the request.
    pub copy_headers: Field<OneOrMore<HeaderName>>,
}

/// Which web pages may call.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = closed, extend("required" = ["origins"]))]
pub struct Cors {
    /// Origins, wildcards like `https://*.example.com`, or `*`.
    pub origins: Field<OneOrMore<Origin>>,
    /// The methods that a preflight may ask for (GET, HEAD and POST).
    pub methods: Field<OneOrMore<Method>>,
    /// The headers that a page may send.
    pub headers: Field<OneOrMore<HeaderName>>,
    /// The headers that a page may read.
    pub expose: Field<OneOrMore<HeaderName>>,
    /// Whether a page may send cookies.
    pub credentials: Field<Flag>,
    /// How long a browser may remember a preflight.
    pub max_age: Field<Timeout>,
}

/// Edits of headers.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = closed)]
pub struct HeaderEdits {
    /// Seen by later steps and by the service.
    pub request: Field<Edits>,
    /// Made to whatever answers after this step.
    pub response: Field<Edits>,
}

/// Made in the order `remove`, `set`, `add`.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = closed)]
pub struct Edits {
    /// Headers to take out.
    pub remove: Field<OneOrMore<HeaderName>>,
    /// Values that replace any others.
    pub set: Field<Headers>,
    /// Values that join any others.
    pub add: Field<Headers>,
}

/// A fixed answer.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = closed)]
pub struct Respond {
    /// The default is 200.
    pub status: Field<Status>,
    /// Without `content-type`, that is told from the body.
    pub headers: Field<Headers>,
    /// At most 64 KiB.
    pub body: Field<Body>,
}

/// A script for Envoy's Lua filter. It has one of `source` and `file`.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = closed)]
pub struct Lua {
    /// The script.
    pub source: Field<SecretText>,
    /// A file with the script.
    pub file: Field<HostPath>,
    /// What `envoy_on_request` may return, and the status of each.
    pub results: Field<Entries<ResultName, Status>>,
}

/// A proxy-wasm module.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = closed, extend("required" = ["file"]))]
pub struct Wasm {
    /// The compiled module.
    pub file: Field<HostPath>,
    /// Text that the module gets as its configuration.
    pub config: Field<SecretText>,
    /// What it may put in the request header `x-cutover-result`, and the status of each.
    pub results: Field<Entries<ResultName, Status>>,
}

/// Where a request is sent.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = closed, extend("required" = ["service"]))]
pub struct ProxyStep {
    /// The Service for requests that no candidate takes.
    pub service: Field<Name>,
    /// The first that matches picks another service.
    pub candidates: Field<List<ProxyCandidate>>,
    /// A service that gets copies, whose answers are discarded.
    pub mirror: Field<ScalarOr<Name, ProxyMirror>>,
    /// Replaces the service's `timeout`.
    pub timeout: Field<Timeout>,
    /// Replaces the service's `retry`.
    pub retry: Field<ScalarOr<Flag, Retry>>,
    /// The statuses that give `failureCode` (5xx).
    pub failure_codes: Field<OneOrMore<StatusRange>>,
    /// Lets a request that is not idempotent jump to another `proxy`.
    pub resend: Field<Flag>,
}

/// Another service for some requests. It has one of `headers` and `share`.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = closed, extend("required" = ["service"]))]
pub struct ProxyCandidate {
    /// The Service.
    pub service: Field<Name>,
    /// Headers that must all match.
    pub headers: Field<HeaderTests>,
    /// A percentage of the requests.
    pub share: Field<Percent>,
}

/// Where copies go.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = closed, extend("required" = ["service"]))]
pub struct ProxyMirror {
    /// The Service.
    pub service: Field<Name>,
    /// The percentage of requests that are copied (100).
    pub share: Field<Percent>,
}
