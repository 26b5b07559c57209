//! A host's part in the fleet. Its duties run side by side, so that none waits for another.

mod cache;
mod feed;
mod follower;
mod hooks;
mod membership;
pub mod steering;

use std::{
    net::{IpAddr, UdpSocket},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

pub use cache::refuse_newer;
use cutover_core::{manifest::HostFacts, state::status::Status};
pub use feed::{FleetSnapshot, FleetWatch};
pub use hooks::HookResult;
use tokio::sync::{mpsc, oneshot, watch};

use self::membership::Standing;
use super::{Fleet, leader::campaign};
use crate::adapters::kv::StoreUrl;

pub const DEFAULT_LEASE: Duration = Duration::from_secs(20);

/// The statuses that the agent reports for its host. It is `None` before the first pass.
type Statuses = watch::Receiver<Option<Arc<Status>>>;

pub struct Settings {
    pub fleet: Fleet,
    pub host: HostFacts,
    /// Where other hosts can reach this one.
    pub address: String,
    pub lease: Duration,
    /// In the state directory.
    pub folder: PathBuf,
    /// It will exit once converged, so it neither reports nor conducts.
    pub is_visitor: bool,
}

pub struct Agent {
    settings: Settings,
    supply: watch::Sender<FleetSnapshot>,
    refreshes: mpsc::Receiver<oneshot::Sender<()>>,
}

impl Agent {
    /// The feed has `first` until the agent runs.
    pub fn new(settings: Settings, first: FleetSnapshot) -> (Self, FleetWatch) {
        let (feed, supply, refreshes) = FleetWatch::open(first);
        (
            Self {
                settings,
                supply,
                refreshes,
            },
            feed,
        )
    }

    /// Never ends. To drop it leaves the lease to run out, so that a restart goes unnoticed.
    pub async fn run(self, statuses: Statuses) {
        let Self {
            settings,
            supply,
            refreshes,
        } = self;
        let top = settings.fleet.follow_head();
        let (standing_to, standing) = watch::channel(Standing::default());
        let conduct = async {
            let lease = || standing.borrow().lease.clone();
            if !settings.is_visitor {
                campaign(
                    &settings.fleet,
                    &settings.host.name,
                    top.clone(),
                    lease,
                    settings.lease,
                )
                .await;
            }
        };
        tokio::join!(
            membership::keep(&settings, statuses.clone(), standing_to),
            follower::follow(
                &settings,
                top.clone(),
                standing.clone(),
                statuses.clone(),
                &supply,
                refreshes
            ),
            hooks::take_turns(&settings, standing.clone(), statuses, &supply),
            conduct,
        );
    }
}

/// This host's address on its way to the store, unless the store is reached by loopback.
pub async fn default_address(url: &StoreUrl) -> Option<IpAddr> {
    for endpoint in &url.endpoints {
        for peer in tokio::net::lookup_host(endpoint)
            .await
            .into_iter()
            .flatten()
        {
            // To connect a datagram socket only chooses a route, and sends nothing.
            let socket = UdpSocket::bind(if peer.is_ipv4() {
                "0.0.0.0:0"
            } else {
                "[::]:0"
            });
            let own =
                socket.and_then(|socket| socket.connect(peer).and_then(|()| socket.local_addr()));
            if let Some(own) = own.ok().filter(|own| !own.ip().is_loopback()) {
                return Some(own.ip());
            }
        }
    }
    None
}
