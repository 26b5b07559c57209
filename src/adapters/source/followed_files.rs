//! Reads and watches files that are not manifests, such as discovery's lists of endpoints.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    sync::Arc,
};

use super::{
    disk::{self, ReadError},
    watch_set::WatchSet,
    watcher::{WatchError, Watcher},
    writers::Writers,
};

const MAX_WATCH_ATTEMPTS: usize = 4;

pub struct FollowedFiles {
    watcher: Watcher,
    writers: Arc<Writers>,
}

impl FollowedFiles {
    /// `wake` is called on another thread when one of the files may have changed. It must not
    /// block.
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
        max_size: usize,
    ) -> BTreeMap<PathBuf, Result<Vec<u8>, String>> {
        // A symlink could be swapped after a path is resolved and before it is watched, and there
        // would be no event for that. So this repeats until the watches no longer change.
        for _ in 0..MAX_WATCH_ATTEMPTS {
            if !self
                .watcher
                .follow_watch_set(WatchSet::new(None, paths), &self.writers)
            {
                break;
            }
        }
        let read = |path: &PathBuf| match disk::read(path, max_size, &self.writers) {
            Err(ReadError::BeingWritten) => None,
            read => Some((path.clone(), read.map_err(|error| error.to_string()))),
        };
        paths.iter().filter_map(read).collect()
    }
}
