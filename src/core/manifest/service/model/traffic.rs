//! A service's validated settings for health checks and for the requests that Envoy sends to it.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{base::Secret, manifest::values};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Health {
    /// With a path 2xx passes; with none, any answer to `/` below 500.
    pub path: Option<String>,
    /// The first of `hosts` that is no wildcard, unless set.
    pub host: Option<String>,
    pub headers: BTreeMap<String, Secret>,
    /// Inclusive ranges that pass, in place of the rule under `path`.
    pub status: Vec<(u16, u16)>,
    /// The name asked for in a gRPC health check; empty for the server as a whole.
    pub grpc_service: String,
    pub interval: Duration,
    pub timeout: Duration,
    pub successes: u32,
    pub failures: u32,
    pub start_timeout: Duration,
}

impl Health {
    /// Whether an answer that passes one passes the other.
    pub fn is_same_probe_as(&self, other: &Self) -> bool {
        let Self {
            path,
            host,
            headers,
            status,
            grpc_service,
            interval: _,
            timeout: _,
            successes: _,
            failures: _,
            start_timeout: _,
        } = self;
        (path, host, headers, status, grpc_service)
            == (
                &other.path,
                &other.host,
                &other.headers,
                &other.status,
                &other.grpc_service,
            )
    }
}

impl Default for Health {
    fn default() -> Self {
        Self {
            path: None,
            host: None,
            headers: BTreeMap::new(),
            status: Vec::new(),
            grpc_service: String::new(),
            interval: Duration::from_secs(1),
            timeout: Duration::from_secs(2),
            successes: 3,
            failures: 3,
            start_timeout: Duration::from_secs(60),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct VersionHeader {
    /// Lower case, and a header that Envoy lets a route set.
    pub name: String,
    /// Direct peers that may pick a version. With none: loopback, without `X-Forwarded-For`.
    pub from: Vec<IpNet>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Sticky {
    Header(String),
    Cookie(String),
    SourceIp,
}

/// A request that never reached an instance is always safe to send again; an idempotent one is
/// also sent again after a reset, or after an answer in `on`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Retry {
    /// Tries after the first, up to [`Retry::MOST_ATTEMPTS`].
    pub attempts: u32,
    pub on: BTreeSet<u16>,
    pub per_try_timeout: Option<Duration>,
}

impl Retry {
    pub const MOST_ATTEMPTS: u32 = 5;
}

impl Default for Retry {
    fn default() -> Self {
        Self {
            attempts: 3,
            on: BTreeSet::new(),
            per_try_timeout: None,
        }
    }
}

/// Limits for each revision, beyond which Envoy answers 503 at once. There are none unless set.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CircuitBreaker {
    pub max_requests: Option<u32>,
    pub max_pending: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Upstream {
    pub connect_timeout: Duration,
    /// Envoy must close an idle connection before the application does.
    pub idle_timeout: Duration,
    /// For each revision; further requests wait.
    pub max_connections: Option<u32>,
    /// `keepAlive: false` is 1.
    pub max_requests_per_connection: Option<u32>,
}

impl Default for Upstream {
    fn default() -> Self {
        Self {
            connect_timeout: Duration::from_secs(1),
            idle_timeout: Duration::from_millis(500),
            max_connections: None,
            max_requests_per_connection: None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Maintenance {
    /// From 200 to 599.
    pub status: u16,
    /// At most [`Maintenance::MAX_BODY_SIZE`] bytes.
    pub body: String,
}

impl Maintenance {
    pub const MAX_BODY_SIZE: usize = values::MAX_BODY_SIZE;
}
