//! Probes an endpoint that is given by host name: resolves the name, and finds an address that
//! passes the check.

use std::{net::SocketAddr, time::Duration};

use cutover_core::base::Address;
use tokio::{
    net::lookup_host,
    time::{Instant, timeout},
};

use super::check::{Check, CheckFailure};

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);
/// How long resolved addresses are cached, depending on whether the last probe passed.
const TTL_WHILE_PASSING: Duration = Duration::from_secs(5);
const TTL_WHILE_FAILING: Duration = Duration::from_millis(250);
const MAX_ADDRESSES_TRIED: usize = 8;

pub(super) struct NamedHost {
    host: String,
    port: u16,
    /// The addresses from the last lookup that succeeded.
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

    /// Tries the addresses in turn, and returns the first that passes. If none does, a refused
    /// connection is reported only if every address refused, because a refusal fails a target at
    /// once.
    pub(super) async fn probe(&mut self, check: &Check<'_>) -> Result<Address, CheckFailure> {
        self.look_up().await;
        self.addresses
            .sort_by_key(|address| (Some(*address) != self.chosen, *address));
        let mut to_report: Option<CheckFailure> = None;
        for address in self.addresses.iter().take(MAX_ADDRESSES_TRIED) {
            match check.run(&Address::Tcp(*address)).await {
                Ok(()) => {
                    self.chosen = Some(*address);
                    self.is_passing = true;
                    return Ok(Address::Tcp(*address));
                }
                Err(failure)
                    if to_report
                        .as_ref()
                        .is_none_or(|first| first.refused && !failure.refused) =>
                {
                    to_report = Some(failure);
                }
                Err(_) => {}
            }
        }
        self.is_passing = false;
        Err(to_report.unwrap_or_else(|| {
            CheckFailure::new(format!("the name {} does not resolve", self.host))
        }))
    }

    async fn look_up(&mut self) {
        let ttl = if self.is_passing {
            TTL_WHILE_PASSING
        } else {
            TTL_WHILE_FAILING
        };
        if self.looked_up.is_some_and(|at| at.elapsed() < ttl) {
            return;
        }
        if let Ok(Ok(found)) =
            timeout(LOOKUP_TIMEOUT, lookup_host((self.host.as_str(), self.port))).await
        {
            let found: Vec<_> = found.collect();
            if !found.is_empty() {
                self.addresses = found;
            }
        }
        self.looked_up = Some(Instant::now());
    }
}
