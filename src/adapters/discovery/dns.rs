//! Every address of a name, by the system's resolver.

use std::time::Duration;

use cutover_core::manifest::Endpoint;
use futures_util::{Stream, stream};
use tokio::{
    net::lookup_host,
    time::{sleep, timeout},
};

use super::Answer;

/// The resolver does not tell a record's time to live.
const ASK_EVERY: Duration = Duration::from_secs(2);
const PATIENCE: Duration = Duration::from_secs(10);

pub fn answers(host: String, port: u16) -> impl Stream<Item = Answer> {
    stream::unfold((host, Duration::ZERO), move |(host, pause)| async move {
        sleep(pause).await;
        Some((look_up(&host, port).await, (host, ASK_EVERY)))
    })
}

async fn look_up(host: &str, port: u16) -> Answer {
    let found = timeout(PATIENCE, lookup_host((host, port))).await;
    let addresses = found
        .map_err(|_| "the resolver does not answer")?
        .map_err(|error| error.to_string())?;
    Ok(addresses
        .map(|address| Endpoint::Tcp {
            host: address.ip().to_string(),
            port,
        })
        .collect())
}
