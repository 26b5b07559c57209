//! A release's manifests. They are stored in chunks, and never change once they are published.

use std::sync::Arc;

use cutover_core::{base::digest, manifest::Texts};
use serde::{Deserialize, Serialize};

use super::{Error, Fleet, ReleaseRecord, format::decode, keys};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Release {
    pub number: u64,
    pub id: String,
    /// The text of each manifest file, by the file's name.
    pub texts: Arc<Texts>,
}

/// The value of [`ReleaseRecord::digest`] for these encoded manifests.
pub(super) fn digest_of(bytes: &[u8]) -> String {
    digest(bytes, 64)
}

impl Fleet {
    /// Downloads a release. It is [`Error::Damaged`] if a chunk is missing or has been altered.
    pub async fn release(&self, record: &ReleaseRecord) -> Result<Release, Error> {
        let what = format!("release {}", record.number);
        let mut bytes = Vec::new();
        for index in 0..record.chunks {
            let key = format!("{}{index}", keys::chunks(&record.id));
            let Some(chunk) = self.store.get(&key).await? else {
                return Err(Error::Damaged(what));
            };
            bytes.extend_from_slice(&chunk.value);
        }
        if digest_of(&bytes) != record.digest {
            return Err(Error::Damaged(what));
        }
        Ok(Release {
            number: record.number,
            id: record.id.clone(),
            texts: decode(&what, &bytes)?,
        })
    }
}
