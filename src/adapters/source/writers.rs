//! The files that the watcher saw modified and not yet closed.

use std::{
    collections::HashSet,
    path::{Path, PathBuf},
};

use parking_lot::Mutex;

/// Holds real paths, with no symlink in them.
#[derive(Default)]
pub struct Writers(Mutex<HashSet<PathBuf>>);

impl Writers {
    pub fn saw_write(&self, path: &Path) {
        self.0.lock().insert(path.to_owned());
    }

    /// Forgets the file at `path`, or all files under it.
    pub fn forget(&self, path: &Path) {
        self.0.lock().retain(|open| !open.starts_with(path));
    }

    /// Forgets the files whose close would go unseen.
    pub fn keep(&self, is_watched: impl Fn(&Path) -> bool) {
        self.0.lock().retain(|open| is_watched(open));
    }

    pub fn has_open(&self, path: &Path) -> bool {
        let is_empty = self.0.lock().is_empty();
        !is_empty
            && path
                .canonicalize()
                .is_ok_and(|real| self.0.lock().contains(&real))
    }
}
