//! Keeps the host's lease, and its presence under it.

use std::time::Duration;

use cutover_core::state::status::Status;
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};

use super::{Settings, Statuses, cache};
use crate::{
    adapters::kv::{Backoff, Lease, Version, Write},
    fleet::{
        Error,
        format::{decode, encode},
        keys,
        report::Presence,
    },
};

/// A controller that has just started has seen nothing ready yet, though Envoy serves on. Until it
/// converges, or for this long, what the last one offered stands.
const FIRST_LOOK: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Standing {
    /// `None` until the host is present under its name.
    pub lease: Option<Lease>,
    /// Rises whenever the store may have lost what this host wrote.
    pub arrivals: u64,
    pub trouble: Option<String>,
}

struct Membership<'a> {
    settings: &'a Settings,
    id: String,
    lease: Option<Lease>,
    /// What the store holds under `lease`.
    written: Option<Presence>,
    arrivals: u64,
    renews_at: Instant,
    first_look_until: Option<Instant>,
}

/// Never ends.
pub async fn keep(settings: &Settings, mut statuses: Statuses, standing: watch::Sender<Standing>) {
    let mut member = Membership {
        settings,
        id: cache::identity(&settings.folder).await,
        lease: None,
        written: None,
        arrivals: 0,
        renews_at: Instant::now(),
        first_look_until: Some(Instant::now() + FIRST_LOOK),
    };
    let mut backoff = Backoff::within(settings.lease / 4);
    loop {
        let status = statuses.borrow_and_update().clone();
        let trouble = member
            .step(status.as_deref())
            .await
            .err()
            .map(|error| error.to_string());
        let lease = member
            .lease
            .clone()
            .filter(|_| member.written.is_some() || settings.is_visitor);
        let now = Standing {
            lease,
            arrivals: member.arrivals,
            trouble: trouble.clone(),
        };
        standing.send_if_modified(|before| std::mem::replace(before, now) != *before);
        if trouble.is_some() {
            backoff.wait().await;
            continue;
        }
        backoff.reset();
        tokio::select! {
            () = sleep_until(member.renews_at) => {}
            Ok(()) = statuses.changed() => {}
        }
    }
}

impl Membership<'_> {
    async fn step(&mut self, status: Option<&Status>) -> Result<(), Error> {
        let Settings {
            fleet,
            host,
            address,
            is_visitor,
            ..
        } = self.settings;
        let (lease, is_renewed) = self.lease().await?;
        self.first_look_until.take_if(|until| {
            Instant::now() >= *until || status.is_some_and(|status| status.converged)
        });
        if *is_visitor
            || (!is_renewed
                && self
                    .written
                    .as_ref()
                    .is_some_and(|old| *old == self.presence(old, status)))
        {
            return Ok(());
        }

        // Read at each renewal too, since keys can be deleted from under a lease.
        let key = format!("{}{}", keys::PRESENCES, host.name);
        let entry = fleet.store.get(&key).await?;
        let stored: Option<Presence> = entry
            .as_ref()
            .and_then(|entry| decode(&key, &entry.value).ok());
        self.written
            .take_if(|_| stored.as_ref().is_none_or(|stored| stored.id != self.id));
        if let Some(other) = stored.as_ref().filter(|stored| stored.id != self.id) {
            let (name, other) = (&host.name, &other.address);
            return Err(Error::Refused(format!(
                "the host at {other} is also named {name}; give each its own --node"
            )));
        }
        let earlier = Presence {
            id: self.id.clone(),
            address: address.clone(),
            ..stored.clone().unwrap_or_default()
        };
        let presence = self.presence(&earlier, status);
        if self.written.is_none() || stored.as_ref() != Some(&presence) {
            let hold = Write::Hold(key.clone(), encode(&presence), lease);
            if !fleet
                .store
                .commit(&[(&key, Version::of(entry.as_ref()))], vec![hold])
                .await?
            {
                self.renews_at = Instant::now();
                return Ok(());
            }
        }
        self.arrivals += u64::from(self.written.replace(presence).is_none());
        Ok(())
    }

    fn presence(&self, earlier: &Presence, status: Option<&Status>) -> Presence {
        let mut presence = earlier.clone();
        status.inspect(|status| presence.update(status));
        if self.first_look_until.is_some() && !earlier.services.is_empty() {
            presence.services.clone_from(&earlier.services);
        }
        presence
    }

    /// Also says whether it has just been granted or renewed.
    async fn lease(&mut self) -> Result<(Lease, bool), Error> {
        let Settings {
            fleet, lease: ttl, ..
        } = self.settings;
        let lease = match self.lease.clone() {
            Some(lease) if Instant::now() < self.renews_at => return Ok((lease, false)),
            Some(lease) if fleet.store.renew(&lease).await? => lease,
            _ => {
                (self.lease, self.written) = (None, None);
                self.lease.insert(fleet.store.grant(*ttl).await?).clone()
            }
        };
        self.renews_at = Instant::now() + ttl.mul_f64(0.2 + 0.1 * fastrand::f64());
        Ok((lease, true))
    }
}
