//! The hosts of a fleet, as they have reported.

use std::collections::BTreeMap;

use cutover_core::manifest::HostFacts;
use tokio::sync::watch;

use super::{
    Error, Fleet, Record, Report,
    format::decode,
    keys,
    report::{Dated, Presence},
    waves::Tickets,
};
use crate::adapters::kv::{Listing, Seen, Version};

#[derive(Debug, Default)]
pub struct HostReports {
    pub hosts: BTreeMap<String, Member>,
}

#[derive(Clone, Debug)]
pub struct Member {
    pub report: Report,
    pub reported_at: String,
    /// Its lease has not run out.
    pub is_live: bool,
    pub(super) version: Version,
}

impl Member {
    pub fn facts(&self, name: &str) -> HostFacts {
        HostFacts {
            name: name.to_owned(),
            labels: self.report.labels.clone(),
        }
    }

    pub fn runs(&self, record: &Record) -> bool {
        self.report.release_id.as_ref() == Some(&record.id)
    }
}

impl HostReports {
    /// Takes in a listing from [`Fleet::follow_hosts`], and decodes only what is new in it. A host
    /// whose report cannot be understood is left out.
    pub fn update(&mut self, listing: &Listing) {
        let [reports, presences] =
            [keys::REPORTS, keys::PRESENCES].map(|prefix| keys::within(keys::HOSTS, prefix));
        let mut known = std::mem::take(&mut self.hosts);
        let members = listing.iter().filter_map(|(key, entry)| {
            let name = key.strip_prefix(reports)?;
            let is_live = listing.contains_key(&format!("{presences}{name}"));
            let member = known
                .remove(name)
                .filter(|member| member.version == entry.version)
                .or_else(|| {
                    let Dated { at, report } = decode(key, &entry.value).ok()?;
                    Some(Member {
                        report,
                        reported_at: at,
                        is_live,
                        version: entry.version,
                    })
                })?;
            Some((name.to_owned(), Member { is_live, ..member }))
        });
        self.hosts = members.collect();
    }

    pub fn live(&self) -> impl Iterator<Item = (HostFacts, &Member)> {
        let live = self.hosts.iter().filter(|(_, member)| member.is_live);
        live.map(|(name, member)| (member.facts(name), member))
    }
}

impl Fleet {
    pub async fn host_reports(&self) -> Result<HostReports, Error> {
        let mut census = HostReports::default();
        census.update(&self.store.list(keys::HOSTS).await?);
        Ok(census)
    }

    /// Every report. This is for the conductor and for a person's command, never for each host.
    pub fn follow_hosts(&self) -> watch::Receiver<Seen> {
        self.store.follow(keys::HOSTS)
    }

    /// For an ingress: wakes only when a host comes, goes, is drained or changes what it has ready.
    /// [`Presence::all`] reads the listing.
    pub fn follow_presences(&self) -> watch::Receiver<Seen> {
        self.store.follow(keys::PRESENCES)
    }

    /// The wave of each host that a release changes, as published. See [`Record::wave_of`].
    pub async fn tickets(&self, record: &Record) -> Result<Tickets, Error> {
        let listing = self.store.list(&keys::tickets(&record.id)).await?;
        let ticket = |(name, entry): (String, crate::adapters::kv::Entry)| {
            Ok((
                name.clone(),
                decode(&format!("the wave of {name}"), &entry.value)?,
            ))
        };
        listing.into_iter().map(ticket).collect()
    }

    pub(super) async fn ticket(&self, record: &Record, name: &str) -> Result<Option<u32>, Error> {
        let entry = self.store.get(&(keys::tickets(&record.id) + name)).await?;
        entry
            .map(|entry| decode(&format!("the wave of {name}"), &entry.value))
            .transpose()
    }
}

impl Presence {
    /// By the host's name, out of a listing from [`Fleet::follow_presences`].
    pub fn all(listing: &Listing) -> BTreeMap<String, Self> {
        listing
            .iter()
            .filter_map(|(name, entry)| Some((name.clone(), decode(name, &entry.value).ok()?)))
            .collect()
    }
}
