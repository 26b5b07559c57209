//! Where manifests come from: a file, a directory, standard input, or a fleet's release.

mod attachments;
mod disk;
mod followed;
mod given;
mod layout;
mod references;
#[cfg(test)]
mod tests;
mod trail;
mod watcher;
mod writers;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    path::{Path, PathBuf},
    sync::Arc,
};

use cutover_core::{
    base::ServiceName,
    manifest::{Candidate, HostFacts, ManifestFile, Object, OtherManifests, Service, Texts, admit},
    yaml::{Finding, Problem},
};

use self::{
    disk::ReadError,
    given::Given,
    layout::{Entry, Layout},
    references::Resolver,
    writers::Writers,
};
pub use self::{followed::FollowedFiles, layout::is_manifest_name, watcher::Watcher};

/// What a source said at one moment.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reading {
    /// The services of the files that were accepted whole, by file and then as written.
    pub services: Vec<Arc<Service>>,
    pub objects: Vec<Arc<Object>>,
    pub problems: Vec<Problem>,
    /// The services that rejected files define.
    pub rejected_services: BTreeSet<ServiceName>,
    /// Files that were left unread because a writer has them open.
    pub being_written: Vec<String>,
    /// Every path on which this reading depends, missing ones too. All are absolute.
    pub watched: BTreeSet<PathBuf>,
    /// Some documents are for other hosts.
    pub is_partial: bool,
}

pub struct Reader {
    /// The last good gateways and pipelines, which count as the services given to [`Self::read`] do.
    pub last_good_objects: Vec<Arc<Object>>,
    layout: Layout,
    writers: Arc<Writers>,
    /// By origin, with the bytes that each was parsed from.
    parsed: HashMap<String, (Vec<u8>, Arc<ManifestFile>)>,
    accepted: HashMap<ServiceName, Arc<Service>>,
    /// Standard input can be read only once.
    stdin: Option<Vec<u8>>,
    given: Option<Given>,
    host: HostFacts,
    skips_named_files: bool,
}

/// One file on its way to a verdict.
#[derive(Default)]
struct Loaded {
    manifest: Arc<ManifestFile>,
    /// `None` if the file cannot be used now.
    services: Option<Vec<Arc<Service>>>,
    objects: Vec<Arc<Object>>,
    findings: Vec<Finding>,
}

impl Reader {
    /// Reads a file or a directory. With `stands_at`, names and relative paths are those that it
    /// would have if it were there.
    pub fn for_path(path: &Path, stands_at: Option<&Path>) -> Self {
        Self::new(Layout::new(Some(path), stands_at))
    }

    pub fn for_stdin(stands_at: Option<&Path>) -> Self {
        Self::new(Layout::new(None, stands_at))
    }

    /// Reads text that is already in memory. See [`Self::set_texts`].
    pub fn for_texts(texts: Arc<Texts>, shown: String) -> Self {
        let mut reader = Self::new(Layout::new(None, None));
        reader.set_texts(texts, shown);
        reader
    }

    fn new(layout: Layout) -> Self {
        Self {
            last_good_objects: Vec::new(),
            layout,
            writers: Arc::default(),
            parsed: HashMap::new(),
            accepted: HashMap::new(),
            stdin: None,
            given: None,
            host: HostFacts::default(),
            skips_named_files: false,
        }
    }

    /// Blocks. `in_force` are the last good definitions: those of a file that cannot be used now
    /// keep their names and listeners, and still count for `dependsOn` and `egress`.
    pub fn read(&mut self, last_good: &[Arc<Service>]) -> Reading {
        let mut reading = Reading::default();
        reading
            .watched
            .extend(self.layout.root().map(Path::to_owned));
        let entries = self
            .given
            .as_ref()
            .map_or_else(|| self.layout.entries(), |given| Ok(given.entries()));
        let entries = entries.unwrap_or_else(|problem| {
            reading.problems.push(*problem);
            Vec::new()
        });
        reading
            .watched
            .extend(entries.iter().filter_map(|entry| entry.path.clone()));

        let mut previous = std::mem::take(&mut self.parsed);
        let writers = Arc::clone(&self.writers);
        let mut resolver = Resolver::new(&writers);
        let mut files = Vec::with_capacity(entries.len());
        for entry in &entries {
            let mut loaded = Loaded::default();
            match self.parse(entry, previous.remove(&entry.origin)) {
                Ok(manifest) => {
                    let (services, objects) = if self.skips_named_files {
                        let services = manifest
                            .drafts
                            .iter()
                            .map(|draft| Arc::clone(&draft.service));
                        let objects = manifest
                            .objects
                            .iter()
                            .map(|draft| Arc::clone(&draft.object));
                        (Some(services.collect()), Some(objects.collect()))
                    } else {
                        let services = resolver.resolve(&manifest.drafts, &mut loaded.findings);
                        (
                            services,
                            resolver.resolve_objects(&manifest.objects, &mut loaded.findings),
                        )
                    };
                    loaded.services = services.filter(|_| manifest.is_valid() && objects.is_some());
                    loaded.objects = objects
                        .filter(|_| loaded.services.is_some())
                        .unwrap_or_default();
                    loaded.manifest = manifest;
                }
                Err(ReadError::BeingWritten) => reading.being_written.push(entry.shown.clone()),
                Err(error) => reading.problems.push(error.problem(&entry.shown)),
            }
            files.push(loaded);
        }
        resolver.finish(&mut reading);
        reading.is_partial = files.iter().any(|file| file.manifest.skipped > 0);
        let is_for_others = |file: &Loaded| file.manifest.matched == 0 && file.manifest.skipped > 0;
        let has_something = !last_good.is_empty() || !self.last_good_objects.is_empty();
        if reading.is_partial && has_something && files.iter().all(is_for_others) {
            reading.problems.push(self.nothing_applies());
        }

        let mut rejected = self.judge(&entries, &files, last_good);
        for (entry, file) in entries.iter().zip(files) {
            let conflicts = rejected.remove(&entry.origin).unwrap_or_default();
            if !conflicts.is_empty() || file.services.is_none() {
                reading.rejected_services.extend(
                    file.manifest
                        .drafts
                        .iter()
                        .map(|draft| draft.service.name.clone()),
                );
            }
            if conflicts.is_empty() {
                reading.services.extend(file.services.into_iter().flatten());
                reading.objects.extend(file.objects);
            }
            reading.problems.extend(
                file.manifest
                    .problems(&entry.shown, file.findings.into_iter().chain(conflicts)),
            );
        }
        for (deleted, findings) in rejected {
            let shown = self
                .given
                .as_ref()
                .map_or_else(|| self.layout.show(&deleted), |given| given.show(&deleted));
            reading
                .problems
                .extend(ManifestFile::default().problems(&shown, findings));
        }
        self.reuse_unchanged(&mut reading.services, last_good);
        for object in &mut reading.objects {
            self.last_good_objects
                .iter()
                .find(|old| *old == object)
                .into_iter()
                .for_each(|old| *object = old.clone());
        }
        reading
    }

    fn parse(
        &mut self,
        entry: &Entry,
        cached: Option<(Vec<u8>, Arc<ManifestFile>)>,
    ) -> Result<Arc<ManifestFile>, ReadError> {
        let bytes = match (&entry.path, &self.stdin) {
            (Some(path), _) => disk::read(path, ManifestFile::MAX_SIZE, &self.writers)?,
            (None, _) if let Some(given) = &self.given => given.bytes(&entry.origin),
            (None, Some(bytes)) => bytes.clone(),
            (None, None) => self
                .stdin
                .insert(disk::read_bounded(
                    std::io::stdin(),
                    0,
                    ManifestFile::MAX_SIZE,
                )?)
                .clone(),
        };
        let manifest = match cached {
            Some((old, manifest)) if old == bytes => manifest,
            Some((_, old)) => {
                Arc::new(old.parse_edit(&self.host, &bytes, &entry.origin, &entry.folder))
            }
            None => Arc::new(ManifestFile::parse_for(
                &self.host,
                &bytes,
                &entry.origin,
                &entry.folder,
            )),
        };
        self.parsed
            .insert(entry.origin.clone(), (bytes, Arc::clone(&manifest)));
        Ok(manifest)
    }

    fn judge(
        &self,
        entries: &[Entry],
        files: &[Loaded],
        last_good: &[Arc<Service>],
    ) -> BTreeMap<String, Vec<Finding>> {
        let candidates = entries.iter().zip(files).map(|(entry, file)| Candidate {
            is_valid: file.services.is_some(),
            ..file.manifest.candidate(&entry.origin)
        });
        admit(
            &candidates.collect::<Vec<_>>(),
            last_good,
            &self.last_good_objects,
            &self.siblings(),
        )
    }

    /// The services beside the place where a stand-in would be. They only count as targets: the
    /// folder need not be a source as a whole, so a clash with them proves nothing.
    fn siblings(&self) -> OtherManifests {
        let Some(siblings) = self.layout.siblings() else {
            return OtherManifests::Nothing;
        };
        let Ok(paths) = siblings else {
            return OtherManifests::Unknown;
        };
        let (mut services, mut objects) = (BTreeSet::new(), BTreeSet::new());
        for path in paths {
            let Ok(bytes) = disk::read(&path, ManifestFile::MAX_SIZE, &self.writers) else {
                return OtherManifests::Unknown;
            };
            let file = ManifestFile::parse_for(&self.host, &bytes, "", &path);
            services.extend(file.drafts.iter().map(|draft| draft.service.name.clone()));
            objects.extend(file.objects.iter().map(|draft| draft.object.name.clone()));
        }
        OtherManifests::Names { services, objects }
    }

    /// Lets callers tell an unchanged service by its pointer.
    fn reuse_unchanged(&mut self, services: &mut [Arc<Service>], last_good: &[Arc<Service>]) {
        let mut known = std::mem::take(&mut self.accepted);
        for service in last_good {
            known
                .entry(service.name.clone())
                .or_insert_with(|| Arc::clone(service));
        }
        for service in services {
            if let Some(old) = known.remove(&service.name).filter(|old| old == service) {
                *service = old;
            }
            self.accepted
                .insert(service.name.clone(), Arc::clone(service));
        }
    }
}
