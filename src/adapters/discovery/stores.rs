//! Lists that Consul or etcd keeps. They are watched, never polled.

use std::{collections::BTreeSet, env};

use cutover_core::{
    base::{ServiceName, VersionName},
    manifest::{Endpoint, as_in_manifest},
};
use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use serde::Deserialize;
use tokio::sync::watch;

use super::Answer;
use crate::{
    adapters::kv::{Backoff, Consul, Listing, Seen, Store, StoreUrl},
    fleet::{Fleet, Presence},
};

/// An error is one that asking again would not mend.
pub type Answers = Result<BoxStream<'static, Answer>, String>;

/// The hosts that have `version` of `service` ready, and are not drained.
pub fn fleet(service: ServiceName, version: VersionName, home: Option<&Fleet>) -> Answers {
    let fleet =
        home.ok_or("this host is in no fleet: its source is neither etcd:// nor consul://")?;
    Ok(each_listing(fleet.follow_presences(), move |listing| {
        let in_service = Presence::all(listing)
            .into_iter()
            .filter(|(_, host)| !host.drained);
        usable(in_service.filter_map(|(name, host)| {
            let port = host
                .services
                .get(&service)
                .filter(|offer| offer.ready.contains(&version))?
                .port;
            Some((
                name,
                Endpoint::Tcp {
                    host: host.address,
                    port,
                }
                .to_string(),
            ))
        }))
    }))
}

/// The instances of a service whose checks all pass. `home` is the store that the manifests are in.
pub fn consul(name: &str, home: Option<&Store>) -> Answers {
    let consul = match home.and_then(Store::consul) {
        Some(consul) => consul.clone(),
        None => Consul::new(&from_environment("consul", "CONSUL_HTTP_ADDR")?),
    };
    let query = consul.query(&format!("health/service/{name}"), &[("passing", "true")]);
    let answers = stream::unfold(
        (query, None::<Backoff>),
        |(mut query, mut backoff)| async move {
            if let Some(backoff) = &mut backoff {
                backoff.wait().await;
            }
            let answer = query
                .next::<Vec<Instance>>()
                .await
                .map_err(|error| error.to_string());
            let backoff = answer.is_err().then(|| backoff.unwrap_or_default());
            let answer = answer
                .and_then(|instances| usable(instances.into_iter().flatten().map(Instance::entry)));
            Some((answer, (query, backoff)))
        },
    );
    Ok(answers.boxed())
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Instance {
    node: Place,
    service: Place,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct Place {
    #[serde(rename = "ID")]
    id: String,
    address: String,
    port: u16,
}

impl Instance {
    fn entry(self) -> (String, String) {
        let Self { node, service } = self;
        let host = if service.address.is_empty() {
            node.address
        } else {
            service.address
        };
        (
            service.id,
            Endpoint::Tcp {
                host,
                port: service.port,
            }
            .to_string(),
        )
    }
}

/// One server for each key under `prefix`.
pub fn etcd(prefix: &str, home: Option<&Store>) -> Answers {
    /// What gRPC's naming package for etcd writes.
    #[derive(Deserialize)]
    struct Registration {
        #[serde(rename = "Addr")]
        address: String,
    }
    let store = match home.filter(|store| store.consul().is_none()) {
        Some(store) => store.clone(),
        None => Store::new(&from_environment("etcd", "ETCDCTL_ENDPOINTS")?),
    };
    let seen = store.unprefixed().follow(prefix);
    Ok(each_listing(seen, |listing| {
        usable(listing.iter().map(|(key, entry)| {
            let text = String::from_utf8_lossy(&entry.value);
            let registration = serde_json::from_str::<Registration>(&text);
            (
                key.clone(),
                registration.map_or_else(|_| text.trim().to_owned(), |it| it.address),
            )
        }))
    }))
}

fn each_listing(
    seen: watch::Receiver<Seen>,
    read: impl Fn(&Listing) -> Answer + Send + 'static,
) -> BoxStream<'static, Answer> {
    let changes = stream::unfold(seen, |mut seen| async move {
        seen.changed().await.ok()?;
        let now = seen.borrow_and_update().clone();
        Some((now, seen))
    });
    let answer =
        move |Seen { listing, trouble }| trouble.map(Err).or_else(|| Some(read(&*listing?)));
    changes
        .filter_map(move |seen| std::future::ready(answer(seen)))
        .boxed()
}

/// Takes named addresses. Each has a writer of its own, so a bad one does not fail the others. None
/// may be a Unix socket, or whoever can write to the store could reach those of this host.
fn usable(entries: impl Iterator<Item = (String, String)>) -> Answer {
    let (mut servers, mut complaint) = (BTreeSet::new(), None);
    for (name, address) in entries {
        match as_in_manifest::endpoint(&address) {
            Ok(server @ Endpoint::Tcp { .. }) => drop(servers.insert(server)),
            _ => complaint = Some(format!("the entry {name:?} has no `host:port`")),
        }
    }
    match complaint {
        Some(complaint) if servers.is_empty() => return Err(complaint),
        Some(complaint) => tracing::warn!("discovery: {complaint}, and is left out"),
        None => {}
    }
    Ok(servers)
}

/// Reads the variable as the store's own client does: addresses, each perhaps after `http(s)://`.
fn from_environment(scheme: &str, variable: &str) -> Result<StoreUrl, String> {
    let value = env::var(variable).ok().filter(|value| !value.is_empty());
    let value =
        value.ok_or_else(|| format!("the source is not {scheme}://, and {variable} is not set"))?;
    let address = |url: &str| {
        url.rsplit("://")
            .next()
            .unwrap_or(url)
            .trim()
            .trim_end_matches('/')
            .to_owned()
    };
    let addresses: Vec<_> = value.split(',').map(address).collect();
    let options = if value.contains("https://") {
        "?tls=true"
    } else {
        ""
    };
    format!("{scheme}://{}/{options}", addresses.join(","))
        .parse()
        .map_err(|error| format!("{variable}: {error}"))
}
