//! Envoy's files on disk: rendering and publishing them, and noticing when one has drifted.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, Permissions},
    io,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
};

use anyhow::Context;
use cutover_core::{
    base::digest,
    plan::{Action, Step},
    state::{layout::Layout, status::StatusError},
    xds::{File, FileId, Listener, Published, egress_key},
};

use super::templates::Templates;
use crate::adapters::store::{
    Durability, {self},
};

pub struct Files {
    layout: Layout,
    templates: Templates,
    /// How each file looked when its content was last known to be right.
    stamps: BTreeMap<PathBuf, Stamp>,
    /// Files whose record is newer than what is on disk.
    unwritten: BTreeSet<FileId>,
    bootstrap_trouble: Option<String>,
    /// Why the last file could not be published, and whether a template is to blame.
    write_trouble: Option<StatusError>,
}

/// Inode, size and the time of the last change, which cannot be set back.
type Stamp = (u64, u64, i64, i64);

fn stamp(path: &Path) -> Option<Stamp> {
    fs::symlink_metadata(path)
        .ok()
        .map(|file| (file.ino(), file.size(), file.ctime(), file.ctime_nsec()))
}

pub fn drift_step(file: FileId) -> Step {
    Step {
        service: None,
        action: Action::Configure,
        text: format!("write {file} again, as it is not what the templates give"),
        file: None,
    }
}

impl Files {
    pub fn new(layout: Layout, templates: Templates) -> Self {
        Self {
            layout,
            templates,
            stamps: BTreeMap::new(),
            unwritten: BTreeSet::new(),
            bootstrap_trouble: None,
            write_trouble: None,
        }
    }

    pub fn bootstrap_digest(&self) -> String {
        digest(self.templates.bootstrap(), 16)
    }

    /// Says whether the file is on disk. If only its record is, `published` has it all the same,
    /// and it counts as drifted until it has been written.
    pub fn publish(&mut self, file: File, published: &mut Published) -> bool {
        let path = self.layout.envoy_file(file.id());
        let written = self
            .templates
            .renderer()
            .file(&file)
            .map_err(|error| (StatusError::TEMPLATES, anyhow::Error::from(error)))
            .and_then(|text| {
                let mut write = || {
                    if file.is_deletion() {
                        store::delete_published(&self.layout, &file)?;
                        self.unwritten.remove(&file.id());
                        published.record(file.clone());
                        return Ok(());
                    }
                    self.make_egress_dirs(&file)
                        .context("cannot create a folder for an egress socket")?;
                    self.write_unwritten(file.id(), published)?;
                    store::save_published(&self.layout, &file)?;
                    self.unwritten.insert(file.id());
                    published.record(file.clone());
                    store::replace_file(&path, text.as_bytes(), Durability::Process)?;
                    self.unwritten.remove(&file.id());
                    anyhow::Ok(())
                };
                write().map_err(|error| (StatusError::STATE, error))
            });
        self.stamps.extend(
            stamp(&path)
                .filter(|_| written.is_ok())
                .map(|stamp| (path, stamp)),
        );
        self.write_trouble = written
            .err()
            .map(|(source, error)| StatusError::new(source, format!("{error:#}")));
        self.write_trouble.is_none()
    }

    /// A later file may name what is in an earlier one, so none overtakes one that failed.
    fn write_unwritten(&mut self, before: FileId, published: &Published) -> anyhow::Result<()> {
        for file in published.files().filter(|file| file.id() < before) {
            if self.unwritten.contains(&file.id()) {
                store::replace_file(
                    &self.layout.envoy_file(file.id()),
                    self.templates.renderer().file(&file)?.as_bytes(),
                    Durability::Process,
                )?;
                self.unwritten.remove(&file.id());
            }
        }
        Ok(())
    }

    fn make_egress_dirs(&self, file: &File) -> io::Result<()> {
        let File::Listeners(file) = file else {
            return Ok(());
        };
        for listener in &file.listeners {
            if let Listener::Egress { service, version } = listener {
                let folder = self.layout.egress_dir(&egress_key(service, version));
                crate::adapters::os::files::create_private_dir(&folder)?;
                // For any user of the containers that it is mounted into. Its parent keeps others out.
                fs::set_permissions(&folder, Permissions::from_mode(0o755))?;
            }
        }
        Ok(())
    }

    /// The planner has no file to write, so a write that failed no longer matters.
    pub fn nothing_is_due(&mut self) {
        if self.unwritten.is_empty() {
            self.write_trouble = None;
        }
    }

    /// Takes up changed templates and keeps the bootstrap on disk. Says whether that is a new one.
    pub fn refresh(&mut self) -> bool {
        let before = self.bootstrap_digest();
        if self.templates.reload() {
            self.stamps.clear();
        }
        let path = self.layout.bootstrap();
        if !self.is_on_disk(&path, |files| Some(files.templates.bootstrap().to_owned())) {
            let written = store::replace_file(
                &path,
                self.templates.bootstrap().as_bytes(),
                Durability::Process,
            );
            self.bootstrap_trouble = written
                .err()
                .map(|error| crate::adapters::os::errors::causes(&error));
        } else {
            self.bootstrap_trouble = None;
        }
        before != self.bootstrap_digest()
    }

    pub fn note_proven(&mut self) {
        self.templates.note_proven();
    }

    pub fn prefer_proven(&mut self) {
        if self.templates.prefer_proven() {
            self.stamps.clear();
        }
    }

    pub fn drifted(&mut self, published: &Published) -> Vec<File> {
        let mut drifted = Vec::new();
        for file in published.files() {
            if self.is_on_disk(&self.layout.envoy_file(file.id()), |files| {
                files.templates.renderer().file(&file).ok()
            }) {
                self.unwritten.remove(&file.id());
            } else {
                self.unwritten.insert(file.id());
                drifted.push(file);
            }
        }
        drifted
    }

    fn is_on_disk(&mut self, path: &Path, content: impl FnOnce(&Self) -> Option<String>) -> bool {
        let Some(stamp) = stamp(path) else {
            return false;
        };
        let is_unwritten = self
            .unwritten
            .iter()
            .any(|file| self.layout.envoy_file(*file) == path);
        if self.stamps.get(path) == Some(&stamp) && !is_unwritten {
            return true;
        }
        let is_right = fs::read_to_string(path).is_ok_and(|text| Some(text) == content(self));
        self.stamps
            .extend(is_right.then(|| (path.to_owned(), stamp)));
        is_right
    }

    pub fn has_trouble(&self) -> bool {
        !self.troubles().is_empty()
    }

    pub fn troubles(&self) -> Vec<StatusError> {
        let templates = self
            .templates
            .trouble()
            .map(|message| StatusError::new(StatusError::TEMPLATES, message));
        let bootstrap = self
            .bootstrap_trouble
            .clone()
            .map(|message| StatusError::new(StatusError::STATE, message));
        templates
            .into_iter()
            .chain(self.write_trouble.clone())
            .chain(bootstrap)
            .collect()
    }
}
