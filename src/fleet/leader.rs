//! The one host that reads every report, and opens the next wave or fails the release.

use std::time::Duration;

use cutover_core::manifest::Outline;
use serde::{Deserialize, Serialize};
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until},
};

use super::{
    DEFAULT_LEASE, DEFAULT_PATIENCE, Error, Fleet, Head, HostReports, Stage, Stalls,
    format::{decode, encode},
    head::{Pace, entry_in},
    keys,
    verdict::{Evidence, judge},
};
use crate::adapters::kv::{Backoff, Lease, Seen, Version, Write};

/// Candidates wait up to this long, so that the first has usually won before the second tries.
const HESITATION: Duration = Duration::from_secs(1);
/// Reports that come in a rush are judged together.
const BETWEEN_LOOKS: Duration = Duration::from_millis(25);
const LOOK_AT_STALLS_EVERY: Duration = Duration::from_secs(1);

#[derive(PartialEq, Serialize, Deserialize)]
pub struct Conductor {
    pub host: String,
    /// Tells this process from the one before a restart.
    pub run: String,
}

fn holder(seen: &Seen) -> Option<Conductor> {
    decode(keys::CONDUCTOR, &entry_in(seen, keys::CONDUCTOR)?.value).ok()
}

/// Takes the post whenever it is free, and conducts while it holds it. Never ends.
pub(super) async fn campaign(
    fleet: &Fleet,
    host: &str,
    mut top: watch::Receiver<Seen>,
    lease: impl Fn() -> Option<Lease>,
    grace: Duration,
) {
    let me = Conductor {
        host: host.to_owned(),
        run: format!("{:016x}", fastrand::u64(..)),
    };
    let is_mine = |seen: &Seen| holder(seen).as_ref() == Some(&me);
    let is_open = |seen: &Seen| {
        seen.listing.is_some()
            && seen.trouble.is_none()
            && (entry_in(seen, keys::CONDUCTOR).is_none()
                || holder(seen).is_some_and(|holder| holder.host == host))
    };
    let mut backoff = Backoff::default();
    while top.wait_for(is_open).await.is_ok() {
        if is_mine(&top.borrow()) {
            tracing::info!("this host now conducts the fleet's releases");
            tokio::select! {
                () = conduct(fleet, top.clone(), grace) => {}
                _ = top.wait_for(|seen| !is_mine(seen) || seen.trouble.is_some()) => {}
            }
            continue;
        }
        sleep(HESITATION.mul_f64(fastrand::f64())).await;
        let seen = top.borrow().clone();
        let Some(lease) = lease().filter(|_| is_open(&seen) && !is_mine(&seen)) else {
            continue;
        };
        let expected = [(
            keys::CONDUCTOR,
            Version::of(entry_in(&seen, keys::CONDUCTOR)),
        )];
        match fleet
            .store
            .commit(
                &expected,
                vec![Write::Hold(keys::CONDUCTOR.into(), encode(&me), lease)],
            )
            .await
        {
            Ok(_) => backoff.reset(),
            Err(_) => backoff.wait().await,
        }
    }
}

/// For a command that waits: conducts while no host does, as when the last one has died. Never ends.
pub async fn stand_in(fleet: &Fleet, mut top: watch::Receiver<Seen>) {
    let is_vacant = |seen: &Seen| {
        seen.listing.is_some()
            && seen.trouble.is_none()
            && entry_in(seen, keys::CONDUCTOR).is_none()
    };
    while top.wait_for(is_vacant).await.is_ok() {
        tokio::select! {
            () = conduct(fleet, top.clone(), DEFAULT_LEASE) => {}
            _ = top.wait_for(|seen| !is_vacant(seen)) => {}
        }
    }
}

/// An outage that has brought a new conductor may have ended other leases too, so for `grace`
/// silence proves nothing.
async fn conduct(fleet: &Fleet, mut top: watch::Receiver<Seen>, grace: Duration) {
    let trusts_silence_at = Instant::now() + grace;
    let is_rolling = |seen: &Seen| matches!(Head::from_seen(seen), Ok(Some(head)) if matches!(head.latest.stage, Stage::Rolling(_)));
    let mut backoff = Backoff::default();
    while top.wait_for(is_rolling).await.is_ok() {
        match see_through(fleet, &mut top, trusts_silence_at).await {
            Ok(()) => backoff.reset(),
            Err(error) => {
                tracing::debug!("cannot conduct the release: {error}");
                backoff.wait().await;
            }
        }
    }
}

/// Returns when the release that is rolling now no longer is.
async fn see_through(
    fleet: &Fleet,
    top: &mut watch::Receiver<Seen>,
    trusts_silence_at: Instant,
) -> Result<(), Error> {
    let Some(first) = Head::from_seen(&top.borrow())? else {
        return Ok(());
    };
    let tickets = fleet.tickets(&first.latest).await?;
    let outline = match fleet.release(&first.latest).await {
        // No host can take it either, which fails it in time.
        Err(Error::Damaged(_)) => Outline::default(),
        release => Outline::of(&release?.texts),
    };
    let (mut hosts, mut census, mut stalls) = (
        fleet.follow_hosts(),
        HostReports::default(),
        Stalls::default(),
    );
    loop {
        let (seen, reports) = (
            top.borrow_and_update().clone(),
            hosts.borrow_and_update().clone(),
        );
        let Some(mut head) =
            Head::from_seen(&seen)?.filter(|head| head.latest.id == first.latest.id)
        else {
            return Ok(());
        };
        let Stage::Rolling(rolling) = &head.latest.stage else {
            return Ok(());
        };
        let trusts_silence = Instant::now() >= trusts_silence_at;
        let verdict = reports
            .listing
            .filter(|_| reports.trouble.is_none())
            .and_then(|listing| {
                census.update(&listing);
                if tickets.values().max() != Some(&rolling.waves) {
                    return Some(Stage::Failed {
                        reason: "its waves are missing from the store".to_owned(),
                    });
                }
                // A pause is how a person gets the time to mend a host.
                let due = (census.hosts.iter()).filter(|(name, _)| {
                    rolling.pace != Pace::Paused && rolling.is_open_to(name, &tickets)
                });
                let patience = rolling.patience.unwrap_or(DEFAULT_PATIENCE);
                let overdue =
                    stalls.overdue(&head.latest, due, patience, Instant::now().into_std());
                let (id, outline, tickets, census) = (&head.latest.id, &outline, &tickets, &census);
                judge(
                    rolling,
                    &Evidence {
                        id,
                        outline,
                        tickets,
                        census,
                        trusts_silence,
                        overdue,
                    },
                )
            });
        if let Some(stage) = verdict {
            head.latest.stage = stage;
            let expected = [(keys::HEAD, Version::of(entry_in(&seen, keys::HEAD)))];
            if fleet.store.commit(&expected, head.writes()).await? {
                tracing::info!("release {} {}", head.latest.number, head.latest.stage);
            }
        }
        sleep(BETWEEN_LOOKS).await;
        tokio::select! {
            _ = top.changed() => {}
            _ = hosts.changed() => {}
            () = sleep_until(trusts_silence_at), if !trusts_silence => {}
            () = sleep(LOOK_AT_STALLS_EVERY), if !stalls.is_empty() => {}
        }
    }
}
