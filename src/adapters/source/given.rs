//! Manifests that are not on this disk, or not meant for this host.

use std::{path::Path, sync::Arc};

use cutover_core::{
    manifest::{HostFacts, Texts},
    yaml::Problem,
};

use super::{Reader, layout::Entry};

/// Where the relative paths of a fleet's release start, on every host.
const RELEASE_FOLDER: &str = "/etc/cutover";

/// Text that is read in place of the source's own files.
pub(super) struct Given {
    texts: Arc<Texts>,
    /// What messages put before a file's name.
    shown: String,
}

impl Given {
    pub fn entries(&self) -> Vec<Entry> {
        let entry = |origin: &String| Entry {
            path: None,
            origin: origin.clone(),
            shown: self.show(origin),
            folder: RELEASE_FOLDER.into(),
        };
        self.texts.keys().map(entry).collect()
    }

    pub fn show(&self, origin: &str) -> String {
        Path::new(&self.shown).join(origin).display().to_string()
    }

    pub fn bytes(&self, origin: &str) -> Vec<u8> {
        self.texts
            .get(origin)
            .cloned()
            .unwrap_or_default()
            .into_bytes()
    }
}

impl Reader {
    /// Replaces the text of a reader that was made with [`Self::for_texts`]. `shown` is what
    /// messages put before the name of each file.
    pub fn set_texts(&mut self, texts: Arc<Texts>, shown: String) {
        self.given = Some(Given { texts, shown });
    }

    pub fn set_host(&mut self, host: HostFacts) {
        if host != self.host {
            self.parsed.clear();
            self.host = host;
        }
    }

    /// Takes the files that manifests name on trust, since they are on other hosts.
    pub fn skip_named_files(&mut self) {
        self.skips_named_files = true;
    }

    pub fn host(&self) -> &HostFacts {
        &self.host
    }

    /// What the last read found.
    pub fn texts(&self) -> Texts {
        self.parsed
            .iter()
            .map(|(origin, (_, file))| (origin.clone(), file.text().to_owned()))
            .collect()
    }

    /// Labels that were forgotten or misspelt must not empty a host.
    pub(super) fn nothing_applies(&self) -> Problem {
        let source = self
            .given
            .as_ref()
            .map_or_else(|| self.layout.shown(), |given| given.shown.clone());
        let hint = "check `nodes` and the host's --label; `cutover down` empties a host";
        Problem::new(&source, "nothing in it is for this host", Some(hint))
    }
}
