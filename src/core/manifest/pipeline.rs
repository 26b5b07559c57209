//! A checked Pipeline. These types are stored in the state directory.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    time::Duration,
};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{Content, Fields, Pattern, Retry};
use crate::base::{Secret, ServiceName, Weight};

pub const INVALID: &str = "invalid";
pub const RATE_LIMITED: &str = "rateLimited";
pub const BLOCKED: &str = "blocked";
pub const DENIED: &str = "denied";
pub const REJECTED: &str = "rejected";
pub const FAILURE_CODE: &str = "failureCode";
pub const TIMEOUT: &str = "timeout";
pub const UNAVAILABLE: &str = "unavailable";
/// What the access log calls the absence of a result.
pub const NO_RESULT: &str = "ok";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pipeline {
    /// Never empty, and each can be reached.
    pub steps: Vec<PipelineStep>,
}

impl Pipeline {
    /// Whether a request can pass the last step unanswered, which only `before` allows.
    pub fn falls_through(&self) -> bool {
        self.steps.last().is_some_and(|step| !step.action.answers())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PipelineStep {
    pub name: String,
    pub action: StepAction,
    /// From a result to the index of a later step. A jump to `END` is the same as none.
    pub jumps: BTreeMap<String, usize>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum StepAction {
    Validate(Validate),
    RateLimit(RateLimit),
    Access(Access),
    Authorize(Authorize),
    Cors(Cors),
    Headers(HeaderEdits),
    Respond(Response),
    Lua(Lua),
    Wasm(Wasm),
    Proxy(ProxyStep),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lua {
    pub source: Content,
    pub results: Results,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wasm {
    pub module: PathBuf,
    pub config: Secret,
    pub results: Results,
}

/// The results that a script may give, with the status of each.
pub type Results = BTreeMap<String, u16>;

impl StepAction {
    pub fn results(&self) -> Vec<&str> {
        match self {
            Self::Validate(_) => vec![INVALID],
            Self::RateLimit(_) => vec![RATE_LIMITED],
            Self::Access(_) => vec![BLOCKED],
            Self::Authorize(_) => vec![DENIED],
            Self::Cors(_) => vec![REJECTED],
            Self::Headers(_) | Self::Respond(_) => Vec::new(),
            Self::Lua(Lua { results, .. }) | Self::Wasm(Wasm { results, .. }) => {
                results.keys().map(String::as_str).collect()
            }
            Self::Proxy(_) => vec![FAILURE_CODE, TIMEOUT, UNAVAILABLE],
        }
    }

    /// With no result it ends the pipeline, where other steps go on to the next.
    pub fn answers(&self) -> bool {
        matches!(self, Self::Respond(_) | Self::Proxy(_))
    }

    /// The request headers in which it tells later steps and the service what it has verified.
    pub fn verified_headers(&self) -> Vec<&String> {
        match self {
            Self::Validate(checks) => checks
                .jwt
                .iter()
                .flat_map(|jwt| jwt.claims.keys())
                .collect(),
            Self::Authorize(authorize) => authorize.copy_headers.iter().collect(),
            _ => Vec::new(),
        }
    }

    pub fn services(&self) -> Vec<&ServiceName> {
        match self {
            Self::Authorize(authorize) => vec![&authorize.service],
            Self::Proxy(proxy) => {
                let candidates = proxy.candidates.iter().map(|candidate| &candidate.service);
                candidates
                    .chain([&proxy.service])
                    .chain(proxy.mirror.iter().map(|(service, _)| service))
                    .collect()
            }
            _ => Vec::new(),
        }
    }
}

/// All that is set must pass, in this order.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Validate {
    pub headers: Fields,
    pub jwt: Option<Jwt>,
    pub basic_auth: Option<BasicAuth>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Jwt {
    pub keys: JwtKeys,
    pub issuer: Option<String>,
    pub audiences: Vec<String>,
    /// Where the token is, if not in `Authorization`.
    pub cookie: Option<String>,
    /// From a header's name to the claim that is put in it.
    pub claims: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum JwtKeys {
    Secret(Content),
    Jwks(PathBuf),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BasicAuth {
    /// Lines of `user:password`.
    pub users: Content,
    pub realm: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RateLimit {
    pub requests: u32,
    pub per: Duration,
    pub by: Option<LimitBy>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum LimitBy {
    Address,
    Header(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Access {
    /// Unless it is empty, a request must match one.
    pub allow: Vec<AccessRule>,
    pub deny: Vec<AccessRule>,
}

/// All that is set must match, and something is.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct AccessRule {
    pub from: Vec<IpNet>,
    pub path: Option<Pattern>,
    pub query: Fields,
    pub headers: Fields,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Authorize {
    pub service: ServiceName,
    pub path: String,
    /// The question is put to OPA's data API, rather than as a bare GET.
    pub opa: bool,
    pub timeout: Duration,
    /// The authorizer's headers that are put on the request.
    pub copy_headers: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Cors {
    pub origins: Pattern,
    pub methods: Vec<String>,
    pub headers: Vec<String>,
    pub expose: Vec<String>,
    pub credentials: bool,
    pub max_age: Option<Duration>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HeaderEdits {
    pub request: Edits,
    pub response: Edits,
}

/// Applied in this order.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Edits {
    pub remove: Vec<String>,
    pub set: BTreeMap<String, Secret>,
    pub add: BTreeMap<String, Secret>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Response {
    pub status: u16,
    pub headers: BTreeMap<String, String>,
    pub body: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ProxyStep {
    pub service: ServiceName,
    pub candidates: Vec<ProxyCandidate>,
    pub mirror: Option<(ServiceName, Weight)>,
    /// These two replace the service's own.
    pub timeout: Option<Duration>,
    pub retry: Option<Retry>,
    /// Inclusive ranges.
    pub failure_codes: BTreeSet<(u16, u16)>,
    /// A jump to another `proxy` is taken by any request, and not only an idempotent one.
    pub resend: bool,
}

/// It has either headers or a share.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProxyCandidate {
    pub service: ServiceName,
    pub headers: Fields,
    pub share: Option<Weight>,
}
