//! Finds the address at which an endpoint's host name passes.

use std::{net::SocketAddr, time::Duration};

use cutover_core::base::Address;
use tokio::{
    net::lookup_host,
    time::{Instant, timeout},
};

use super::check::{Check, Miss};

const LOOKUP_DEADLINE: Duration = Duration::from_secs(2);
const KEEP_WHILE_PASSING: Duration = Duration::from_secs(5);
const KEEP_WHILE_FAILING: Duration = Duration::from_millis(250);
const MOST_ADDRESSES_TRIED: usize = 8;

pub(super) struct NamedHost {
    host: String,
    port: u16,
    /// From the last lookup that succeeded.
    addresses: Vec<SocketAddr>,
    /// The address that passed last, which is tried first so that traffic stays where it is.
    chosen: Option<SocketAddr>,
    looked_up: Option<Instant>,
    is_passing: bool,
}

impl NamedHost {
    pub(super) fn new(host: String, port: u16, serving: Option<&Address>) -> Self {
        let chosen = match serving {
            Some(Address::Tcp(address)) => Some(*address),
            _ => None,
        };
        Self {
            host,
            port,
            addresses: chosen.into_iter().collect(),
            chosen,
            looked_up: None,
            is_passing: false,
        }
    }

    /// Nothing listens only if that is so at every address.
    pub(super) async fn probe(&mut self, check: &Check<'_>) -> Result<Address, Miss> {
        self.look_up().await;
        self.addresses
            .sort_by_key(|address| (Some(*address) != self.chosen, *address));
        let mut telling: Option<Miss> = None;
        for address in self.addresses.iter().take(MOST_ADDRESSES_TRIED) {
            match check.run(&Address::Tcp(*address)).await {
                Ok(()) => {
                    (self.chosen, self.is_passing) = (Some(*address), true);
                    return Ok(Address::Tcp(*address));
                }
                Err(miss)
                    if telling
                        .as_ref()
                        .is_none_or(|first| first.refused && !miss.refused) =>
                {
                    telling = Some(miss);
                }
                Err(_) => {}
            }
        }
        self.is_passing = false;
        Err(telling
            .unwrap_or_else(|| Miss::new(format!("the name {} does not resolve", self.host))))
    }

    async fn look_up(&mut self) {
        let keep = if self.is_passing {
            KEEP_WHILE_PASSING
        } else {
            KEEP_WHILE_FAILING
        };
        if self.looked_up.is_some_and(|at| at.elapsed() < keep) {
            return;
        }
        if let Ok(Ok(found)) = timeout(
            LOOKUP_DEADLINE,
            lookup_host((self.host.as_str(), self.port)),
        )
        .await
        {
            let found: Vec<_> = found.collect();
            if !found.is_empty() {
                self.addresses = found;
            }
        }
        self.looked_up = Some(Instant::now());
    }
}
