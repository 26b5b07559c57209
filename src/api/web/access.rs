//! Who may read the page and the metrics.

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

const SHORTEST_TOKEN: usize = 16;
const LONGEST_TOKEN: usize = 1024;

pub enum Access {
    /// Whoever is on this host.
    Local,
    /// Whoever has the token with this digest. The time to compare digests tells nothing of the token.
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
            (SHORTEST_TOKEN..=LONGEST_TOKEN).contains(&token.len())
                && token.bytes().all(|byte| byte.is_ascii_graphic()),
            "{} must hold one word of {SHORTEST_TOKEN} to {LONGEST_TOKEN} ASCII characters; \
             `openssl rand -hex 16` makes one",
            path.display()
        );
        Ok(Self::Token(Sha256::digest(token).into()))
    }

    fn refusal(&self, headers: &HeaderMap) -> Option<Response> {
        match self {
            Self::Local => (!is_addressed_directly(headers)).then(|| {
                let why = "without --http-token-file, ask for localhost or for an IP address\n";
                (StatusCode::FORBIDDEN, why).into_response()
            }),
            Self::Token(digest) => {
                let is_right = offered_token(headers)
                    .is_some_and(|token| Sha256::digest(token)[..] == digest[..]);
                let why = "give the token as a bearer token, or as the password of any user\n";
                let challenge = [(header::WWW_AUTHENTICATE, r#"Basic realm="cutover""#)];
                (!is_right).then(|| (StatusCode::UNAUTHORIZED, challenge, why).into_response())
            }
        }
    }
}

/// Any site can point a name of its own at loopback, and so have a local browser read the page for it.
fn is_addressed_directly(headers: &HeaderMap) -> bool {
    let authority = headers
        .get(header::HOST)
        .and_then(|host| Authority::try_from(host.as_bytes()).ok());
    authority.is_some_and(|authority| {
        let host = authority.host();
        host.eq_ignore_ascii_case("localhost")
            || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
    })
}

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

pub async fn guard(State(access): State<Arc<Access>>, request: Request, next: Next) -> Response {
    match access.refusal(request.headers()) {
        Some(refusal) => refusal,
        None => next.run(request).await,
    }
}

/// Has the browser itself refuse outside requests, and any text that would be taken for markup.
pub async fn confine(mut response: Response) -> Response {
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
    fn only_loopback_goes_without_a_token() {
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
        let is_admitted = |host: &str| {
            Access::Local
                .refusal(&HeaderMap::from_iter([(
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
            .all(is_admitted)
        );
        assert!(
            ![
                "example.com",
                "localhost.example.com",
                "127.0.0.1.example.com",
                ""
            ]
            .into_iter()
            .any(is_admitted)
        );
    }
}
