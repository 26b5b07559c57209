//! `discover: {file: PATH}`: a file that lists servers, one on each line or as a JSON array.
//!
//! This is the one source that is not a [`Backend`](super::backend::Backend), because the
//! controller's loop reads the files itself instead of leaving them to a background task.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    sync::Arc,
};

use cutover_core::{
    manifest::{Discover, as_in_manifest},
    state::observed::Lookup,
    yaml::decode,
};
use tokio::sync::Notify;

use super::backend::{Servers, to_lookup};
use crate::adapters::{os::errors::causes, source::FollowedFiles};

const MAX_FILE_BYTES: usize = 1 << 20;

/// The files that the manifests name, with the result of the last read of each.
pub struct ServerFiles {
    /// A file has `None` until it is first read.
    lookups: BTreeMap<PathBuf, Option<Lookup>>,
    /// Exists only while there is a file to watch, because it uses up an inotify instance.
    watcher: Option<FollowedFiles>,
    changed: Arc<Notify>,
}

impl ServerFiles {
    /// `changed` is notified when a file may have changed, and [`Self::read`] should be called.
    pub fn new(changed: Arc<Notify>) -> Self {
        Self {
            lookups: BTreeMap::new(),
            watcher: None,
            changed,
        }
    }

    pub fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.lookups.keys()
    }

    /// Replaces the set of files. A file that was in the old set too keeps its last result.
    pub fn set_paths(&mut self, paths: BTreeSet<PathBuf>) {
        self.lookups.retain(|path, _| paths.contains(path));
        for path in paths {
            self.lookups.entry(path).or_default();
        }
    }

    /// Reads the files, and watches them for changes. This blocks.
    pub fn read(&mut self) {
        if self.lookups.is_empty() {
            self.watcher = None;
            return;
        }
        let changed = self.changed.clone();
        let watcher = match self.watcher.take() {
            Some(watcher) => Ok(watcher),
            None => FollowedFiles::new(move || changed.notify_one()),
        };
        match watcher {
            Ok(watcher) => {
                let paths = self.paths().cloned().collect();
                for (path, bytes) in self.watcher.insert(watcher).read(&paths, MAX_FILE_BYTES) {
                    let servers = bytes.and_then(|bytes| parse(&bytes));
                    self.lookups.insert(path, Some(to_lookup(servers)));
                }
            }
            Err(error) => {
                for lookup in self.lookups.values_mut() {
                    *lookup = Some(Err(causes(&error)));
                }
            }
        }
    }

    /// The result for each file that has been read.
    pub fn lookups(&self) -> impl Iterator<Item = (Discover, Lookup)> {
        self.lookups
            .iter()
            .filter_map(|(path, lookup)| Some((Discover::File(path.clone()), lookup.clone()?)))
    }
}

/// One invalid entry fails the whole list, because the file may have been cut off at that entry.
fn parse(bytes: &[u8]) -> Servers {
    let text = decode(bytes).map_err(|finding| finding.message)?;
    // The error does not quote the entry, because a mistyped path may name a file of secrets.
    let entry = |unit: &str, number: usize, entry: &str| {
        as_in_manifest::endpoint(entry)
            .map_err(|_| format!("{unit} {number} is neither `host:port` nor `unix:/path`"))
    };
    if let Ok(items) = serde_json::from_str::<Vec<String>>(&text) {
        return items
            .iter()
            .zip(1..)
            .map(|(item, number)| entry("item", number, item))
            .collect();
    }
    let lines = text
        .lines()
        .map(|line| line.split('#').next().unwrap_or_default().trim())
        .zip(1..);
    lines
        .filter(|(line, _)| !line.is_empty())
        .map(|(line, number)| entry("line", number, line))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::parse;

    fn listed(text: &str) -> Result<String, String> {
        parse(text.as_bytes())
            .map(|servers| servers.iter().map(|server| format!("{server} ")).collect())
    }

    #[test]
    fn lines_and_json_give_the_same_servers() {
        let expected = Ok("unix:/a.sock [::1]:80 web:80 ".to_owned());
        assert_eq!(
            listed("\u{feff}[::1]:80\r\n\n# spare\n WEB:80 # rack 2\nweb:80\nunix:/a.sock"),
            expected
        );
        assert_eq!(
            listed(r#"["web:80", "[::1]:80", "unix:/a.sock"]"#),
            expected
        );
        let utf16: Vec<u8> = "\u{feff}web:80\r\n"
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect();
        assert_eq!(parse(&utf16), parse(b"web:80"));
    }

    #[test]
    fn a_bad_entry_fails_the_list_and_is_not_shown() {
        assert_eq!(
            listed("web:80\n\nhunter2"),
            Err("line 3 is neither `host:port` nor `unix:/path`".to_owned())
        );
        assert!(listed(r#"["web:80", "web:8"#).is_err());
    }
}
