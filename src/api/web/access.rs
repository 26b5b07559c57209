//! Authentication and security headers for the page and the metrics.

use std::{
    net::{IpAddr, SocketAddr},
    path::Path,
    sync::Arc,
};

use anyhow::ensure;
use axum::{
    extract::{Request, State},
    http::{HeaderMap, HeaderValue, StatusCode, header, uri::Authority},
    middleware::Next,
    response::{IntoResponse, Response},
};
use base64::{Engine, prelude::BASE64_STANDARD};
use sha2::{Digest, Sha256};

use crate::adapters::os::files::read_secret;

const MIN_TOKEN_LENGTH: usize = 16;
const MAX_TOKEN_LENGTH: usize = 1024;

/// Who may read the page and the metrics.
pub enum Access {
    /// The server listens on loopback, and anyone on this host may read.
    Local,
    /// Anyone who has the token with this SHA-256 digest. Digests are compared instead of tokens,
    /// so that the time of the comparison reveals nothing about the token.
    Token([u8; 32]),
}

impl Access {
    pub fn new(address: SocketAddr, token_file: Option<&Path>) -> anyhow::Result<Self> {
        let Some(path) = token_file else {
            ensure!(
                address.ip().to_canonical().is_loopback(),
                "--http {address} can be reached from other hosts, so it needs --http-token-file; \
                 or listen on 127.0.0.1:{}",
                address.port()
            );
            return Ok(Self::Local);
        };
        let text = read_secret(path).map_err(anyhow::Error::msg)?;
        let token = text.trim();
        ensure!(
            (MIN_TOKEN_LENGTH..=MAX_TOKEN_LENGTH).contains(&token.len())
                && token.bytes().all(|byte| byte.is_ascii_graphic()),
            "{} must hold one word of {MIN_TOKEN_LENGTH} to {MAX_TOKEN_LENGTH} ASCII characters; \
             `openssl rand -hex 16` makes one",
            path.display()
        );
        Ok(Self::Token(Sha256::digest(token).into()))
    }

    /// The error response for a request with these headers, or `None` if it is allowed.
    fn rejection(&self, headers: &HeaderMap) -> Option<Response> {
        match self {
            Self::Local => (!has_literal_host(headers)).then(|| {
                let message = "without --http-token-file, ask for localhost or for an IP address\n";
                (StatusCode::FORBIDDEN, message).into_response()
            }),
            Self::Token(digest) => {
                let is_valid = offered_token(headers)
                    .is_some_and(|token| Sha256::digest(token)[..] == digest[..]);
                let message = "give the token as a bearer token, or as the password of any user\n";
                let challenge = [(header::WWW_AUTHENTICATE, r#"Basic realm="cutover""#)];
                (!is_valid).then(|| (StatusCode::UNAUTHORIZED, challenge, message).into_response())
            }
        }
    }
}

/// Whether the `Host` header is `localhost` or an IP address. This prevents DNS rebinding, in which
/// a web site points its own name at loopback and so has a local browser read the page for it.
fn has_literal_host(headers: &HeaderMap) -> bool {
    let authority = headers
        .get(header::HOST)
        .and_then(|host| Authority::try_from(host.as_bytes()).ok());
    authority.is_some_and(|authority| {
        let host = authority.host();
        host.eq_ignore_ascii_case("localhost")
            || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
    })
}

/// The token in the `Authorization` header: a bearer token, or the password of Basic
/// authentication.
fn offered_token(headers: &HeaderMap) -> Option<Vec<u8>> {
    let (scheme, value) = headers
        .get(header::AUTHORIZATION)?
        .to_str()
        .ok()?
        .split_once(' ')?;
    match scheme.to_ascii_lowercase().as_str() {
        "bearer" => Some(value.trim().into()),
        "basic" => {
            let user_and_password = BASE64_STANDARD.decode(value.trim()).ok()?;
            user_and_password
                .splitn(2, |byte| *byte == b':')
                .nth(1)
                .map(Vec::from)
        }
        _ => None,
    }
}

/// Middleware that rejects the requests which [`Access`] does not allow.
pub async fn authorize(
    State(access): State<Arc<Access>>,
    request: Request,
    next: Next,
) -> Response {
    match access.rejection(request.headers()) {
        Some(rejection) => rejection,
        None => next.run(request).await,
    }
}

/// Middleware that tells the browser to load nothing from other origins, never to parse a string as
/// HTML, and to cache nothing. The page shows untrusted text, such as a container's output.
pub async fn add_security_headers(mut response: Response) -> Response {
    const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
        connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
        require-trusted-types-for 'script'";
    for (name, value) in [
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ] {
        response
            .headers_mut()
            .insert(name, HeaderValue::from_static(value));
    }
    response
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_loopback_address_needs_no_token() {
        let is_open = |address: &str| Access::new(address.parse().unwrap(), None).is_ok();
        assert!(
            [
                "127.0.0.1:1",
                "127.8.0.1:1",
                "[::1]:1",
                "[::ffff:127.0.0.1]:1"
            ]
            .into_iter()
            .all(is_open)
        );
        assert!(
            !["0.0.0.0:1", "[::]:1", "192.0.2.1:1", "[::ffff:192.0.2.1]:1"]
                .into_iter()
                .any(is_open)
        );
    }

    #[test]
    fn a_name_that_someone_else_could_point_at_loopback_is_refused() {
        let is_allowed = |host: &str| {
            Access::Local
                .rejection(&HeaderMap::from_iter([(
                    header::HOST,
                    host.parse().unwrap(),
                )]))
                .is_none()
        };
        assert!(
            [
                "localhost",
                "LOCALHOST:9090",
                "127.0.0.1:9090",
                "[::1]:9090"
            ]
            .into_iter()
            .all(is_allowed)
        );
        assert!(
            ![
                "example.com",
                "localhost.example.com",
                "127.0.0.1.example.com",
                ""
            ]
            .into_iter()
            .any(is_allowed)
        );
    }
}
