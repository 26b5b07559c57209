//! One of Envoy's routes.

use std::collections::BTreeSet;

use serde::Serialize;

use crate::{
    base::VersionName,
    manifest::{Fields, PathMatch, Pattern, Redirect, Response, has_one_spelling, path_literal},
    render::Peers,
};

/// It has one of `fails`, `fixed`, `redirect`, `proxy` and `hop`.
#[derive(Clone, Default, PartialEq, Serialize)]
pub struct RouteView {
    /// Empty for a route that leads to none.
    pub service: String,
    pub path: PathTest,
    pub headers: Vec<HeaderTest>,
    pub peers: Vec<Peers>,
    /// In place of `peers`.
    pub from_loopback: bool,
    /// The label that the request must have.
    pub label: Option<String>,
    pub rewrite: Option<Rewrite>,
    pub body_limit: Option<u64>,
    pub buffer: Option<u64>,
    pub passage: Option<PassageView>,
    /// The gateway's programs that the passage does not run.
    pub unneeded: Vec<String>,
    /// A substitution, whose result goes to the access log.
    pub outcome: Option<String>,
    /// The answers that replace the service's, by the outcome that it would have had.
    pub replacements: Vec<(String, String, Fixed)>,
    pub private_headers: &'static [&'static str],
    pub issues_cookie: Option<String>,
    /// It answers 500.
    pub fails: bool,
    pub fixed: Option<Fixed>,
    pub redirect: Option<Redirect>,
    pub proxy: Option<ProxyView>,
    pub hop: Option<HopView>,
}

#[derive(Clone, PartialEq, Serialize)]
#[serde(rename_all = "camelCase", tag = "test", content = "value")]
pub enum PathTest {
    Prefix(String),
    PathSeparatedPrefix(String),
    Path(String),
    Regex(String),
}

impl From<&PathMatch> for PathTest {
    fn from(test: &PathMatch) -> Self {
        match test {
            PathMatch::Prefix(path) if has_one_spelling(path) => Self::Prefix(path.clone()),
            PathMatch::Under(path) if has_one_spelling(path) => {
                Self::PathSeparatedPrefix(path.clone())
            }
            PathMatch::Exact(path) if has_one_spelling(path) => Self::Path(path.clone()),
            PathMatch::Prefix(path) => Self::Regex(path_literal(path) + Pattern::REST),
            PathMatch::Under(path) => {
                Self::Regex(format!("{}(?:/{})?", path_literal(path), Pattern::REST))
            }
            PathMatch::Exact(path) => Self::Regex(path_literal(path)),
            PathMatch::Regex(pattern) => Self::Regex(pattern.expression().to_owned()),
        }
    }
}

impl Default for PathTest {
    fn default() -> Self {
        Self::Prefix("/".to_owned())
    }
}

#[derive(Clone, PartialEq, Serialize)]
pub struct HeaderTest {
    name: String,
    test: &'static str,
    value: serde_json::Value,
}

impl HeaderTest {
    pub fn new(name: &str, test: &'static str, value: impl ToString) -> Self {
        Self {
            name: name.to_owned(),
            test,
            value: value.to_string().into(),
        }
    }

    pub fn range(name: &str, (start, end): (u32, u32)) -> Self {
        Self {
            value: serde_json::json!({"start": start, "end": end}),
            ..Self::new(name, "range", "")
        }
    }

    pub fn all_of(fields: &Fields) -> impl Iterator<Item = Self> {
        fields
            .iter()
            .map(|(name, pattern)| Self::new(name, "regex", pattern.expression()))
    }
}

#[derive(Clone, PartialEq, Serialize)]
pub struct Rewrite {
    pub regex: String,
    pub substitution: String,
}

#[derive(Clone, PartialEq, Serialize)]
pub struct PassageView {
    pub start: String,
    pub onward: String,
    /// The virtual host that has the exits.
    pub exits: String,
    /// The outcome if a script fails on the answer.
    pub stopped: String,
}

#[derive(Clone, PartialEq, Serialize)]
pub struct Fixed {
    status: u16,
    body: String,
    headers: Vec<(String, String)>,
}

impl Fixed {
    pub fn new(status: u16, body: &str) -> Self {
        Self::from(&Response {
            status,
            body: body.to_owned(),
            headers: [].into(),
        })
    }
}

impl From<&Response> for Fixed {
    fn from(
        Response {
            status,
            headers,
            body,
        }: &Response,
    ) -> Self {
        let mut headers = headers.clone();
        headers
            .entry("content-type".to_owned())
            .or_insert_with(|| content_type(body).to_owned());
        Self {
            status: *status,
            body: body.clone(),
            headers: headers.into_iter().collect(),
        }
    }
}

fn content_type(body: &str) -> &'static str {
    if body.trim_start().starts_with('<') {
        "text/html; charset=utf-8"
    } else if body.trim_start().starts_with('{')
        && serde_json::from_str::<serde::de::IgnoredAny>(body).is_ok()
    {
        "application/json"
    } else {
        "text/plain; charset=utf-8"
    }
}

#[derive(Clone, PartialEq, Serialize)]
pub struct ProxyView {
    pub targets: Vec<TargetView>,
    pub mirrors: Vec<TargetView>,
    /// A mirror to another service.
    pub copy: Option<CopyView>,
    pub version_header: Option<String>,
    pub hash: Option<Hash>,
    pub timeout: String,
    pub retries: u32,
    pub retry_statuses: BTreeSet<u16>,
    pub per_try_timeout: Option<String>,
}

#[derive(Clone, PartialEq, Serialize)]
pub struct TargetView {
    pub cluster: String,
    pub weight: u32,
    pub version: VersionName,
}

#[derive(Clone, PartialEq, Serialize)]
pub struct CopyView {
    pub cluster: String,
    pub relay: String,
    pub weight: u32,
}

/// With neither, the source address.
#[derive(Clone, Default, PartialEq, Serialize)]
pub struct Hash {
    pub header: Option<String>,
    pub cookie: Option<String>,
}

/// To one of the bootstrap's clusters.
#[derive(Clone, PartialEq, Serialize)]
pub struct HopView {
    pub cluster: String,
    pub relay: Option<String>,
    pub again_on: Vec<String>,
}
