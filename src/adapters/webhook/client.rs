//! The HTTP client for checks and notices. It limits the time and size of each response, and keeps
//! tokens out of error messages.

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

/// Parts of a URL or a header that are shorter than this, such as `api` or `v1`, are not treated as
/// tokens.
const MIN_TOKEN_CHARS: usize = 6;

/// Clones share their connections.
#[derive(Clone, Debug, Default)]
pub struct Client {
    http: Arc<OnceCell<reqwest::Client>>,
}

/// Why a call got no response. The causes are strings and not the original errors, because they end
/// up in a check's result, and the original errors may contain the URL.
#[derive(Debug, thiserror::Error)]
pub(super) enum CallError {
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

/// A parsed URL, with the headers to send to it.
#[derive(Clone)]
pub(super) struct Endpoint {
    pub url: Url,
    headers: HeaderMap,
}

pub(super) struct Response {
    pub status: StatusCode,
    pub retry_after: Option<Duration>,
    /// At most `MAX_BODY_BYTES`. It is incomplete if the connection broke or the time ran out.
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
    ) -> Result<Response, CallError> {
        let http = self.http.get_or_try_init(build).await?;
        let request = http
            .request(method, endpoint.url.clone())
            .headers(endpoint.headers.clone())
            .timeout(timeout);
        let mut response = add_content(request).send().await.map_err(|error| {
            let host = endpoint.host();
            if error.is_timeout() {
                CallError::Timeout { host, timeout }
            } else {
                CallError::Transport {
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
        Ok(Response {
            status: response.status(),
            retry_after: retry_after.map(Duration::from_secs),
            body,
        })
    }
}

/// Builds the client on first use and on a blocking thread, because reading the system's root
/// certificates is slow, and most controllers never need them.
async fn build() -> Result<reqwest::Client, CallError> {
    let builder = reqwest::Client::builder()
        .user_agent(concat!("cutover/", env!("CARGO_PKG_VERSION")))
        // Following a redirect would send the headers to another host, or let a login page pass a
        // check.
        .redirect(redirect::Policy::none());
    tokio::task::spawn_blocking(|| builder.build())
        .await
        .map_err(|error| CallError::Setup(error.to_string()))?
        .map_err(|error| CallError::Setup(root_cause(&error.without_url())))
}

impl Endpoint {
    pub fn new(url: &Secret, headers: &BTreeMap<String, Secret>) -> Result<Self, CallError> {
        let url = Url::parse(url.expose()).map_err(|error| CallError::Url(error.to_string()))?;
        let header = |(name, value): (&String, &Secret)| {
            let parsed = HeaderName::try_from(name)
                .ok()
                .zip(HeaderValue::try_from(value.expose().trim()).ok());
            let (name, mut value) = parsed.ok_or_else(|| CallError::Header(name.clone()))?;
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

    /// Quotes and escapes the start of a server's text, for a message. Error pages often repeat the
    /// request, so anything that could be one of this endpoint's tokens is hidden.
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

    /// Every part of the URL and the headers that could be a token. The longest come first: hiding
    /// a short one that is part of a long one would leave the rest of the long one visible.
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

    /// Describes a response for a message: the host, the status and the start of the body.
    pub fn describe(&self, response: &Response) -> String {
        let summary = format!("{} answered {}", self.host(), response.status.as_u16());
        // The body of a redirect repeats the target URL, which may hold a token that is unknown
        // here.
        if response.body.trim_ascii().is_empty() || response.status.is_redirection() {
            summary
        } else {
            format!(
                "{summary}: {}",
                self.quote(&String::from_utf8_lossy(&response.body))
            )
        }
    }
}
