//! The client for Consul: its keys, sessions and blocking queries.

use std::{sync::Arc, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use reqwest::{Client, Method, StatusCode, Url};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep_until};

use super::{
    Entry, Error, Lease, Listing, StoreUrl, Version, Write,
    transport::{BufferedResponse, REQUEST_TIMEOUT, Transport, from_base64},
    url::Secret,
    watch::Mirror,
};

const BLOCKING_QUERY_WAIT: Duration = Duration::from_secs(120);
/// Consul responds to every change with the whole result. So after each response, a query waits in
/// proportion to the size of that response. This limits its traffic, however many keys there are
/// and however often they change.
const MAX_QUERY_BYTES_PER_SECOND: f64 = 128.0 * 1024.0;
const MIN_QUERY_INTERVAL: Duration = Duration::from_millis(20);
const MIN_SESSION_TTL: Duration = Duration::from_secs(10);
/// Consul's error for a session on a node that the datacenter does not have.
const UNKNOWN_NODE: &str = "Missing node registration";
const UNEXPECTED_RESPONSE: Error = Error::UnexpectedResponse("Consul");

/// Clones share their connections.
#[derive(Clone)]
pub struct Consul {
    transport: Arc<Transport>,
    token: Option<Secret>,
    datacenter: Option<String>,
}

/// A blocking query, which is repeated to watch for changes.
pub struct Query {
    consul: Consul,
    path: String,
    parameters: Vec<(&'static str, String)>,
    /// Consul's index from the last response. With 0, the next request does not block.
    index: u64,
    next_request_at: Instant,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct KeyValue {
    key: String,
    #[serde(default, deserialize_with = "from_base64")]
    value: Bytes,
    modify_index: u64,
}

impl Query {
    /// Returns the next result, or `None` if Consul responds with 404. The first call returns at
    /// once, and so does the first call after an error. Any other call blocks until the result may
    /// have changed. After an error, the caller should wait with a [`Backoff`](super::Backoff).
    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>, Error> {
        sleep_until(self.next_request_at).await;
        // The index stays 0 if the request fails.
        let index = self.index;
        self.index = 0;
        let response = tokio::select! {
            response = self.request(index) => response?,
            // Another request to this endpoint has failed, so this connection may be dead too.
            () = self.consul.endpoint_abandoned(), if index > 0 => self.request(0).await?,
        };
        let result = parse_optional(&response)?;
        // The index goes backwards after a restore from a backup. Blocking on such an index could
        // miss changes, so the next request then starts from 0.
        self.index = index_of(&response)
            .filter(|new| *new >= index)
            .map_or(0, |new| new.max(1));
        let delay =
            Duration::from_secs_f64(response.body.len() as f64 / MAX_QUERY_BYTES_PER_SECOND);
        self.next_request_at = Instant::now() + delay.max(MIN_QUERY_INTERVAL);
        Ok(result)
    }

    async fn request(&self, index: u64) -> Result<BufferedResponse, Error> {
        let mut parameters = self.parameters.clone();
        let mut time_limit = REQUEST_TIMEOUT;
        if index > 0 {
            parameters.extend([
                ("index", index.to_string()),
                ("wait", format!("{}s", BLOCKING_QUERY_WAIT.as_secs())),
            ]);
            // Consul adds a random extra wait of up to a sixteenth.
            time_limit += BLOCKING_QUERY_WAIT + BLOCKING_QUERY_WAIT / 16;
        }
        self.consul
            .call(Method::GET, &self.path, &parameters, None, time_limit)
            .await
    }
}

impl Consul {
    pub fn new(url: &StoreUrl) -> Self {
        Self {
            transport: Arc::new(Transport::new(url)),
            token: url.secret.clone(),
            datacenter: url.datacenter.clone(),
        }
    }

    /// Prepares a query. `path` is the part after `/v1/`, such as `health/service/web`, and must
    /// not be escaped yet.
    pub fn query(&self, path: &str, parameters: &[(&'static str, &str)]) -> Query {
        let parameters = parameters
            .iter()
            .map(|(name, value)| (*name, (*value).to_owned()))
            .collect();
        Query {
            consul: self.clone(),
            path: path.to_owned(),
            parameters,
            index: 0,
            next_request_at: Instant::now(),
        }
    }

    pub(super) async fn get(&self, key: &str) -> Result<Option<Entry>, Error> {
        let pairs = self
            .query(&format!("kv/{key}"), &[("consistent", "")])
            .next()
            .await?;
        Ok(listing(key, pairs.unwrap_or_default()).remove(""))
    }

    pub(super) async fn list(&self, prefix: &str) -> Result<Listing, Error> {
        self.next_listing(prefix, &mut self.prefix_query(prefix))
            .await
    }

    pub(super) async fn watch(&self, prefix: &str, mirror: &Mirror) -> Result<(), Error> {
        let mut query = self.prefix_query(prefix);
        loop {
            mirror.replace(self.next_listing(prefix, &mut query).await?);
        }
    }

    fn prefix_query(&self, prefix: &str) -> Query {
        self.query(
            &format!("kv/{prefix}"),
            &[("recurse", ""), ("consistent", "")],
        )
    }

    async fn next_listing(&self, prefix: &str, query: &mut Query) -> Result<Listing, Error> {
        let pairs: Vec<KeyValue> = query.next().await?.unwrap_or_default();
        if pairs.is_empty() && !prefix.is_empty() {
            // A listing silently leaves out the keys that the token may not read, so an empty one
            // may mean that access is denied. Reading a single key returns an error in that case.
            self.get(prefix).await?;
        }
        Ok(listing(prefix, pairs))
    }

    pub(super) async fn commit(
        &self,
        expected: &[(String, Version)],
        writes: &[Write],
    ) -> Result<bool, Error> {
        let mut operations = Vec::new();
        for (key, Version(index)) in expected {
            let verb = if *index == 0 {
                "check-not-exists"
            } else {
                "check-index"
            };
            operations.push(json!({ "Verb": verb, "Key": key, "Index": index }));
        }
        for write in writes {
            let encode = |value| BASE64_STANDARD.encode(value);
            match write {
                Write::Put(key, value) => {
                    operations.push(json!({ "Verb": "set", "Key": key, "Value": encode(value) }))
                }
                Write::PutWithLease(key, value, Lease(id)) => operations.extend([
                    json!({ "Verb": "delete", "Key": key }),
                    json!({ "Verb": "lock", "Key": key, "Value": encode(value), "Session": id }),
                ]),
                Write::Delete(key) => operations.push(json!({ "Verb": "delete", "Key": key })),
                Write::DeletePrefix(prefix) => {
                    operations.push(json!({ "Verb": "delete-tree", "Key": prefix }))
                }
            }
        }
        let body = operations
            .into_iter()
            .map(|operation| json!({ "KV": operation }))
            .collect();
        let response = self.put("txn", Some(body)).await?;
        if response.status != StatusCode::CONFLICT {
            return parse::<Value>(&response)?
                .get("Results")
                .map(|_| true)
                .ok_or(UNEXPECTED_RESPONSE);
        }
        let body: Value =
            serde_json::from_slice(&response.body).map_err(|_| UNEXPECTED_RESPONSE)?;
        let error = &body["Errors"][0];
        let what = error["What"]
            .as_str()
            .ok_or(UNEXPECTED_RESPONSE)?
            .to_owned();
        match error["OpIndex"].as_u64() {
            _ if what.contains("Permission denied") => Err(Error::Denied(what)),
            Some(index) if index < expected.len() as u64 => Ok(false),
            _ => Err(Error::Refused(what)),
        }
    }

    pub(super) async fn grant(&self, ttl: Duration) -> Result<Lease, Error> {
        // Without checks, the session depends only on being renewed, and not on the health of a
        // Consul agent.
        let mut body = json!({
            "Name": "cutover", "Behavior": "delete", "LockDelay": "0s", "Checks": [], "NodeChecks": [],
            "TTL": format!("{}s", ttl.max(MIN_SESSION_TTL).as_secs()),
        });
        let mut response = self.put("session/create", Some(body.clone())).await?;
        if self.datacenter.is_some() && response.excerpt().contains(UNKNOWN_NODE) {
            // A session must belong to a node in its own datacenter, and the local agent is in
            // another one. Use one of that datacenter's servers instead.
            let servers: Option<Value> = self.query("catalog/service/consul", &[]).next().await?;
            body["Node"] = servers.unwrap_or_default()[0]["Node"].clone();
            response = self.put("session/create", Some(body)).await?;
        }
        parse::<Value>(&response)?["ID"]
            .as_str()
            .map(|id| Lease(id.to_owned()))
            .ok_or(UNEXPECTED_RESPONSE)
    }

    pub(super) async fn renew(&self, Lease(id): &Lease) -> Result<bool, Error> {
        let response = self.put(&format!("session/renew/{id}"), None).await?;
        if response.status == StatusCode::NOT_FOUND {
            Ok(false)
        } else {
            parse::<Value>(&response).map(|_| true)
        }
    }

    pub(super) async fn revoke(&self, Lease(id): &Lease) -> Result<(), Error> {
        parse::<Value>(&self.put(&format!("session/destroy/{id}"), None).await?).map(drop)
    }

    /// Returns once a request to the endpoint that is now in use has failed.
    async fn endpoint_abandoned(&self) {
        if let Ok(attempt) = self.transport.attempt() {
            attempt.abandoned().await;
        }
    }

    async fn put(&self, path: &str, body: Option<Value>) -> Result<BufferedResponse, Error> {
        self.call(Method::PUT, path, &[], body, REQUEST_TIMEOUT)
            .await
    }

    async fn call(
        &self,
        method: Method,
        path: &str,
        parameters: &[(&str, String)],
        body: Option<Value>,
        time_limit: Duration,
    ) -> Result<BufferedResponse, Error> {
        let token = self.token.as_ref().map(Secret::read).transpose()?;
        let build = |client: &Client, mut url: Url| {
            if let Ok(mut segments) = url.path_segments_mut() {
                segments.clear().push("v1").extend(path.split('/'));
            }
            url.query_pairs_mut()
                .extend_pairs(parameters)
                .extend_pairs(self.datacenter.iter().map(|name| ("dc", name)));
            let mut request = client.request(method.clone(), url);
            if let Some(token) = &token {
                request = request.header("x-consul-token", token);
            }
            if let Some(body) = &body {
                request = request.json(body);
            }
            request
        };
        let unavailable_reason = |response: &BufferedResponse| {
            let is_down = response.status.is_server_error()
                || response.status == StatusCode::TOO_MANY_REQUESTS;
            is_down
                .then(|| response.excerpt())
                .filter(|reason| !reason.contains(UNKNOWN_NODE))
        };
        self.transport
            .call(time_limit, build, unavailable_reason)
            .await
    }
}

fn index_of(response: &BufferedResponse) -> Option<u64> {
    response
        .headers
        .get("x-consul-index")?
        .to_str()
        .ok()?
        .parse()
        .ok()
}

/// Returns `None` for a 404. Only Consul sends the index header, so a response without it comes
/// from some other server, and must not be taken to mean that a key is absent.
fn parse_optional<T: DeserializeOwned>(response: &BufferedResponse) -> Result<Option<T>, Error> {
    match (response.status, index_of(response)) {
        (StatusCode::NOT_FOUND, Some(_)) => Ok(None),
        (StatusCode::NOT_FOUND | StatusCode::OK, None) => Err(UNEXPECTED_RESPONSE),
        _ => parse(response).map(Some),
    }
}

fn parse<T: DeserializeOwned>(response: &BufferedResponse) -> Result<T, Error> {
    match response.status {
        StatusCode::OK => serde_json::from_slice(&response.body).map_err(|_| UNEXPECTED_RESPONSE),
        StatusCode::FORBIDDEN | StatusCode::UNAUTHORIZED => Err(Error::Denied(response.excerpt())),
        _ => Err(Error::Refused(response.excerpt())),
    }
}

fn listing(prefix: &str, pairs: Vec<KeyValue>) -> Listing {
    let mut listing = Listing::new();
    for pair in pairs {
        if let Some(key) = pair.key.strip_prefix(prefix) {
            let entry = Entry {
                value: pair.value,
                version: Version(pair.modify_index),
            };
            listing.insert(key.to_owned(), entry);
        }
    }
    listing
}
