//! Every directory entry that the kernel passes on its way to a set of paths.
//!
//! A change to any of them changes what a path means. That one rule covers a rename over a file, a
//! swapped symlink, a replaced parent folder, and a path that does not exist yet.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    fs,
    os::unix::fs::MetadataExt,
    path::{Component, Path, PathBuf},
};

use super::layout::is_manifest_name;

/// As many as the kernel follows.
const MOST_LINKS: usize = 40;

/// A device and an inode.
pub type Identity = (u64, u64);

/// All paths here are real: only their last component can be a symlink.
#[derive(Default)]
pub struct Trail {
    entries: HashSet<PathBuf>,
    /// A source that is a directory, in which any new manifest matters.
    directory: Option<PathBuf>,
    /// What must be watched to hear of the entries. Parents sort before their children.
    pub watches: BTreeMap<PathBuf, Identity>,
}

impl Trail {
    pub fn new<'a>(root: Option<&Path>, paths: impl IntoIterator<Item = &'a PathBuf>) -> Self {
        let mut trail = Self::default();
        let mut folders = HashMap::new();
        for path in paths {
            let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
                continue;
            };
            let folder = folders
                .entry(parent)
                .or_insert_with(|| trail.walk(PathBuf::new(), parent, &mut 0));
            if let Some(real) = folder
                .clone()
                .and_then(|folder| trail.walk(folder, Path::new(name), &mut 0))
            {
                trail.watch_if_shared(real);
            }
        }
        trail.directory = root
            .and_then(|root| trail.walk(PathBuf::new(), root, &mut 0))
            .filter(|real| real.is_dir());
        if let Some(directory) = trail.directory.clone() {
            trail.watch(&directory);
        }
        trail
    }

    pub fn concerns(&self, path: &Path) -> bool {
        self.entries.contains(path)
            || path.parent() == self.directory.as_deref()
                && path.file_name().is_some_and(is_manifest_name)
    }

    /// Whether a filter by `other` has let through all that concerns this trail.
    pub fn is_within(&self, other: &Self) -> bool {
        self.directory == other.directory && self.entries.iter().all(|entry| other.concerns(entry))
    }

    /// The real path of `path` from `here`, or `None` where the way ends early.
    fn walk(&mut self, mut here: PathBuf, path: &Path, links: &mut usize) -> Option<PathBuf> {
        for component in path.components() {
            match component {
                Component::RootDir | Component::Prefix(_) => here = PathBuf::from("/"),
                Component::CurDir => {}
                Component::ParentDir => drop(here.pop()),
                Component::Normal(name) => {
                    self.watch(&here);
                    let entry = here.join(name);
                    self.entries.insert(entry.clone());
                    here = if fs::symlink_metadata(&entry).ok()?.is_symlink() {
                        *links += 1;
                        let target = fs::read_link(&entry)
                            .ok()
                            .filter(|_| *links <= MOST_LINKS)?;
                        self.walk(here, &target, links)?
                    } else {
                        entry
                    };
                }
            }
        }
        Some(here)
    }

    fn watch(&mut self, path: &Path) {
        if !self.watches.contains_key(path)
            && let Ok(metadata) = fs::metadata(path)
        {
            self.watches
                .insert(path.to_owned(), (metadata.dev(), metadata.ino()));
        }
    }

    /// A folder does not hear of writes through a file's other hard links, or from outside a bind mount.
    fn watch_if_shared(&mut self, path: PathBuf) {
        let folder_device = path
            .parent()
            .and_then(|folder| self.watches.get(folder))
            .map(|(device, _)| *device);
        if fs::metadata(&path).is_ok_and(|file| {
            file.is_file() && (file.nlink() > 1 || Some(file.dev()) != folder_device)
        }) {
            self.watch(&path);
        }
    }
}
