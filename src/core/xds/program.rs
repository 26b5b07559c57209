//! A pipeline as Envoy runs it.
//!
//! A request carries a label. It passes the stages in order, and each that has its label runs a
//! filter and then sets the next label. What the label is at the end picks an [`Exit`](super::Exit).
//! Any slip leaves a label that no exit has.

use std::collections::{BTreeMap, BTreeSet};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{ConfigVersion, InternalRouteKey, Part, TableId};
use crate::{
    base::Secret,
    manifest::{Authorize, HeaderEdits, Pattern, RateLimit},
};

/// A digest of all that a program does, so that an edited pipeline runs beside its old self until
/// the routes have moved.
pub type FilterChainId = String;
pub type Label = String;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PipelinesFile {
    #[serde(rename = "serial")]
    pub config_version: ConfigVersion,
    #[serde(rename = "programs")]
    pub filter_chains: BTreeMap<FilterChainId, Part<FilterChain>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FilterChain {
    /// It is a gateway's `before`, whose stages stand ahead of all others.
    pub is_before: bool,
    pub stages: Vec<Stage>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stage {
    pub label: Label,
    pub filter: Option<Filter>,
    /// The first that holds gives the next label.
    pub branches: Vec<(Test, Next)>,
    pub otherwise: Next,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Next {
    To(Label),
    /// From the end of `before` to what the rule has after it.
    Onward,
    Fail,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Test {
    All(Vec<Test>),
    Any(Vec<Test>),
    Not(Box<Test>),
    Header(String, Pattern),
    Query(String, Pattern),
    /// Needs [`Filter::NotePath`].
    Path(Pattern),
    Client(Vec<IpNet>),
    /// This stage's script has run to its end, and given this result.
    Said(String),
    /// This stage's [`Filter::Jwt`] has verified a token.
    Verified,
}

/// None of these refuses a request. Each leaves evidence for the stage's tests.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Filter {
    NotePath,
    ThrowDice,
    /// Removes these request headers, also where they have `_` for `-`.
    Forget(BTreeSet<String>),
    Jwt {
        jwks: Secret,
        issuer: Option<String>,
        audiences: Vec<String>,
        cookie: Option<String>,
        claims: BTreeMap<String, String>,
    },
    /// Puts the stage's label in [`LIMITED_HEADER`] when the bucket is empty.
    Limit(RateLimit),
    Ask {
        relay: InternalRouteKey,
        table: TableId,
        question: Authorize,
    },
    Edit(HeaderEdits),
    /// Lets the request's origin read the answer.
    AllowOrigin,
    Lua(Secret),
    Wasm {
        module: Secret,
        config: Secret,
    },
}

pub const LIMITED_HEADER: &str = "x-cutover-limited";
pub const RESULT_HEADER: &str = "x-cutover-result";
