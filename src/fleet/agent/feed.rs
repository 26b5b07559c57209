//! What the fleet hands to a controller.

use std::{sync::Arc, time::Duration};

use cutover_core::state::observed::HookClaims;
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::timeout,
};

use crate::fleet::{Error, Fleet, Head, Release, Stage};

const REFRESH_PATIENCE: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct FleetSnapshot {
    /// What this host is to run. Once it has had one, it never has none.
    pub release: Option<Arc<Release>>,
    /// As last seen, with this host's wave in the latest release.
    pub head: Option<Head>,
    pub wave: Option<u32>,
    /// Why the release may be out of date, or why the fleet may not know of this host.
    pub error: Option<String>,
    pub hook_claims: Arc<HookClaims>,
}

impl FleetSnapshot {
    /// What the store has now for the host of this name, or with none, the latest release.
    pub async fn fetch(fleet: &Fleet, host: Option<&str>) -> Result<Self, Error> {
        let head = fleet
            .state()
            .await?
            .ok_or_else(|| Error::Refused("nothing has been published there".into()))?;
        let wave = match host {
            Some(host) => head
                .latest
                .wave_of(host, fleet.ticket(&head.latest, host).await?),
            None => None,
        };
        let record = if host.is_some() {
            head.assigned(wave)
        } else {
            Some(&head.latest)
        };
        let record = record.ok_or_else(|| {
            Error::Refused(format!(
                "no release has finished yet; release {} {}",
                head.latest.number, head.latest.stage
            ))
        })?;
        let release = Some(Arc::new(fleet.release(record).await?));
        Ok(Self {
            release,
            head: Some(head),
            wave,
            ..Self::default()
        })
    }

    /// Why the host does not run the latest release. Empty if it does, and all is well with that.
    pub fn status_message(&self) -> String {
        let Some(Head { latest, .. }) = &self.head else {
            return String::new();
        };
        let has_latest = self
            .release
            .as_ref()
            .is_some_and(|release| release.id == latest.id);
        let news = format!("release {} {}", latest.number, latest.stage);
        match (&latest.stage, self.wave) {
            (Stage::Failed { .. }, _) => news,
            _ if has_latest => String::new(),
            (Stage::Rolling(_), Some(wave)) => format!("{news}, and this host is in wave {wave}"),
            (Stage::Rolling(_), None) => format!("{news}, and this host takes it after the last"),
            _ => news,
        }
    }
}

/// The controller's end.
#[derive(Clone)]
pub struct FleetWatch {
    supply: watch::Sender<FleetSnapshot>,
    refresh: mpsc::Sender<oneshot::Sender<()>>,
}

impl FleetWatch {
    pub(super) fn open(
        first: FleetSnapshot,
    ) -> (
        Self,
        watch::Sender<FleetSnapshot>,
        mpsc::Receiver<oneshot::Sender<()>>,
    ) {
        let (supply, (refresh, refreshes)) = (watch::Sender::new(first), mpsc::channel(64));
        (
            Self {
                supply: supply.clone(),
                refresh,
            },
            supply,
            refreshes,
        )
    }

    /// One that never changes.
    pub fn fixed(supply: FleetSnapshot) -> Self {
        Self::open(supply).0
    }

    pub fn subscribe(&self) -> watch::Receiver<FleetSnapshot> {
        self.supply.subscribe()
    }

    pub fn snapshot(&self) -> FleetSnapshot {
        self.supply.borrow().clone()
    }

    /// Afterwards the supply is no older than this call, or it has a trouble.
    pub async fn refresh(&self) {
        let (done, is_done) = oneshot::channel();
        let is_asked = self.refresh.try_send(done).is_ok();
        if self.supply.borrow().error.is_some() || self.refresh.is_closed() {
            return;
        }
        if !is_asked || timeout(REFRESH_PATIENCE, is_done).await.is_err() {
            self.supply.send_modify(|supply| {
                supply
                    .error
                    .get_or_insert_with(|| "the store is slow to answer".to_owned());
            });
        }
    }
}
