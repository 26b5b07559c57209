//! One HTTP exchange, bounded in time and size, that gives away no token.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use cutover_core::base::Secret;
use reqwest::{
    Method, RequestBuilder, StatusCode, Url,
    header::{HeaderMap, HeaderName, HeaderValue, RETRY_AFTER},
    redirect,
};
use tokio::sync::OnceCell;

use crate::adapters::os::errors::root_cause;

pub(super) const MAX_BODY_BYTES: usize = 1 << 20;
const MAX_QUOTE_CHARS: usize = 200;

/// Shorter parts of a URL or a header, such as `api` or `v1`, are not taken for tokens.
const MIN_TOKEN_CHARS: usize = 6;

/// Clones share their connections.
#[derive(Clone, Debug, Default)]
pub struct Client {
    http: Arc<OnceCell<reqwest::Client>>,
}

/// Why there is no answer. The causes are text, as they go into a verdict and must not hold the URL.
#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    #[error("the URL is not valid: {0}")]
    Url(String),
    #[error("the header {0:?} has a name or a value that HTTP does not allow")]
    Header(String),
    #[error("cannot set up the HTTP client: {0}")]
    Setup(String),
    #[error("{host} did not answer within {}", humantime::format_duration(*.timeout))]
    Timeout { host: String, timeout: Duration },
    #[error("cannot reach {host}: {cause}")]
    Transport { host: String, cause: String },
}

#[derive(Clone)]
pub(super) struct Endpoint {
    pub url: Url,
    headers: HeaderMap,
}

pub(super) struct Answer {
    pub status: StatusCode,
    pub retry_after: Option<Duration>,
    /// At most `MAX_BODY_BYTES`, and less than all if it broke off or came too late.
    pub body: Vec<u8>,
}

impl Client {
    pub fn new() -> Self {
        Self::default()
    }

    pub(super) async fn call(
        &self,
        method: Method,
        endpoint: &Endpoint,
        timeout: Duration,
        add_content: impl FnOnce(RequestBuilder) -> RequestBuilder,
    ) -> Result<Answer, Failure> {
        let http = self.http.get_or_try_init(build).await?;
        let request = http
            .request(method, endpoint.url.clone())
            .headers(endpoint.headers.clone())
            .timeout(timeout);
        let mut response = add_content(request).send().await.map_err(|error| {
            let host = endpoint.host();
            if error.is_timeout() {
                Failure::Timeout { host, timeout }
            } else {
                Failure::Transport {
                    host,
                    cause: root_cause(&error.without_url()),
                }
            }
        })?;

        let retry_after = response
            .headers()
            .get(RETRY_AFTER)
            .and_then(|value| value.to_str().ok()?.parse().ok());
        let mut body = Vec::new();
        while body.len() < MAX_BODY_BYTES
            && let Ok(Some(chunk)) = response.chunk().await
        {
            body.extend_from_slice(&chunk);
        }
        body.truncate(MAX_BODY_BYTES);
        Ok(Answer {
            status: response.status(),
            retry_after: retry_after.map(Duration::from_secs),
            body,
        })
    }
}

/// Reading the system's TLS roots takes a while, and most controllers never need them.
async fn build() -> Result<reqwest::Client, Failure> {
    let builder = reqwest::Client::builder()
        .user_agent(concat!("cutover/", env!("CARGO_PKG_VERSION")))
        // A redirect would carry the headers to another host, or let a login page pass a check.
        .redirect(redirect::Policy::none());
    tokio::task::spawn_blocking(|| builder.build())
        .await
        .map_err(|error| Failure::Setup(error.to_string()))?
        .map_err(|error| Failure::Setup(root_cause(&error.without_url())))
}

impl Endpoint {
    pub fn new(url: &Secret, headers: &BTreeMap<String, Secret>) -> Result<Self, Failure> {
        let url = Url::parse(url.expose()).map_err(|error| Failure::Url(error.to_string()))?;
        let header = |(name, value): (&String, &Secret)| {
            let parsed = HeaderName::try_from(name)
                .ok()
                .zip(HeaderValue::try_from(value.expose().trim()).ok());
            let (name, mut value) = parsed.ok_or_else(|| Failure::Header(name.clone()))?;
            value.set_sensitive(true);
            Ok((name, value))
        };
        Ok(Self {
            url,
            headers: headers.iter().map(header).collect::<Result<_, _>>()?,
        })
    }

    pub fn host(&self) -> String {
        let host = self.url.host_str().unwrap_or_default();
        self.url
            .port()
            .map_or_else(|| host.to_owned(), |port| format!("{host}:{port}"))
    }

    /// The start of a server's text, quoted and escaped. Error pages often repeat the request, so whatever
    /// could be one of this endpoint's tokens is taken out.
    pub fn quote(&self, text: &str) -> String {
        let mut text = text.trim().to_owned();
        for token in self.tokens() {
            text = text.replace(&token, "(hidden)");
        }
        let start: String = text.chars().take(MAX_QUOTE_CHARS).collect();
        format!(
            "{start:?}{}",
            if start.len() < text.len() { "..." } else { "" }
        )
    }

    /// Longest first, so that no token is broken up by hiding a part of it.
    fn tokens(&self) -> Vec<String> {
        let url = &self.url;
        let in_url = [
            url.username(),
            url.password().unwrap_or_default(),
            url.path(),
            url.query().unwrap_or_default(),
        ];
        let in_headers = self
            .headers
            .values()
            .filter_map(|value| str::from_utf8(value.as_bytes()).ok());
        let parts = in_url
            .into_iter()
            .chain(in_headers)
            .flat_map(|text| text.split(['/', '&', '=', ';', ' ']));
        let decoded = url.query_pairs().map(|(_, value)| value.into_owned());
        let mut tokens: Vec<_> = parts
            .map(str::to_owned)
            .chain(decoded)
            .filter(|token| token.len() >= MIN_TOKEN_CHARS)
            .collect();
        tokens.sort_by_key(|token| std::cmp::Reverse(token.len()));
        tokens
    }

    /// Who answered, with what status, and the start of the body.
    pub fn describe(&self, answer: &Answer) -> String {
        let summary = format!("{} answered {}", self.host(), answer.status.as_u16());
        // A redirect's body repeats where it leads, which may hold another token.
        if answer.body.trim_ascii().is_empty() || answer.status.is_redirection() {
            summary
        } else {
            format!(
                "{summary}: {}",
                self.quote(&String::from_utf8_lossy(&answer.body))
            )
        }
    }
}
