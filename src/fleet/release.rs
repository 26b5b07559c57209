//! A release's manifests, which are stored in chunks and never change.

use std::sync::Arc;

use cutover_core::{base::digest, manifest::Texts};
use serde::{Deserialize, Serialize};

use super::{Error, Fleet, Record, format::decode, keys};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Release {
    pub number: u64,
    pub id: String,
    pub texts: Arc<Texts>,
}

pub(super) fn digest_of(bytes: &[u8]) -> String {
    digest(bytes, 64)
}

impl Fleet {
    /// Whole, or not at all.
    pub async fn release(&self, record: &Record) -> Result<Release, Error> {
        let what = format!("release {}", record.number);
        let mut bytes = Vec::new();
        for index in 0..record.chunks {
            let chunk = self
                .store
                .get(&format!("{}{index}", keys::chunks(&record.id)))
                .await?;
            bytes.extend_from_slice(&chunk.ok_or_else(|| Error::Damaged(what.clone()))?.value);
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
