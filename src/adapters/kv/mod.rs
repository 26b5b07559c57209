//! etcd and Consul behind one interface: ordered keys, transactions, leases and watches.
//!
//! Every read is linearizable, so an answer is never older than an earlier one. Both stores are
//! spoken to in JSON over HTTP.

mod backoff;
mod consul;
mod etcd;
mod follow;
mod transport;
mod url;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

pub use backoff::Backoff;
use bytes::Bytes;
pub use consul::Consul;
use etcd::Etcd;
pub use follow::{Seen, listings};
pub use url::{Kind, StoreUrl};

/// Consul takes 64 operations in a transaction, and a write may need two.
pub const MOST_WRITES: usize = 30;
/// For the values of one transaction together. Consul takes 512 KiB, after base64.
pub const LARGEST_VALUE: usize = 256 << 10;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot reach {endpoint}: {cause}")]
    Unreachable { endpoint: String, cause: String },
    #[error("{endpoint} cannot serve now: {reason}")]
    Unavailable { endpoint: String, reason: String },
    #[error("the store denies access: {0}")]
    Denied(String),
    #[error("the store refuses the request: {0}")]
    Refused(String),
    #[error("the answer is not that of {0}")]
    Garbled(&'static str),
    #[error("{0}")]
    Setup(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub value: Bytes,
    pub version: Version,
}

/// Changes whenever its key's value does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(u64);

impl Version {
    pub const ABSENT: Self = Self(0);

    pub fn of(entry: Option<&Entry>) -> Self {
        entry.map_or(Self::ABSENT, |entry| entry.version)
    }
}

/// The keys under a prefix at one moment, each without that prefix.
pub type Listing = BTreeMap<String, Entry>;

/// An etcd lease, or a Consul session.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lease(String);

/// A transaction may touch each key once.
#[derive(Clone, Debug)]
pub enum Write {
    /// For a key that is never held.
    Put(String, Bytes),
    /// The key goes when the lease does. It is taken from any other lease.
    Hold(String, Bytes, Lease),
    Delete(String),
    DeleteUnder(String),
}

/// Keys are relative to the URL's prefix. Clones share their connections.
#[derive(Clone)]
pub struct Store {
    backend: Backend,
    root: Arc<str>,
}

#[derive(Clone)]
enum Backend {
    Etcd(Arc<Etcd>),
    Consul(Consul),
}

impl Store {
    /// Connects at the first request.
    pub fn new(url: &StoreUrl) -> Self {
        let folder = if url.prefix.is_empty() {
            String::new()
        } else {
            format!("{}/", url.prefix)
        };
        match url.kind {
            Kind::Etcd => Self {
                backend: Backend::Etcd(Etcd::new(url).into()),
                root: format!("/{folder}").into(),
            },
            Kind::Consul => Self {
                backend: Backend::Consul(Consul::new(url)),
                root: folder.into(),
            },
        }
    }

    /// The key as the store itself names it, with the prefix of the URL.
    pub fn key(&self, key: &str) -> String {
        format!("{}{key}", self.root)
    }

    pub async fn get(&self, key: &str) -> Result<Option<Entry>, Error> {
        match &self.backend {
            Backend::Etcd(etcd) => etcd.get(&self.key(key)).await,
            Backend::Consul(consul) => consul.get(&self.key(key)).await,
        }
    }

    pub async fn list(&self, prefix: &str) -> Result<Listing, Error> {
        match &self.backend {
            Backend::Etcd(etcd) => Ok(etcd.list(&self.key(prefix)).await?.0),
            Backend::Consul(consul) => consul.list(&self.key(prefix)).await,
        }
    }

    /// Makes all the writes if each key in `expected` has that version, and otherwise none.
    ///
    /// A request whose answer is lost is sent again, so after `false` or an error the writes may
    /// have been made all the same. A caller to whom that matters reads again.
    pub async fn commit(
        &self,
        expected: &[(&str, Version)],
        mut writes: Vec<Write>,
    ) -> Result<bool, Error> {
        let expected: Vec<_> = expected
            .iter()
            .map(|(key, version)| (self.key(key), *version))
            .collect();
        for Write::Put(key, _)
        | Write::Hold(key, ..)
        | Write::Delete(key)
        | Write::DeleteUnder(key) in &mut writes
        {
            key.insert_str(0, &self.root);
        }
        match &self.backend {
            Backend::Etcd(etcd) => etcd.commit(&expected, &writes).await,
            Backend::Consul(consul) => consul.commit(&expected, &writes).await,
        }
    }

    /// Any number of small writes, which are not atomic together.
    pub async fn write(&self, writes: &[Write]) -> Result<(), Error> {
        for batch in writes.chunks(MOST_WRITES) {
            self.commit(&[], batch.to_vec()).await?;
        }
        Ok(())
    }

    /// Consul grants no less than 10 s, and lets a session last up to twice its time.
    pub async fn grant(&self, ttl: Duration) -> Result<Lease, Error> {
        match &self.backend {
            Backend::Etcd(etcd) => etcd.grant(ttl).await,
            Backend::Consul(consul) => consul.grant(ttl).await,
        }
    }

    /// False if the lease has ended.
    pub async fn renew(&self, lease: &Lease) -> Result<bool, Error> {
        match &self.backend {
            Backend::Etcd(etcd) => etcd.renew(lease).await,
            Backend::Consul(consul) => consul.renew(lease).await,
        }
    }

    pub async fn revoke(&self, lease: &Lease) -> Result<(), Error> {
        match &self.backend {
            Backend::Etcd(etcd) => etcd.revoke(lease).await,
            Backend::Consul(consul) => consul.revoke(lease).await,
        }
    }

    /// For what Consul has besides keys. `None` if this is etcd.
    pub fn consul(&self) -> Option<&Consul> {
        match &self.backend {
            Backend::Consul(consul) => Some(consul),
            Backend::Etcd(_) => None,
        }
    }

    /// The same store with no prefix, for keys that something else writes.
    pub fn unprefixed(&self) -> Self {
        Self {
            backend: self.backend.clone(),
            root: "".into(),
        }
    }
}
