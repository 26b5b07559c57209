//! Reads the files that manifests name, and puts their content into the services, gateways and pipelines.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    path::{Path, PathBuf},
    sync::Arc,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use cutover_core::{
    base::{Secret, digest},
    manifest::{
        Draft, FileKind, FileUse, Object, ObjectDraft, Reference, Service, Version, parse_env_file,
    },
    yaml::Finding,
};

use super::{
    Reading, attachments,
    disk::{
        ReadError, {self},
    },
    writers::Writers,
};

const LARGEST_FILE: usize = 1 << 20;
const LARGEST_MODULE: usize = 16 << 20;
/// For all versions of one manifest together, as each gets a copy.
const LARGEST_TOTAL: usize = 256 << 20;
const VARIABLE_OVERHEAD: usize = 64;

/// Lasts for one reading, in which each file is read once, so that all its users see the same content.
pub struct Resolver<'a> {
    writers: &'a Writers,
    files: HashMap<PathBuf, Result<Content, ReadError>>,
}

/// A file, with each form of it that has been needed.
struct Content {
    bytes: Vec<u8>,
    variables: Option<Result<BTreeMap<String, Secret>, Vec<Finding>>>,
    encoded: Option<Secret>,
}

impl<'a> Resolver<'a> {
    pub fn new(writers: &'a Writers) -> Self {
        Self {
            writers,
            files: HashMap::new(),
        }
    }

    /// `None` if a file is being written, or `findings` says what is wrong with one.
    pub fn resolve(
        &mut self,
        drafts: &[Draft],
        findings: &mut Vec<Finding>,
    ) -> Option<Vec<Arc<Service>>> {
        let mut services = Vec::with_capacity(drafts.len());
        let mut reported = BTreeSet::new();
        let mut total = 0;
        for draft in drafts {
            let mut service = Arc::clone(&draft.service);
            // Backwards, since the first value that a variable gets is the one it keeps.
            for reference in draft.references.iter().rev() {
                match self.apply(reference, Arc::make_mut(&mut service)) {
                    Ok(size) => total += size,
                    Err(problems) if reported.insert(&reference.path) => findings.extend(problems),
                    Err(_) => {}
                }
                if total > LARGEST_TOTAL {
                    let message = format!(
                        "the env files and secrets of all versions pass {} MiB",
                        LARGEST_TOTAL >> 20
                    );
                    findings.push(Finding::new(
                        reference.at,
                        message,
                        "mount large files as read-only volumes",
                    ));
                    return None;
                }
            }
            services.push(service);
        }
        reported.is_empty().then_some(services)
    }

    /// As [`Self::resolve`].
    pub fn resolve_objects(
        &mut self,
        drafts: &[ObjectDraft],
        findings: &mut Vec<Finding>,
    ) -> Option<Vec<Arc<Object>>> {
        let mut objects = Vec::with_capacity(drafts.len());
        let mut is_whole = true;
        for draft in drafts {
            let mut object = Object::clone(&draft.object);
            // A key is named before its certificate.
            for (path, kind, at) in &draft.files {
                let key = if let FileKind::Certificate(key) = kind {
                    object.files.get(key)
                } else {
                    None
                };
                let largest = if *kind == FileKind::Wasm {
                    LARGEST_MODULE
                } else {
                    LARGEST_FILE
                };
                let accepted = match self.content(path, largest) {
                    Ok(content) => attachments::accept(kind, &content.bytes, key).map_err(Some),
                    Err(ReadError::BeingWritten) => Err(None),
                    Err(error) => Err(Some((error.to_string(), error.hint()))),
                };
                match accepted {
                    Ok(content) => {
                        object.files_digest = digest(object.files_digest + content.expose(), 32);
                        object.files.insert(path.clone(), content);
                    }
                    Err(fault) => {
                        let what = format!(
                            "cannot use the {} {}",
                            attachments::describe(kind),
                            path.display()
                        );
                        findings.extend(
                            fault.map(|(why, hint)| {
                                Finding::new(*at, format!("{what}: {why}"), hint)
                            }),
                        );
                        is_whole = false;
                    }
                }
            }
            objects.push(Arc::new(object));
        }
        is_whole.then_some(objects)
    }

    /// Returns about how many bytes the service grew by.
    fn apply(
        &mut self,
        reference: &Reference,
        service: &mut Service,
    ) -> Result<usize, Vec<Finding>> {
        let Some(Version::Container(container)) = service.versions.get_mut(&reference.version)
        else {
            return Ok(0);
        };
        let path = reference.path.display();
        let content = match self.content(&reference.path, LARGEST_FILE) {
            Ok(content) => content,
            Err(ReadError::BeingWritten) => return Err(Vec::new()),
            Err(error) => {
                let what = if matches!(reference.usage, FileUse::Env) {
                    "env file"
                } else {
                    "secret"
                };
                return Err(vec![Finding::new(
                    reference.at,
                    format!("cannot read the {what} {path}: {error}"),
                    error.hint(),
                )]);
            }
        };
        let Content {
            bytes,
            variables,
            encoded,
        } = content;
        if let FileUse::Secret(name) = &reference.usage {
            let encoded =
                encoded.get_or_insert_with(|| BASE64_STANDARD.encode(&bytes).as_str().into());
            container.spec.secrets.insert(name.clone(), encoded.clone());
            return Ok(bytes.len());
        }
        let variables = variables
            .get_or_insert_with(|| parse_env_file(bytes))
            .as_ref()
            .map_err(|findings| {
                let relocate = |inner: &Finding| Finding {
                    at: reference.at,
                    message: format!("{path}:{}: {}", inner.at.line.max(1), inner.message),
                    hint: inner.hint.clone(),
                };
                findings.iter().map(relocate).collect::<Vec<_>>()
            })?;
        for (name, value) in variables {
            if !container.spec.env.contains_key(name) {
                container.spec.env.insert(name.clone(), value.clone());
                container.from_env_file.insert(name.clone());
            }
        }
        Ok(bytes.len() + variables.len() * VARIABLE_OVERHEAD)
    }

    fn content(&mut self, path: &Path, largest: usize) -> &mut Result<Content, ReadError> {
        self.files.entry(path.to_owned()).or_insert_with(|| {
            disk::read(path, largest, self.writers).map(|bytes| Content {
                bytes,
                variables: None,
                encoded: None,
            })
        })
    }

    /// Adds the files that were looked for to `reading`.
    pub fn finish(self, reading: &mut Reading) {
        for (path, content) in self.files {
            if matches!(content, Err(ReadError::BeingWritten)) {
                reading.being_written.push(path.display().to_string());
            }
            reading.watched.insert(path);
        }
        reading.being_written.sort();
    }
}
