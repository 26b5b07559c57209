//! The checks that the validation of every kind is built from.
//!
//! A wrong value is reported and then treated as unset, so one pass finds every error in a document.
//! The result of validation is applied only if nothing was reported.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use super::{
    attachment::FileKind,
    kind::ObjectName,
    values::{Headers, HostPath, Name, OneOrMore},
};
use crate::{
    base::{Secret, ServiceName},
    yaml::{
        Field,
        finding::{Findings, Span},
        text::quote,
    },
};

/// The parsed value of a scalar field, if it is set and valid.
macro_rules! value {
    ($field:expr) => {
        $field.get().map(|scalar| scalar.0.to_owned())
    };
}
pub(super) use value;

/// The parsed values of a list of scalars.
macro_rules! values {
    ($field:expr) => {
        $field
            .items()
            .into_iter()
            .map(|(scalar, _)| scalar.0.to_owned())
            .collect()
    };
}
pub(super) use values;

/// Collects the errors in one document, and what the document refers to.
pub struct Validator<'a> {
    pub findings: &'a mut Findings,
    /// The manifest's folder, from which relative paths start.
    pub folder: &'a Path,
    /// The files that an object names. A Service lists its files for each version instead.
    pub files: Vec<(PathBuf, FileKind, Span)>,
    /// The positions of an object's keys. A Service has `Places` of its own.
    pub places: ObjectPlaces,
}

/// Where the keys stand that can conflict with other objects.
#[derive(Debug, Default)]
pub struct ObjectPlaces {
    pub name: Span,
    pub ports: BTreeMap<u16, Span>,
    pub services: BTreeMap<ServiceName, Span>,
    pub pipelines: BTreeMap<ObjectName, Span>,
    pub last_step: Span,
}

impl<'a> Validator<'a> {
    pub fn new(folder: &'a Path, findings: &'a mut Findings) -> Self {
        Self {
            findings,
            folder,
            files: Vec::new(),
            places: ObjectPlaces::default(),
        }
    }

    pub fn refuse(&mut self, at: Span, message: impl Into<String>, hint: impl Into<String>) {
        self.findings.add(at, message, hint);
    }

    /// The value of a key that the mapping at `parent` must have.
    pub fn need<'f, T>(
        &mut self,
        field: &'f Field<T>,
        parent: Span,
        example: &str,
    ) -> Option<&'f T> {
        if !field.is_set() {
            let key = example.split(':').next().unwrap_or(example);
            self.refuse(
                parent,
                format!("`{key}` is missing"),
                format!("add it, like `{example}`"),
            );
        }
        field.get()
    }

    pub fn at_most(&mut self, most: usize, count: usize, what: &str, at: Span) {
        if count > most {
            self.refuse(
                at,
                format!("there are {count} {what}"),
                format!("the limit is {most}"),
            );
        }
    }

    /// Reports a mapping that has several of `keys`, or none if one `is_needed`.
    pub fn one_of(&mut self, keys: &[(&str, Option<Span>)], is_needed: bool, at: Span) {
        let mut set = keys
            .iter()
            .filter_map(|(key, place)| Some((key, (*place)?)));
        match (set.next(), set.next()) {
            (Some((first, _)), Some((second, at))) => self.refuse(
                at,
                format!("`{second}` cannot stand beside `{first}`"),
                "keep one of them",
            ),
            (None, _) if is_needed => {
                let keys: Vec<_> = keys.iter().map(|(key, _)| quote(key)).collect();
                self.refuse(
                    at,
                    "a key is missing",
                    format!("add one of {}", keys.join(", ")),
                );
            }
            _ => {}
        }
    }

    /// An empty list would be taken for no condition at all.
    pub fn refuse_empty_list<T>(&mut self, field: &Field<OneOrMore<T>>) {
        if field.is_empty_list() {
            self.refuse(
                field.at(),
                "this list is empty",
                "add an item, or remove the key",
            );
        }
    }

    pub fn headers(&mut self, field: &Field<Headers>) -> BTreeMap<String, Secret> {
        let mut headers = BTreeMap::new();
        for (name, value, at) in field.entries() {
            if headers.insert(name.0.clone(), value.0.clone()).is_some() {
                let message = format!("the header {} is repeated", quote(&name.0));
                self.refuse(at, message, "case makes no difference in a header's name");
            }
        }
        self.at_most(64, headers.len(), "headers", field.at());
        headers
    }

    /// `path` from the manifest's folder. It is stored as JSON, which holds only UTF-8.
    pub fn path(&mut self, path: &Path, at: Span) -> PathBuf {
        let path: PathBuf = self.folder.join(path).components().collect();
        if path.to_str().is_none() {
            self.refuse(
                at,
                "the manifest's folder has a name that is not UTF-8",
                "write an absolute path",
            );
        }
        path
    }

    /// Resolves the path in `field`, and records that the object needs that file.
    pub fn file(&mut self, field: &Field<HostPath>, kind: FileKind) -> Option<PathBuf> {
        let (path, at) = field.located()?;
        let path = self.path(&path.0, at);
        self.files.push((path.clone(), kind, at));
        Some(path)
    }

    /// Records that the object refers to this service, so that admission can check that it exists.
    pub fn service(&mut self, name: &Name, at: Span) -> ServiceName {
        let name = ServiceName::from(name.0.as_str());
        self.places.services.entry(name.clone()).or_insert(at);
        name
    }

    /// Like [`Self::service`], for a `service` key that the mapping at `parent` must have.
    pub fn needed_service(&mut self, field: &Field<Name>, parent: Span) -> Option<ServiceName> {
        self.need(field, parent, "service: web")
            .map(|name| self.service(name, field.at()))
    }
}
