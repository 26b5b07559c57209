//! The files that a writer has open, as far as the watcher can tell: it has seen a write, and no
//! close.

use std::{
    collections::HashSet,
    path::{Path, PathBuf},
};

use parking_lot::Mutex;

/// The paths are resolved, with no symlink in them.
#[derive(Default)]
pub struct Writers(Mutex<HashSet<PathBuf>>);

impl Writers {
    pub fn record_write(&self, path: &Path) {
        self.0.lock().insert(path.to_owned());
    }

    /// Forgets the file at `path`, or all files under it.
    pub fn forget(&self, path: &Path) {
        self.0.lock().retain(|open| !open.starts_with(path));
    }

    /// Forgets the files that are no longer watched, since their close would never be seen.
    pub fn keep(&self, is_watched: impl Fn(&Path) -> bool) {
        self.0.lock().retain(|open| is_watched(open));
    }

    pub fn is_open(&self, path: &Path) -> bool {
        let is_empty = self.0.lock().is_empty();
        !is_empty
            && path
                .canonicalize()
                .is_ok_and(|real| self.0.lock().contains(&real))
    }
}
