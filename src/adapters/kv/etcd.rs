//! etcd 3.4 and later, through its JSON gateway.

use std::time::Duration;

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use reqwest::{Client, RequestBuilder, StatusCode, Url};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::{
    sync::Mutex,
    time::{sleep, timeout},
};

use super::{
    Entry, Error, Lease, Listing, StoreUrl, Version, Write,
    follow::Mirror,
    transport::{Answer, Attempt, PATIENCE, Transport, from_base64},
    url::Secret,
};

/// A watch is begun afresh about this often, in case its connection has died in silence.
const WATCH_LIFE: Duration = Duration::from_secs(120);
const GARBLED: Error = Error::Garbled("etcd's JSON gateway");

pub struct Etcd {
    transport: Transport,
    login: Option<(String, Secret)>,
    token: Mutex<Option<String>>,
}

/// The gateway writes 64-bit numbers as text, and leaves out zeros.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(try_from = "String")]
struct Number(u64);

impl TryFrom<String> for Number {
    type Error = std::num::ParseIntError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse().map(Self)
    }
}

/// Required of every answer, so that a stray `{}` is not taken for an empty store.
#[derive(Deserialize)]
struct Header {
    #[serde(default)]
    revision: Number,
}

#[derive(Deserialize)]
struct Range {
    header: Header,
    #[serde(default)]
    kvs: Vec<Pair>,
}

#[derive(Deserialize)]
struct Pair {
    #[serde(deserialize_with = "from_base64")]
    key: Bytes,
    #[serde(default, deserialize_with = "from_base64")]
    value: Bytes,
    mod_revision: Number,
}

impl Pair {
    fn under(self, prefix: &str) -> (String, Entry) {
        let key =
            String::from_utf8_lossy(self.key.get(prefix.len()..).unwrap_or_default()).into_owned();
        (
            key,
            Entry {
                value: self.value,
                version: Version(self.mod_revision.0),
            },
        )
    }
}

#[derive(Deserialize)]
struct Watched {
    #[serde(default)]
    canceled: bool,
    #[serde(default)]
    cancel_reason: String,
    #[serde(default)]
    events: Vec<Event>,
}

#[derive(Deserialize)]
struct Event {
    #[serde(default, rename = "type")]
    kind: String,
    kv: Pair,
}

impl Etcd {
    pub fn new(url: &StoreUrl) -> Self {
        let login = url.user.clone().zip(url.secret.clone());
        Self {
            transport: Transport::new(url),
            login,
            token: Mutex::default(),
        }
    }

    pub async fn get(&self, key: &str) -> Result<Option<Entry>, Error> {
        let mut range: Range = self.call("kv/range", json!({ "key": encode(key) })).await?;
        Ok(range.kvs.pop().map(|pair| pair.under(key).1))
    }

    /// With the store's revision.
    pub async fn list(&self, prefix: &str) -> Result<(Listing, u64), Error> {
        let range: Range = self.call("kv/range", span(prefix)).await?;
        Ok((
            range
                .kvs
                .into_iter()
                .map(|pair| pair.under(prefix))
                .collect(),
            range.header.revision.0,
        ))
    }

    pub async fn commit(
        &self,
        expected: &[(String, Version)],
        writes: &[Write],
    ) -> Result<bool, Error> {
        let compare = expected.iter().map(|(key, version)| {
            json!({ "key": encode(key), "target": "MOD", "result": "EQUAL", "mod_revision": version.0.to_string() })
        });
        let success = writes.iter().map(|write| match write {
            Write::Put(key, value) => {
                json!({ "request_put": { "key": encode(key), "value": encode(value) } })
            }
            Write::Hold(key, value, Lease(id)) => {
                json!({ "request_put": { "key": encode(key), "value": encode(value), "lease": id } })
            }
            Write::Delete(key) => json!({ "request_delete_range": { "key": encode(key) } }),
            Write::DeleteUnder(prefix) => json!({ "request_delete_range": span(prefix) }),
        });
        let body =
            json!({ "compare": Value::from_iter(compare), "success": Value::from_iter(success) });
        let answer: Value = self.call("kv/txn", body).await?;
        answer
            .get("header")
            .map(|_| answer["succeeded"] == true)
            .ok_or(GARBLED)
    }

    pub async fn grant(&self, ttl: Duration) -> Result<Lease, Error> {
        let answer: Value = self
            .call("lease/grant", json!({ "TTL": ttl.as_secs() }))
            .await?;
        answer["ID"]
            .as_str()
            .map(|id| Lease(id.to_owned()))
            .ok_or(GARBLED)
    }

    pub async fn renew(&self, Lease(id): &Lease) -> Result<bool, Error> {
        let answer: Value = self.call("lease/keepalive", json!({ "ID": id })).await?;
        answer
            .get("result")
            .map(|result| result.get("TTL").is_some())
            .ok_or(GARBLED)
    }

    pub async fn revoke(&self, Lease(id): &Lease) -> Result<(), Error> {
        self.call::<Value>("lease/revoke", json!({ "ID": id }))
            .await
            .map(drop)
    }

    /// Lists, and then applies changes until the watch breaks, is compacted or grows old. Only a
    /// failure that the next listing would not show is an error.
    pub async fn watch(&self, prefix: &str, mirror: &Mirror) -> Result<(), Error> {
        let (listing, revision) = self.list(prefix).await?;
        mirror.replace(listing);
        let attempt = self.transport.attempt()?;
        tokio::select! {
            ended = self.stream(&attempt, prefix, revision + 1, mirror) => ended,
            () = attempt.is_given_up() => Ok(()),
            () = sleep(WATCH_LIFE.mul_f64(0.5 + fastrand::f64())) => Ok(()),
        }
    }

    async fn stream(
        &self,
        attempt: &Attempt<'_>,
        prefix: &str,
        from: u64,
        mirror: &Mirror,
    ) -> Result<(), Error> {
        let mut create = span(prefix);
        create["start_revision"] = from.to_string().into();
        let (body, token) = (json!({ "create_request": create }), self.token().await?);
        let opening =
            attempt.send(|client, base| request(client, base, "watch", &body, token.as_deref()));
        let mut response = timeout(PATIENCE, opening)
            .await
            .map_err(|_| attempt.unreachable("it did not open a watch".into()))??;
        if !response.status().is_success() {
            return Err(attempt.unavailable(message(&attempt.read(response).await?)));
        }
        let mut buffer = Vec::new();
        while let Ok(true) = attempt.read_more(&mut response, &mut buffer).await {
            while let Some(end) = buffer.iter().position(|byte| *byte == b'\n') {
                #[derive(Deserialize)]
                struct Line {
                    result: Option<Watched>,
                }
                let line: Line = serde_json::from_slice(&buffer[..end]).map_err(|_| GARBLED)?;
                buffer.drain(..=end);
                match line.result {
                    Some(Watched { cancel_reason, .. }) if cancel_reason.contains("denied") => {
                        return Err(Error::Denied(cancel_reason));
                    }
                    Some(Watched { canceled: true, .. }) | None => return Ok(()),
                    Some(Watched { events, .. }) if events.is_empty() => {}
                    Some(Watched { events, .. }) => mirror.edit(|listing| {
                        for Event { kind, kv } in events {
                            let (key, entry) = kv.under(prefix);
                            if kind == "DELETE" {
                                listing.remove(&key)
                            } else {
                                listing.insert(key, entry)
                            };
                        }
                    }),
                }
            }
        }
        Ok(())
    }

    /// Logs in again once if the token has expired, or the member does not know it.
    async fn call<T: DeserializeOwned>(&self, path: &str, body: Value) -> Result<T, Error> {
        let token = self.token().await?;
        match self.post(path, &body, token.as_deref()).await {
            Err(Error::Denied(reason))
                if token.is_some() && !reason.contains("permission denied") =>
            {
                self.token
                    .lock()
                    .await
                    .take_if(|current| Some(&*current) == token.as_ref());
                self.post(path, &body, self.token().await?.as_deref()).await
            }
            answer => answer,
        }
    }

    async fn token(&self) -> Result<Option<String>, Error> {
        let Some((name, password)) = &self.login else {
            return Ok(None);
        };
        let mut token = self.token.lock().await;
        if token.is_none() {
            let body = json!({ "name": name, "password": password.read()? });
            let answer: Value = self.post("auth/authenticate", &body, None).await?;
            *token = Some(answer["token"].as_str().ok_or(GARBLED)?.to_owned());
        }
        Ok(token.clone())
    }

    async fn post<T: DeserializeOwned>(
        &self,
        path: &str,
        body: &Value,
        token: Option<&str>,
    ) -> Result<T, Error> {
        let is_unavailable = |answer: &Answer| {
            let is_down =
                answer.status.is_server_error() || answer.status == StatusCode::REQUEST_TIMEOUT;
            is_down
                .then(|| message(answer))
                .filter(|message| !is_denial(message))
        };
        let build = |client: &Client, base| request(client, base, path, body, token);
        let answer = self.transport.call(PATIENCE, build, is_unavailable).await?;
        if answer.status.is_success() {
            return serde_json::from_slice(&answer.body).map_err(|_| GARBLED);
        }
        Err(match message(&answer) {
            message if is_denial(&message) => Error::Denied(message),
            message if message.contains("CommonName") => Error::Denied(
                "with authentication on, etcd's gateway takes only a client certificate that has no common name; \
                 use one, with user= and passwordFile="
                    .into(),
            ),
            message if message.contains("page not found") => {
                Error::Refused("it has no JSON gateway; start etcd with --enable-grpc-gateway".into())
            }
            message => Error::Refused(message),
        })
    }
}

fn request(
    client: &Client,
    mut url: Url,
    path: &str,
    body: &Value,
    token: Option<&str>,
) -> RequestBuilder {
    url.set_path(&format!("/v3/{path}"));
    // A member that is cut off from the leader then fails at once, and ends its watches.
    let request = client
        .post(url)
        .header("grpc-metadata-hasleader", "true")
        .json(body);
    token.into_iter().fold(request, |request, token| {
        request.header("authorization", token)
    })
}

fn message(answer: &Answer) -> String {
    let body: Value = serde_json::from_slice(&answer.body).unwrap_or_default();
    let message = body["message"]
        .as_str()
        .or(body["error"]["message"].as_str());
    message.map_or_else(|| answer.excerpt(), str::to_owned)
}

/// The status codes of these differ between versions.
fn is_denial(message: &str) -> bool {
    [
        "permission denied",
        "auth token",
        "authentication failed",
        "user name is empty",
        "revision of auth store",
        "revision in header is old",
    ]
    .iter()
    .any(|words| message.contains(words))
}

fn encode(bytes: impl AsRef<[u8]>) -> String {
    BASE64_STANDARD.encode(bytes)
}

/// The range of all keys that start with `prefix`. No byte of UTF-8 is 0xff, so the last can be raised.
fn span(prefix: &str) -> Value {
    let mut end = prefix.as_bytes().to_vec();
    match end.last_mut() {
        Some(last) => *last += 1,
        None => return json!({ "key": encode([0]), "range_end": encode([0]) }),
    }
    json!({ "key": encode(prefix), "range_end": encode(end) })
}
