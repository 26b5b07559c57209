//! Files other than manifests that are read whole, and watched.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    sync::Arc,
};

use super::{
    disk::{
        ReadError, {self},
    },
    trail::Trail,
    watcher::{WatchError, Watcher},
    writers::Writers,
};

const MOST_WALKS: usize = 4;

pub struct FollowedFiles {
    watcher: Watcher,
    writers: Arc<Writers>,
}

impl FollowedFiles {
    /// `wake` is called on another thread when one of them may have changed, and must not block.
    pub fn new(wake: impl Fn() + Send + Sync + 'static) -> Result<Self, WatchError> {
        Ok(Self {
            watcher: Watcher::new(wake)?,
            writers: Arc::default(),
        })
    }

    /// Watches these files and no others, and reads each that no writer has open.
    pub fn read(
        &mut self,
        paths: &BTreeSet<PathBuf>,
        largest: usize,
    ) -> BTreeMap<PathBuf, Result<Vec<u8>, String>> {
        // A link that is swapped between the walk and the watch would go unheard.
        for _ in 0..MOST_WALKS {
            if !self
                .watcher
                .follow_trail(Trail::new(None, paths), &self.writers)
            {
                break;
            }
        }
        let read = |path: &PathBuf| match disk::read(path, largest, &self.writers) {
            Err(ReadError::BeingWritten) => None,
            read => Some((path.clone(), read.map_err(|error| error.to_string()))),
        };
        paths.iter().filter_map(read).collect()
    }
}
