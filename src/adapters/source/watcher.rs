//! Wakes the controller when a reading may be out of date.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    sync::Arc,
};

use notify::{
    Config, Event, EventKind, EventKindMask, RecommendedWatcher, RecursiveMode, Watcher as _,
    event::{AccessKind, AccessMode, ModifyKind},
};
use parking_lot::Mutex;

use super::{
    Reader, Reading,
    trail::{Identity, Trail},
    writers::Writers,
};

#[derive(Debug, thiserror::Error)]
#[error("cannot watch the manifests for changes")]
pub struct WatchError(#[source] notify::Error);

/// Uses one inotify instance, and delays nothing.
pub struct Watcher {
    inotify: RecommendedWatcher,
    armed: BTreeMap<PathBuf, Identity>,
    /// Paths that could not be watched, and have been warned of.
    failing: BTreeSet<PathBuf>,
    shared: Arc<Mutex<Shared>>,
}

/// What the thread that receives events needs.
#[derive(Default)]
struct Shared {
    trail: Arc<Trail>,
    writers: Arc<Writers>,
    /// Watches at or under these may be gone, even if the inode's number is the same again.
    replaced: BTreeSet<PathBuf>,
}

impl Watcher {
    /// `wake` is called on another thread, and must not block.
    pub fn new(wake: impl Fn() + Send + Sync + 'static) -> Result<Self, WatchError> {
        let shared = Arc::new(Mutex::new(Shared::default()));
        let for_events = Arc::clone(&shared);
        let on_event = move |event: notify::Result<Event>| {
            let matters = for_events
                .lock()
                .note(event.ok().filter(|event| !event.need_rescan()));
            if matters {
                wake();
            }
        };
        // Opening and reading are left out, so our own reads are never heard.
        let config =
            Config::default().with_event_kinds(EventKindMask::CORE | EventKindMask::ACCESS_CLOSE);
        let inotify = RecommendedWatcher::new(on_event, config).map_err(WatchError)?;
        Ok(Self {
            inotify,
            armed: BTreeMap::new(),
            failing: BTreeSet::new(),
            shared,
        })
    }

    /// Watches all that `reading` depends on, and nothing else. Call it after every read. If it
    /// returns true, a change may have gone unheard: read and follow again.
    pub fn follow(&mut self, source: &Reader, reading: &Reading) -> bool {
        self.follow_trail(
            Trail::new(source.layout.root(), &reading.watched),
            &source.writers,
        )
    }

    pub(super) fn follow_trail(&mut self, trail: Trail, writers: &Arc<Writers>) -> bool {
        let trail = Arc::new(trail);
        let (before, replaced) = {
            let mut shared = self.shared.lock();
            shared.writers = Arc::clone(writers);
            shared.writers.keep(|path| trail.concerns(path));
            (
                std::mem::replace(&mut shared.trail, Arc::clone(&trail)),
                std::mem::take(&mut shared.replaced),
            )
        };
        self.armed.retain(|path, identity| {
            let is_good = trail.watches.get(path) == Some(identity)
                && !path.ancestors().any(|path| replaced.contains(path));
            if !is_good {
                // It fails if the watch went with its folder, which is just as good.
                let _ = self.inotify.unwatch(path);
            }
            is_good
        });
        self.failing.retain(|path| trail.watches.contains_key(path));
        let mut is_new = !trail.is_within(&before);
        for (path, identity) in &trail.watches {
            if !self.armed.contains_key(path) {
                is_new |= self.arm(path, *identity);
            }
        }
        is_new
    }

    fn arm(&mut self, path: &Path, identity: Identity) -> bool {
        match self.inotify.watch(path, RecursiveMode::NonRecursive) {
            Ok(()) => {
                self.armed.insert(path.to_owned(), identity);
                self.failing.remove(path);
                true
            }
            Err(error) => {
                let is_first = self.failing.insert(path.to_owned());
                // If it vanished since the walk, the trail is out of date already.
                let has_vanished = !path.exists();
                if is_first && !has_vanished {
                    tracing::warn!(path = %path.display(), %error, "cannot watch; changes there wait for the next resync");
                }
                is_first && has_vanished
            }
        }
    }
}

impl Shared {
    /// Returns whether to wake. `None` means that events were lost.
    fn note(&mut self, event: Option<Event>) -> bool {
        let Some(event) = event else {
            self.writers.forget(Path::new("/"));
            self.replaced.insert("/".into());
            return true;
        };
        let mut matters = false;
        for path in event.paths.iter().filter(|path| self.trail.concerns(path)) {
            match event.kind {
                EventKind::Access(AccessKind::Close(AccessMode::Write)) => {
                    self.writers.forget(path)
                }
                EventKind::Access(_) => continue,
                EventKind::Modify(ModifyKind::Data(_)) => self.writers.saw_write(path),
                EventKind::Remove(_) | EventKind::Modify(ModifyKind::Name(_)) => {
                    self.writers.forget(path);
                    self.replaced.insert(path.clone());
                }
                _ => {}
            }
            matters = true;
        }
        matters
    }
}
