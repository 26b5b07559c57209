//! `discover: {dns: HOST:PORT}`: every address of a name, polled from the system's resolver.

use std::time::Duration;

use cutover_core::manifest::Endpoint;
use futures_util::{StreamExt, stream};
use tokio::{
    net::lookup_host,
    time::{sleep, timeout},
};

use super::backend::{Backend, HomeFleet, Servers, Updates};

/// The interval is fixed, because the system's resolver does not report a record's time to live.
const POLL_INTERVAL: Duration = Duration::from_secs(2);
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(10);

pub struct DnsName<'a> {
    pub host: &'a str,
    pub port: u16,
}

impl Backend for DnsName<'_> {
    fn watch(&self, _: Option<&dyn HomeFleet>) -> Result<Updates, String> {
        let port = self.port;
        let first = (self.host.to_owned(), Duration::ZERO);
        let updates = stream::unfold(first, move |(host, delay)| async move {
            sleep(delay).await;
            let servers = resolve(&host, port).await;
            Some((servers, (host, POLL_INTERVAL)))
        });
        Ok(updates.boxed())
    }
}

async fn resolve(host: &str, port: u16) -> Servers {
    let addresses = timeout(LOOKUP_TIMEOUT, lookup_host((host, port)))
        .await
        .map_err(|_| "the resolver does not respond")?
        .map_err(|error| error.to_string())?;
    Ok(addresses
        .map(|address| Endpoint::Tcp {
            host: address.ip().to_string(),
            port,
        })
        .collect())
}
