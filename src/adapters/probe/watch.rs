//! The task that probes one target.

use std::{net::SocketAddr, path::Path, sync::Arc, time::Duration};

use cutover_core::{
    base::Address,
    manifest::{Endpoint, Health, Protocol},
    plan::{Probe, ProbeTarget},
    state::observed::{AppAddress, ProbeState},
};
use tokio::{sync::watch::Receiver, time::sleep};

use super::{
    OwnSocket,
    check::{Check, Miss},
    link::Link,
    pace::Pace,
    resolve::NamedHost,
    tally::Tally,
};
use crate::adapters::os::system;

/// Long enough for an application that is making its socket anew.
const SECOND_CHANCE: Duration = Duration::from_millis(20);

enum Route {
    Direct(Address),
    Linked(Link),
    Named(NamedHost),
}

impl Route {
    async fn probe(&mut self, check: &Check<'_>) -> Result<Address, Miss> {
        let address = match self {
            Self::Direct(address) => address.clone(),
            Self::Linked(link) => {
                link.renew().await?;
                Address::Unix(link.path.clone())
            }
            Self::Named(host) => return Box::pin(host.probe(check)).await,
        };
        check.run(&address).await.map(|()| address)
    }
}

pub(super) struct Watch {
    route: Route,
    protocol: Protocol,
    tally: Tally,
    pace: Pace,
}

impl Watch {
    pub(super) fn new(target: &Probe, link_dir: &Path, own_socket: &OwnSocket, pace: Pace) -> Self {
        let route = match &target.target {
            ProbeTarget::Container(AppAddress::Socket(socket)) => Route::Linked(Link {
                id: target.instance.clone(),
                socket: socket.clone(),
                path: link_dir.join(target.instance.as_str()),
                own_socket: own_socket.clone(),
            }),
            ProbeTarget::Container(AppAddress::Port(address)) => {
                Route::Direct(Address::Tcp(*address))
            }
            ProbeTarget::Endpoint(Endpoint::Unix(path)) => {
                Route::Direct(Address::Unix(path.clone()))
            }
            ProbeTarget::Endpoint(Endpoint::Tcp { host, port }) => match host.parse() {
                Ok(ip) => Route::Direct(Address::Tcp(SocketAddr::new(ip, *port))),
                Err(_) => {
                    Route::Named(NamedHost::new(host.clone(), *port, target.serving.as_ref()))
                }
            },
        };
        Self {
            route,
            protocol: target.protocol,
            tally: Tally::new(target.serving.clone()),
            pace,
        }
    }

    /// Runs until the sender of `settings` is dropped, and reports each change of condition.
    pub(super) async fn run(
        mut self,
        mut settings: Receiver<Arc<Health>>,
        report: impl Fn(&ProbeState),
    ) {
        let mut reported = None;
        loop {
            let health = settings.borrow_and_update().clone();
            let probing = async {
                loop {
                    let passed = self.probe(&health).await;
                    if let Some(condition) = self
                        .tally
                        .condition()
                        .filter(|now| Some(*now) != reported.as_ref())
                    {
                        report(condition);
                        reported = Some(condition.clone());
                    }
                    match self.tally.condition() {
                        Some(ProbeState::Starting { .. }) if passed => {
                            tokio::task::yield_now().await
                        }
                        Some(ProbeState::Starting { .. }) => {
                            sleep(self.pace.while_starting(health.interval)).await
                        }
                        _ => sleep(self.pace.steady(health.interval)).await,
                    }
                }
            };
            tokio::select! {
                biased;
                changed = settings.changed() => if changed.is_err() { return },
                () = probing => {}
            }
        }
    }

    /// Returns whether it passed.
    async fn probe(&mut self, health: &Health) -> bool {
        let check = Check::new(self.protocol, health, None);
        let mut may_retry = self.tally.trusted_address().is_some();
        loop {
            match self.route.probe(&check).await {
                Ok(address) => {
                    self.tally.pass(address, health);
                    return true;
                }
                Err(miss) if miss.refused && std::mem::take(&mut may_retry) => {
                    sleep(SECOND_CHANCE).await
                }
                Err(miss) => {
                    self.tally
                        .miss(check.finding(&miss), miss.refused, health, system::now());
                    return false;
                }
            }
        }
    }
}
