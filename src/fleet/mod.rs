//! Many hosts that follow one release, through etcd or Consul.
//!
//! It stands beside the controller. A host's [`Agent`] hands the controller manifest text through a
//! [`FleetWatch`], and reports the controller's status. Nothing here knows the kinds in a release.
//!
//! Each host watches one small key, the head, which says which release is in force and which wave
//! is open. One elected host, the conductor, watches the reports and moves the head on. Every change
//! of the head is a compare-and-swap, so two conductors at once do no harm.

mod agent;
mod challenges;
mod discovery;
mod format;
mod head;
mod host_reports;
pub mod keys;
mod leader;
mod publish;
mod release;
mod report;
mod stalls;
#[cfg(test)]
mod tests;
mod verdict;
pub mod waves;

pub use agent::{
    Agent, DEFAULT_LEASE, FleetSnapshot, FleetWatch, HookResult, Settings, default_address,
    refuse_newer, steering,
};
pub use challenges::SharedChallenges;
pub use head::{Head, Instruction, Record, Stage};
pub use host_reports::{HostReports, Member};
pub use leader::{Conductor, stand_in};
pub use publish::{HISTORY_LENGTH, Proposal, Publication};
pub use release::Release;
pub use report::{Dated, Presence, Report};
pub use stalls::{DEFAULT_PATIENCE, Stalls};

use crate::adapters::kv::{Store, StoreUrl};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Store(#[from] crate::adapters::kv::Error),
    #[error("{what} is in format {format}, which a newer cutover wrote; upgrade cutover")]
    Newer { what: String, format: u32 },
    #[error("{0} is damaged")]
    Damaged(String),
    #[error("{0}")]
    Refused(String),
}

/// The keys under one prefix. Clones share their connections.
#[derive(Clone)]
pub struct Fleet {
    store: Store,
}

impl Fleet {
    pub fn new(url: &StoreUrl) -> Result<Self, Error> {
        if url.prefix.is_empty() {
            return Err(Error::Refused(format!(
                "{url} names no fleet; add a prefix, as in {url}shop"
            )));
        }
        Ok(Self {
            store: Store::new(url),
        })
    }

    pub fn store(&self) -> &Store {
        &self.store
    }
}

/// Keeps text that every host will read short.
fn shorten(text: &str) -> String {
    const LONGEST: usize = 300;
    match text.char_indices().nth(LONGEST) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}
