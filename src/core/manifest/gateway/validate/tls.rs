//! Validates a gateway's `tls`: its certificates, and its ACME settings.

use std::net::{Ipv4Addr, SocketAddr};

use crate::{
    manifest::{
        attachment::FileKind,
        gateway::{Acme, Tls, raw},
        validator::{Validator, value, values},
    },
    yaml::{finding::Span, text::quote},
};

const LETS_ENCRYPT: &str = "https://acme-v02.api.letsencrypt.org/directory";

/// Each costs Envoy an inotify instance, of which Linux allows a user 128.
const MOST_CERTIFICATES: usize = 31;

pub fn validate_tls(validator: &mut Validator, tls: &raw::Tls, at: Span) -> Tls {
    if !tls.acme.is_set()
        && !tls.certificates.is_wrong()
        && tls.certificates.get().is_none_or(Vec::is_empty)
    {
        validator.refuse(
            at,
            "`tls` has no certificate",
            "add `certificates` or `acme`",
        );
    }
    let mut certificates = Vec::new();
    for (pair, at) in tls.certificates.items() {
        validator.need(&pair.cert, at, "cert: shop.pem");
        validator.need(&pair.key, at, "key: shop.key");
        let Some(key) = validator.file(&pair.key, FileKind::Key) else {
            continue;
        };
        certificates.extend(
            validator
                .file(&pair.cert, FileKind::Certificate(key.clone()))
                .map(|cert| (cert, key)),
        );
    }
    validator.at_most(
        MOST_CERTIFICATES,
        certificates.len(),
        "certificates",
        tls.certificates.at(),
    );
    Tls {
        certificates,
        client_ca: validator.file(&tls.client_ca, FileKind::Authorities),
        acme: tls
            .acme
            .located()
            .map(|(acme, at)| validate_acme(validator, acme, at)),
    }
}

fn validate_acme(validator: &mut Validator, acme: &raw::Acme, at: Span) -> Acme {
    validator.need(&acme.hosts, at, "hosts: [shop.example.com]");
    validator.refuse_empty_list(&acme.hosts);
    validator.at_most(100, acme.hosts.items().len(), "hosts", acme.hosts.at());
    for (host, at) in acme
        .hosts
        .items()
        .into_iter()
        .filter(|(host, _)| host.0.starts_with('*'))
    {
        let message = format!("the HTTP-01 challenge cannot prove {}", quote(&host.0));
        validator.refuse(
            at,
            message,
            "list each name, or bring a wildcard in `certificates`",
        );
    }
    let http_listen =
        value!(acme.http_listen).unwrap_or(SocketAddr::new(Ipv4Addr::UNSPECIFIED.into(), 80));
    let place = acme.http_listen.place().unwrap_or(at);
    if validator
        .places
        .ports
        .insert(http_listen.port(), place)
        .is_some()
    {
        validator.refuse(
            place,
            "`httpListen` has the port of `listen`",
            "challenges need a port without TLS",
        );
    }
    let directory = acme
        .directory
        .get()
        .map_or(LETS_ENCRYPT, |url| url.0.expose());
    if !directory.starts_with("https://") || directory.contains('@') {
        validator.refuse(
            acme.directory.at(),
            "this is not an ACME directory",
            "use `https://`, with no user",
        );
    }
    Acme {
        email: value!(acme.email),
        hosts: values!(acme.hosts),
        http_listen,
        directory: directory.to_owned(),
        ca: validator.file(&acme.ca, FileKind::Authorities),
    }
}
