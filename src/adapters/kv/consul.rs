//! Consul's keys, sessions and blocking queries.

use std::{sync::Arc, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use reqwest::{Client, Method, StatusCode, Url};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep_until};

use super::{
    Entry, Error, Lease, Listing, StoreUrl, Version, Write,
    follow::Mirror,
    transport::{Answer, PATIENCE, Transport, from_base64},
    url::Secret,
};

const BLOCK_FOR: Duration = Duration::from_secs(120);
/// Consul answers every change with the whole result. A query therefore rests in proportion to its
/// last answer, which bounds its traffic however many keys there are and however often they change.
const BYTES_PER_SECOND: f64 = 128.0 * 1024.0;
const SHORTEST_REST: Duration = Duration::from_millis(20);
const SHORTEST_SESSION: Duration = Duration::from_secs(10);
const GARBLED: Error = Error::Garbled("Consul");

/// Clones share their connections.
#[derive(Clone)]
pub struct Consul {
    transport: Arc<Transport>,
    token: Option<Secret>,
    datacenter: Option<String>,
}

/// A blocking query, asked again and again.
pub struct Query {
    consul: Consul,
    path: String,
    parameters: Vec<(&'static str, String)>,
    index: u64,
    rests_until: Instant,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Pair {
    key: String,
    #[serde(default, deserialize_with = "from_base64")]
    value: Bytes,
    modify_index: u64,
}

impl Query {
    /// The first call, and the first after an error, answer at once. The others answer when the
    /// result may have changed. `None` is Consul's 404. Pause after an error, as with a `Backoff`.
    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>, Error> {
        sleep_until(self.rests_until).await;
        let index = std::mem::take(&mut self.index);
        let answer = tokio::select! {
            answer = self.ask(index) => answer?,
            // Another request has failed, so this one's connection may be dead.
            () = async { if let Ok(attempt) = self.consul.transport.attempt() { attempt.is_given_up().await } }, if index > 0 => {
                self.ask(0).await?
            }
        };
        let result = found(&answer)?;
        // An index that has gone backwards, as after a restore, must not be waited on.
        self.index = index_of(&answer)
            .filter(|new| *new >= index)
            .map_or(0, |new| new.max(1));
        let rest = Duration::from_secs_f64(answer.body.len() as f64 / BYTES_PER_SECOND);
        self.rests_until = Instant::now() + rest.max(SHORTEST_REST);
        Ok(result)
    }

    async fn ask(&self, index: u64) -> Result<Answer, Error> {
        let (mut parameters, mut patience) = (self.parameters.clone(), PATIENCE);
        if index > 0 {
            parameters.extend([
                ("index", index.to_string()),
                ("wait", format!("{}s", BLOCK_FOR.as_secs())),
            ]);
            // Consul adds up to a sixteenth.
            patience += BLOCK_FOR + BLOCK_FOR / 16;
        }
        self.consul
            .call(Method::GET, &self.path, &parameters, None, patience)
            .await
    }
}

impl Consul {
    pub fn new(url: &StoreUrl) -> Self {
        let (token, datacenter) = (url.secret.clone(), url.datacenter.clone());
        Self {
            transport: Arc::new(Transport::new(url)),
            token,
            datacenter,
        }
    }

    /// `path` follows `/v1/`, as in `health/service/web`, and is escaped here.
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
            rests_until: Instant::now(),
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
        self.next_listing(prefix, &mut self.keys(prefix)).await
    }

    pub(super) async fn watch(&self, prefix: &str, mirror: &Mirror) -> Result<(), Error> {
        let mut query = self.keys(prefix);
        loop {
            mirror.replace(self.next_listing(prefix, &mut query).await?);
        }
    }

    fn keys(&self, prefix: &str) -> Query {
        self.query(
            &format!("kv/{prefix}"),
            &[("recurse", ""), ("consistent", "")],
        )
    }

    async fn next_listing(&self, prefix: &str, query: &mut Query) -> Result<Listing, Error> {
        let pairs: Vec<Pair> = query.next().await?.unwrap_or_default();
        if pairs.is_empty() && !prefix.is_empty() {
            // A listing leaves out what the token may not read. Only the read of one key is refused.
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
                Write::Hold(key, value, Lease(id)) => operations.extend([
                    json!({ "Verb": "delete", "Key": key }),
                    json!({ "Verb": "lock", "Key": key, "Value": encode(value), "Session": id }),
                ]),
                Write::Delete(key) => operations.push(json!({ "Verb": "delete", "Key": key })),
                Write::DeleteUnder(prefix) => {
                    operations.push(json!({ "Verb": "delete-tree", "Key": prefix }))
                }
            }
        }
        let body = operations
            .into_iter()
            .map(|operation| json!({ "KV": operation }))
            .collect();
        let answer = self.put("txn", Some(body)).await?;
        if answer.status != StatusCode::CONFLICT {
            return parse::<Value>(&answer)?
                .get("Results")
                .map(|_| true)
                .ok_or(GARBLED);
        }
        let body: Value = serde_json::from_slice(&answer.body).map_err(|_| GARBLED)?;
        let error = &body["Errors"][0];
        let what = error["What"].as_str().ok_or(GARBLED)?.to_owned();
        match error["OpIndex"].as_u64() {
            _ if what.contains("Permission denied") => Err(Error::Denied(what)),
            Some(index) if index < expected.len() as u64 => Ok(false),
            _ => Err(Error::Refused(what)),
        }
    }

    pub(super) async fn grant(&self, ttl: Duration) -> Result<Lease, Error> {
        // With no checks, the session depends on its renewals alone, and not on an agent's health.
        let mut body = json!({
            "Name": "cutover", "Behavior": "delete", "LockDelay": "0s", "Checks": [], "NodeChecks": [],
            "TTL": format!("{}s", ttl.max(SHORTEST_SESSION).as_secs()),
        });
        let mut answer = self.put("session/create", Some(body.clone())).await?;
        if self.datacenter.is_some() && answer.excerpt().contains(UNKNOWN_NODE) {
            // A session belongs to a node of its own datacenter, which the agent is not.
            let servers: Option<Value> = self.query("catalog/service/consul", &[]).next().await?;
            body["Node"] = servers.unwrap_or_default()[0]["Node"].clone();
            answer = self.put("session/create", Some(body)).await?;
        }
        parse::<Value>(&answer)?["ID"]
            .as_str()
            .map(|id| Lease(id.to_owned()))
            .ok_or(GARBLED)
    }

    pub(super) async fn renew(&self, Lease(id): &Lease) -> Result<bool, Error> {
        let answer = self.put(&format!("session/renew/{id}"), None).await?;
        if answer.status == StatusCode::NOT_FOUND {
            Ok(false)
        } else {
            parse::<Value>(&answer).map(|_| true)
        }
    }

    pub(super) async fn revoke(&self, Lease(id): &Lease) -> Result<(), Error> {
        parse::<Value>(&self.put(&format!("session/destroy/{id}"), None).await?).map(drop)
    }

    async fn put(&self, path: &str, body: Option<Value>) -> Result<Answer, Error> {
        self.call(Method::PUT, path, &[], body, PATIENCE).await
    }

    async fn call(
        &self,
        method: Method,
        path: &str,
        parameters: &[(&str, String)],
        body: Option<Value>,
        patience: Duration,
    ) -> Result<Answer, Error> {
        let token = self.token.as_ref().map(Secret::read).transpose()?;
        let build = |client: &Client, mut url: Url| {
            if let Ok(mut segments) = url.path_segments_mut() {
                segments.clear().push("v1").extend(path.split('/'));
            }
            url.query_pairs_mut()
                .extend_pairs(parameters)
                .extend_pairs(self.datacenter.iter().map(|name| ("dc", name)));
            let request = client.request(method.clone(), url);
            let request = token.iter().fold(request, |request, token| {
                request.header("x-consul-token", token)
            });
            body.iter()
                .fold(request, |request, body| request.json(body))
        };
        let is_unavailable = |answer: &Answer| {
            let is_down =
                answer.status.is_server_error() || answer.status == StatusCode::TOO_MANY_REQUESTS;
            is_down
                .then(|| answer.excerpt())
                .filter(|reason| !reason.contains(UNKNOWN_NODE))
        };
        self.transport.call(patience, build, is_unavailable).await
    }
}

const UNKNOWN_NODE: &str = "Missing node registration";

fn index_of(answer: &Answer) -> Option<u64> {
    answer
        .headers
        .get("x-consul-index")?
        .to_str()
        .ok()?
        .parse()
        .ok()
}

/// The index tells Consul's own "nothing here" from that of some other server.
fn found<T: DeserializeOwned>(answer: &Answer) -> Result<Option<T>, Error> {
    match (answer.status, index_of(answer)) {
        (StatusCode::NOT_FOUND, Some(_)) => Ok(None),
        (StatusCode::NOT_FOUND | StatusCode::OK, None) => Err(GARBLED),
        _ => parse(answer).map(Some),
    }
}

fn parse<T: DeserializeOwned>(answer: &Answer) -> Result<T, Error> {
    match answer.status {
        StatusCode::OK => serde_json::from_slice(&answer.body).map_err(|_| GARBLED),
        StatusCode::FORBIDDEN | StatusCode::UNAUTHORIZED => Err(Error::Denied(answer.excerpt())),
        _ => Err(Error::Refused(answer.excerpt())),
    }
}

fn listing(prefix: &str, pairs: Vec<Pair>) -> Listing {
    let entry = |Pair {
                     key,
                     value,
                     modify_index,
                 }| {
        Some((
            key.strip_prefix(prefix)?.to_owned(),
            Entry {
                value,
                version: Version(modify_index),
            },
        ))
    };
    pairs.into_iter().filter_map(entry).collect()
}
