//! Which certificate is in each of a listener's slots.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use crate::{
    manifest::{Acme, Gateway, Object},
    plan::{Action, Condition, pass::Pass},
    state::observed::CertificateOrder,
    xds::{File, FileId, KeyPair, Listener, ListenerKey, Pem, SecretFile, SecretId, TlsSlots},
};

/// A listener names its slots, so it has some to spare: a certificate can then be added with no drain.
const SLOTS_AT_A_TIME: usize = 4;

#[derive(Default)]
pub struct Secrets(BTreeMap<SecretId, Pem>);

impl Secrets {
    /// `None` for a gateway without TLS, or with no certificate yet.
    pub fn provide(
        &mut self,
        object: &Object,
        gateway: &Gateway,
        waits: &mut Vec<Condition>,
        pass: &mut Pass<'_>,
    ) -> Option<TlsSlots> {
        let (tls, port) = (gateway.tls.as_ref()?, gateway.listen.port());
        let own = tls.certificates.iter();
        let own = own.map(|(chain, key)| {
            Pem::Own(KeyPair {
                chain: object.file(chain),
                key: object.file(key),
            })
        });
        let issued = tls
            .acme
            .as_ref()
            .and_then(|acme| issued(object, acme, port, waits, pass));
        let pairs: Vec<_> = own.chain(issued).collect();
        let first = pairs.first()?;

        let old = pass
            .observed
            .published
            .gateway_listener(gateway.listen)
            .and_then(|site| site.content.listener.options()?.tls);
        let needed = u8::try_from(pairs.len().next_multiple_of(SLOTS_AT_A_TIME)).ok()?;
        let certificates = old.map_or(needed, |old| old.certificates.max(needed));
        for slot in 0..certificates {
            let pair = pairs.get(usize::from(slot)).unwrap_or(first);
            self.0.insert(
                SecretId {
                    port,
                    slot: Some(slot),
                },
                pair.clone(),
            );
        }
        if let Some(path) = &tls.client_ca {
            self.0.insert(
                SecretId { port, slot: None },
                Pem::Authorities(object.file(path)),
            );
        }
        Some(TlsSlots {
            certificates,
            client_ca: tls.client_ca.is_some(),
        })
    }

    pub fn files(&self, listeners: &BTreeSet<Listener>, pass: &mut Pass<'_>) -> Vec<File> {
        let published = &pass.observed.published;
        let is_written = |id, pem| {
            published
                .secrets
                .get(id)
                .is_some_and(|file| file.content.as_ref() == Some(pem))
        };
        let changed = self.0.iter().filter(|(id, pem)| !is_written(id, pem));
        let mut changes: Vec<_> = changed.map(|(id, pem)| (*id, Some(pem.clone()))).collect();
        for port in changes
            .chunk_by(|a, b| a.0.port == b.0.port)
            .filter_map(|changes| changes.first())
        {
            let text = format!("load the certificates for port {}", port.0.port);
            pass.step(None, Action::Configure, text, Some(FileId::Secret(port.0)));
        }

        // A key is deleted once Envoy has let go of the last listener that named it.
        if published
            .listeners
            .as_ref()
            .is_some_and(|file| pass.is_confirmed(FileId::Listeners, file.config_version))
        {
            let sites = published
                .gateway_listeners()
                .map(|(_, site)| &site.content.listener);
            let named: BTreeSet<_> = listeners
                .iter()
                .chain(published.all_listeners())
                .chain(sites)
                .flat_map(Listener::files)
                .collect();
            let is_idle =
                |id: &&SecretId| !self.0.contains_key(id) && !named.contains(&FileId::Secret(**id));
            changes.extend(
                published
                    .secrets
                    .keys()
                    .filter(is_idle)
                    .map(|id| (*id, None)),
            );
        }
        let file = |(id, content)| {
            File::Secret(
                id,
                Arc::new(SecretFile {
                    config_version: pass.serial,
                    content,
                }),
            )
        };
        changes.into_iter().map(file).collect()
    }
}

/// Orders the certificate, and gives it or, while there is none for these hosts, the last one.
fn issued(
    object: &Object,
    acme: &Acme,
    port: u16,
    waits: &mut Vec<Condition>,
    pass: &mut Pass<'_>,
) -> Option<Pem> {
    let published = &pass.observed.published;
    let order = CertificateOrder {
        acme: acme.clone(),
        ca: acme.ca.as_ref().map(|path| object.file(path)),
    };
    let seen = pass.observed.certificates.get(&order.key());
    let certificate = seen.and_then(|seen| seen.certificate.as_ref());
    if certificate.is_none_or(|certificate| pass.has_come(certificate.expires)) {
        let hosts = Vec::from_iter(acme.hosts.iter().map(String::as_str)).join(", ");
        waits.push(Condition::Certificate {
            hosts,
            error: seen.and_then(|seen| seen.error.clone()),
        });
    }
    // An authority counts a challenge that it could not reach against the account.
    let table = FileId::Routes(ListenerKey::Public(acme.http_listen).table());
    if published
        .gateway_listener(acme.http_listen)
        .is_some_and(|site| {
            pass.is_listening(&site.content.listener)
                && pass.is_confirmed(table, site.config_version)
        })
    {
        pass.plan.orders.push(order);
    }
    let mut at_port = published.secrets.iter().filter(|(id, _)| id.port == port);
    let last = at_port.find_map(|(_, file)| {
        file.content
            .clone()
            .filter(|pem| matches!(pem, Pem::Issued(_)))
    });
    certificate
        .map(|certificate| Pem::Issued(certificate.pair.clone()))
        .or(last)
}
