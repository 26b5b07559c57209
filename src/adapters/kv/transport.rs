//! HTTP to whichever of a store's endpoints answers.

use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use reqwest::{
    Certificate, Client, Identity, RequestBuilder, Response, StatusCode, Url, header::HeaderMap,
    redirect,
};
use tokio::{sync::watch, time::timeout};

use super::{
    Error, StoreUrl,
    url::{Tls, read},
};
use crate::adapters::os::errors::root_cause;

/// For one request to one endpoint.
pub const PATIENCE: Duration = Duration::from_secs(5);
const CONNECT_PATIENCE: Duration = Duration::from_secs(3);
const LARGEST_ANSWER: usize = 64 << 20;

pub struct Transport {
    endpoints: Vec<String>,
    tls: Option<Tls>,
    /// Made again after a failure, which drops dead connections and reads renewed certificates.
    client: Mutex<Option<Client>>,
    /// Counts the failures, and so names the endpoint in use.
    turn: watch::Sender<usize>,
}

pub struct Answer {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Answer {
    pub fn excerpt(&self) -> String {
        let text: String = String::from_utf8_lossy(&self.body)
            .trim()
            .chars()
            .take(200)
            .collect();
        if text.is_empty() {
            self.status.to_string()
        } else {
            text
        }
    }
}

/// One endpoint, for one try.
pub struct Attempt<'a> {
    transport: &'a Transport,
    client: Client,
    base: Url,
    turn: usize,
}

impl Transport {
    pub fn new(url: &StoreUrl) -> Self {
        Self {
            endpoints: url.endpoints.clone(),
            tls: url.tls.clone(),
            client: Mutex::default(),
            // Hosts spread over the endpoints.
            turn: watch::channel(fastrand::usize(..url.endpoints.len())).0,
        }
    }

    pub fn attempt(&self) -> Result<Attempt<'_>, Error> {
        let turn = *self.turn.borrow();
        let mut client = self.client.lock();
        let client = match &*client {
            Some(client) => client.clone(),
            None => client.insert(self.build()?).clone(),
        };
        let scheme = if self.tls.is_some() { "https" } else { "http" };
        let base = Url::parse(&format!("{scheme}://{}", self.endpoint(turn)))
            .map_err(|error| Error::Setup(error.to_string()))?;
        Ok(Attempt {
            transport: self,
            client,
            base,
            turn,
        })
    }

    fn endpoint(&self, turn: usize) -> &str {
        &self.endpoints[turn % self.endpoints.len()]
    }

    fn build(&self) -> Result<Client, Error> {
        let unusable = |error: reqwest::Error| {
            Error::Setup(format!("cannot use the TLS files: {}", root_cause(&error)))
        };
        let mut builder = Client::builder()
            .no_proxy()
            .redirect(redirect::Policy::none())
            .connect_timeout(CONNECT_PATIENCE)
            .tls_built_in_root_certs(self.tls.as_ref().is_some_and(|tls| tls.ca.is_none()));
        if let Some(ca) = self.tls.as_ref().and_then(|tls| tls.ca.as_ref()) {
            let authorities = Certificate::from_pem_bundle(&read(ca)?).map_err(unusable)?;
            if authorities.is_empty() {
                return Err(Error::Setup(format!(
                    "{} holds no PEM certificate",
                    ca.display()
                )));
            }
            builder = authorities
                .into_iter()
                .fold(builder, |builder, ca| builder.add_root_certificate(ca));
        }
        if let Some((cert, key)) = self.tls.as_ref().and_then(|tls| tls.identity.as_ref()) {
            let pem = [read(cert)?, read(key)?].join(&b'\n');
            builder = builder.identity(Identity::from_pem(&pem).map_err(unusable)?);
        }
        builder.build().map_err(unusable)
    }

    /// Sends the request to one endpoint after another, until one can serve.
    pub async fn call(
        &self,
        patience: Duration,
        request: impl Fn(&Client, Url) -> RequestBuilder,
        is_unavailable: impl Fn(&Answer) -> Option<String>,
    ) -> Result<Answer, Error> {
        let mut tries_left = self.endpoints.len();
        loop {
            let attempt = self.attempt()?;
            let exchange = async { attempt.read(attempt.send(&request).await?).await };
            let failure = match timeout(patience, exchange).await {
                Ok(Ok(answer)) => match is_unavailable(&answer) {
                    Some(reason) => attempt.unavailable(reason),
                    None => return Ok(answer),
                },
                Ok(Err(error)) => error,
                Err(_) => attempt.unreachable("it did not answer in time".into()),
            };
            tries_left -= 1;
            if tries_left == 0 {
                return Err(failure);
            }
        }
    }
}

impl Attempt<'_> {
    pub async fn send(
        &self,
        request: impl Fn(&Client, Url) -> RequestBuilder,
    ) -> Result<Response, Error> {
        request(&self.client, self.base.clone())
            .send()
            .await
            .map_err(|error| self.unreachable(root_cause(&error)))
    }

    pub async fn read(&self, mut response: Response) -> Result<Answer, Error> {
        let mut body = Vec::new();
        while self.read_more(&mut response, &mut body).await? {}
        Ok(Answer {
            status: response.status(),
            headers: response.headers().clone(),
            body: body.into(),
        })
    }

    /// False at the end of the body.
    pub async fn read_more(
        &self,
        response: &mut Response,
        buffer: &mut Vec<u8>,
    ) -> Result<bool, Error> {
        let chunk = response
            .chunk()
            .await
            .map_err(|error| self.unreachable(root_cause(&error)))?;
        buffer.extend_from_slice(chunk.as_deref().unwrap_or_default());
        if buffer.len() > LARGEST_ANSWER {
            return Err(Error::Refused(format!(
                "its answer passes {} MiB",
                LARGEST_ANSWER >> 20
            )));
        }
        Ok(chunk.is_some())
    }

    /// Returns once any request to this endpoint has failed. A watch is silent on a dead
    /// connection too, so this is how it learns of one.
    pub async fn is_given_up(&self) {
        let _ = self
            .transport
            .turn
            .subscribe()
            .wait_for(|turn| *turn != self.turn)
            .await;
    }

    pub fn unreachable(&self, cause: String) -> Error {
        Error::Unreachable {
            endpoint: self.give_up(),
            cause,
        }
    }

    pub fn unavailable(&self, reason: String) -> Error {
        Error::Unavailable {
            endpoint: self.give_up(),
            reason,
        }
    }

    /// Requests that fail together move on by one endpoint, not by one each.
    fn give_up(&self) -> String {
        self.transport.turn.send_if_modified(|turn| {
            let is_current = *turn == self.turn;
            if is_current {
                *turn += 1;
            }
            is_current
        });
        self.transport.client.lock().take();
        self.transport.endpoint(self.turn).to_owned()
    }
}

/// Both stores send bytes as base64, and an empty value as `null` or not at all.
pub fn from_base64<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Bytes, D::Error> {
    use base64::{Engine, prelude::BASE64_STANDARD};
    let text: Option<String> = serde::Deserialize::deserialize(deserializer)?;
    BASE64_STANDARD
        .decode(text.unwrap_or_default())
        .map(Bytes::from)
        .map_err(serde::de::Error::custom)
}
