//! Takes the release that the head assigns to this host, and reports how it fares.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{mpsc, oneshot, watch},
    time::{Instant, sleep_until},
};

use super::{FleetSnapshot, Settings, Statuses, cache, membership::Standing};
use crate::{
    adapters::{
        kv::{Backoff, Seen, Version, Write},
        os::system,
    },
    fleet::{
        Error, Head, Record, Release, Report, Stage, format::encode, head::entry_in, keys,
        report::Dated,
    },
};

/// How long a change that is only of interest to people may wait.
const DETAILS_EVERY: Duration = Duration::from_secs(2);
const REPORT_AT_LEAST_EVERY: Duration = Duration::from_secs(3600);

struct Follower<'a> {
    settings: &'a Settings,
    supply: &'a watch::Sender<FleetSnapshot>,
    standing: watch::Receiver<Standing>,
    /// `None` until the store has answered.
    known: Option<(Option<Head>, Version)>,
    /// The watch's last word on the head.
    watched: Option<Version>,
    /// A release's id, and this host's ticket for it.
    ticket: Option<(String, Option<u32>)>,
    /// The last finished release that this host ran.
    good: Option<Arc<Release>>,
    report: Report,
    sent: Option<Sent>,
}

struct Sent {
    report: Report,
    at: Instant,
    arrivals: u64,
}

/// Never ends.
pub async fn follow(
    settings: &Settings,
    mut top: watch::Receiver<Seen>,
    standing: watch::Receiver<Standing>,
    mut statuses: Statuses,
    supply: &watch::Sender<FleetSnapshot>,
    mut refreshes: mpsc::Receiver<oneshot::Sender<()>>,
) {
    let first = supply.borrow().release.clone();
    let report = Report::opening(settings.host.labels.clone(), first.as_deref());
    let good = resume(settings, first).await;
    let mut follower = Follower {
        settings,
        supply,
        standing,
        known: None,
        watched: None,
        ticket: None,
        good,
        report,
        sent: None,
    };
    let (mut backoff, mut askers, mut has_failed) = (Backoff::default(), Vec::new(), false);
    loop {
        askers.extend(std::iter::from_fn(|| refreshes.try_recv().ok()));
        let seen = top.borrow_and_update().clone();
        let membership = follower.standing.borrow_and_update().trouble.clone();
        let taken = follower.take(&seen, has_failed || !askers.is_empty()).await;
        if let Some(status) = statuses.borrow_and_update().as_deref() {
            follower.report.update(status);
        }
        // Even a host that cannot get its release says where it is.
        let reported = follower.report_if_due().await;
        let failure = taken.and(reported).err().map(|error| error.to_string());
        has_failed = failure.is_some();
        follower.announce(failure.or(seen.trouble).or(membership));
        askers.clear();
        if has_failed {
            backoff.wait().await;
            continue;
        }
        backoff.reset();
        let due = follower.report_is_due_at();
        tokio::select! {
            Ok(()) = top.changed() => {}
            Ok(()) = follower.standing.changed() => {}
            Ok(()) = statuses.changed() => {}
            Some(asker) = refreshes.recv() => askers.push(asker),
            () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {}
        }
    }
}

/// Gives the last good release of an earlier run. Unless this run began with the cached release, the
/// cache is older than what the host runs, or of another fleet, and a restart must not return to it.
async fn resume(settings: &Settings, first: Option<Arc<Release>>) -> Option<Arc<Release>> {
    if first.is_some() && !settings.is_visitor {
        return cache::good(&settings.folder);
    }
    cache::forget_releases(&settings.folder);
    cache::keep(&settings.folder, first?).await;
    None
}

impl Follower<'_> {
    async fn take(&mut self, seen: &Seen, must_ask: bool) -> Result<(), Error> {
        self.learn_head(seen, must_ask).await?;
        let Some((Some(head), _)) = self.known.clone() else {
            return Ok(());
        };
        let wave = self.wave(&head.latest).await?;
        let current = self.supply.borrow().release.clone();
        let release = match head.assigned(wave) {
            Some(record) => match current
                .iter()
                .chain(&self.good)
                .find(|held| held.id == record.id)
            {
                Some(held) => Some(held.clone()),
                None => Some(Arc::new(self.settings.fleet.release(record).await?)),
            },
            // Either no release has finished yet, or the store has lost those that did.
            None => self.good.clone().or(current.clone()),
        };
        let differs = |old: &Option<Arc<Release>>, new: &Release| {
            old.as_ref().is_none_or(|old| old.id != new.id)
        };
        if let Some(new) = release.as_ref().filter(|new| differs(&current, new)) {
            let is_on_trial =
                new.id == head.latest.id && matches!(head.latest.stage, Stage::Rolling(_));
            self.begin(new, is_on_trial).await?;
        }
        let finished = release
            .clone()
            .filter(|release| head.good().is_some_and(|good| good.id == release.id));
        self.supply.send_if_modified(|supply| {
            let new = FleetSnapshot {
                release,
                head: Some(head),
                wave,
                ..supply.clone()
            };
            std::mem::replace(supply, new) != *supply
        });
        if let Some(good) = finished.filter(|new| differs(&self.good, new)) {
            cache::keep_good(&self.settings.folder, good.clone()).await;
            self.good = Some(good);
        }
        Ok(())
    }

    /// The watch can be behind a direct read, so it is believed only when it moves forward.
    async fn learn_head(&mut self, seen: &Seen, must_ask: bool) -> Result<(), Error> {
        let entry = entry_in(seen, keys::HEAD);
        let watched = seen.listing.as_ref().map(|_| Version::of(entry));
        let news = watched.filter(|_| std::mem::replace(&mut self.watched, watched) != watched);
        match news {
            Some(version)
                if !must_ask
                    && self
                        .known
                        .as_ref()
                        .is_none_or(|(_, known)| version > *known) =>
            {
                self.known = Some((Head::from_entry(entry)?, version));
            }
            None if !must_ask => {}
            _ => self.known = Some(self.settings.fleet.versioned_head().await?),
        }
        Ok(())
    }

    async fn wave(&mut self, latest: &Record) -> Result<Option<u32>, Error> {
        if matches!(latest.stage, Stage::Rolling(_))
            && self.ticket.as_ref().is_none_or(|(id, _)| *id != latest.id)
        {
            let ticket = self
                .settings
                .fleet
                .ticket(latest, &self.settings.host.name)
                .await?;
            self.ticket = Some((latest.id.clone(), ticket));
        }
        let ticket = self
            .ticket
            .as_ref()
            .filter(|(id, _)| *id == latest.id)
            .and_then(|(_, ticket)| *ticket);
        Ok(latest.wave_of(&self.settings.host.name, ticket))
    }

    /// An unproven release is reported before it is run. One that killed a host before it could
    /// report would otherwise pass over it as already silent, and go on to the next.
    async fn begin(&mut self, release: &Arc<Release>, is_on_trial: bool) -> Result<(), Error> {
        let opening = Report::opening(self.settings.host.labels.clone(), Some(release));
        let report = Report {
            traffic: self.report.traffic.clone(),
            drained: self.report.drained,
            ..opening
        };
        if is_on_trial && !self.settings.is_visitor {
            let standing = self.standing.borrow().clone();
            if standing.lease.is_none() {
                return Err(Error::Refused(
                    standing
                        .trouble
                        .unwrap_or_else(|| "joining the fleet".to_owned()),
                ));
            }
            self.send(report.clone()).await?;
        }
        cache::keep(&self.settings.folder, release.clone()).await;
        tracing::info!("taking release {}", release.number);
        self.report = report;
        Ok(())
    }

    /// `None` while the host may not report.
    fn report_is_due_at(&self) -> Option<Instant> {
        let standing = self.standing.borrow();
        let may_report = standing.lease.is_some() && !self.settings.is_visitor;
        may_report.then(|| {
            match self
                .sent
                .as_ref()
                .filter(|sent| sent.arrivals == standing.arrivals)
            {
                Some(sent) if sent.report == self.report => sent.at + REPORT_AT_LEAST_EVERY,
                Some(sent) if !self.report.is_news_beside(&sent.report) => sent.at + DETAILS_EVERY,
                _ => Instant::now(),
            }
        })
    }

    async fn report_if_due(&mut self) -> Result<(), Error> {
        match self.report_is_due_at() {
            Some(due) if due <= Instant::now() => self.send(self.report.clone()).await,
            _ => Ok(()),
        }
    }

    async fn send(&mut self, report: Report) -> Result<(), Error> {
        let (arrivals, dated) = (
            self.standing.borrow().arrivals,
            Dated {
                at: system::rfc3339(system::now()),
                report,
            },
        );
        // After a failure the store may hold either.
        self.sent = None;
        let key = format!("{}{}", keys::REPORTS, self.settings.host.name);
        self.settings
            .fleet
            .store
            .write(&[Write::Put(key, encode(&dated))])
            .await?;
        self.sent = Some(Sent {
            report: dated.report,
            at: Instant::now(),
            arrivals,
        });
        Ok(())
    }

    fn announce(&self, trouble: Option<String>) {
        self.supply.send_if_modified(|supply| {
            let is_emptied = matches!(self.known, Some((None, _))) && supply.release.is_some();
            let trouble = trouble.or_else(|| {
                is_emptied.then(|| "the store holds no release; publish again".to_owned())
            });
            std::mem::replace(&mut supply.error, trouble) != supply.error
        });
    }
}
