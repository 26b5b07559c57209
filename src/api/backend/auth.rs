//! Decides who may call the backend API. Browsers may not, and if the API has a token, neither may
//! anyone who does not send it.

use std::{fs, net::IpAddr, path::Path};

use axum::http::{
    HeaderMap, StatusCode,
    header::{AUTHORIZATION, HOST, ORIGIN},
    uri::Authority,
};
use cutover_core::manifest::BackendApi;
use sha2::{Digest, Sha256};

use super::Refusal;
use crate::adapters::os::{files::read_secret, system::hostname};

pub fn authorize(headers: &HeaderMap, settings: &BackendApi) -> Result<(), Refusal> {
    let forbidden = |why: &str| Err(Refusal(StatusCode::FORBIDDEN, why.to_owned()));
    if headers.contains_key(ORIGIN) {
        return forbidden("a request with an Origin header is a browser's, and is refused");
    }
    if !headers
        .get_all(HOST)
        .iter()
        .all(|host| names_this_machine(host.as_bytes(), settings.listen.ip()))
    {
        return forbidden(
            "the Host header does not name this machine; call the API by its address",
        );
    }
    let Some(path) = &settings.token_file else {
        return Ok(());
    };
    // The token is read for each request, so that changing it needs no restart.
    let token = read_token(path).map_err(|error| {
        tracing::warn!("{error}");
        Refusal(
            StatusCode::SERVICE_UNAVAILABLE,
            "the API cannot read its token; see its log".to_owned(),
        )
    })?;
    let offered = headers
        .get(AUTHORIZATION)
        .and_then(|value| value.to_str().ok()?.split_once(' '));
    // Comparing digests keeps the time of the comparison from revealing anything about the token.
    let is_valid = |(scheme, offered): (&str, &str)| {
        scheme.eq_ignore_ascii_case("bearer")
            && Sha256::digest(offered.trim()) == Sha256::digest(&token)
    };
    if offered.is_some_and(is_valid) {
        return Ok(());
    }
    Err(Refusal(
        StatusCode::UNAUTHORIZED,
        "send the token as `Authorization: Bearer TOKEN`".to_owned(),
    ))
}

/// Whether a Host header names this machine. A web page can point a DNS name of its own at this
/// machine (DNS rebinding), so all other names are refused.
fn names_this_machine(host: &[u8], listen: IpAddr) -> bool {
    let Ok(authority) = Authority::try_from(host) else {
        return false;
    };
    let name = authority.host().trim_matches(['[', ']']);
    match name.parse::<IpAddr>() {
        Ok(ip) => {
            listen.is_unspecified() || ip == listen || (ip.is_loopback() && listen.is_loopback())
        }
        Err(_) => name.eq_ignore_ascii_case("localhost") || name.eq_ignore_ascii_case(&hostname()),
    }
}

pub fn read_token(path: &Path) -> Result<String, String> {
    // Opening a pipe would block.
    if fs::metadata(path).is_ok_and(|metadata| !metadata.is_file()) {
        return Err(format!(
            "the token file {} is not a regular file",
            path.display()
        ));
    }
    Ok(read_secret(path)?.trim().to_owned())
}

#[cfg(test)]
mod tests {
    use super::names_this_machine;

    #[test]
    fn the_host_must_be_an_address_of_the_listener_or_a_name_of_the_machine() {
        let passes =
            |host: &str, listen: &str| names_this_machine(host.as_bytes(), listen.parse().unwrap());
        assert!(
            ["127.0.0.1:7530", "[::1]:7530", "LOCALHOST"]
                .iter()
                .all(|host| passes(host, "127.0.0.1"))
        );
        assert!(passes("192.0.2.7:7530", "0.0.0.0") && passes("192.0.2.7", "192.0.2.7"));
        for host in [
            "192.0.2.7",
            "localhost.example.com",
            "127.0.0.1.example.com:7530",
            "",
            "a b",
        ] {
            assert!(!passes(host, "127.0.0.1"), "{host}");
        }
        assert!(!passes("example.com", "0.0.0.0"));
    }
}
