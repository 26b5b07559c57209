//! From what was written to a checked Service: defaults, and the rules between keys.
//!
//! A wrong value is reported and then treated as unset, so one pass finds every error. The result
//! is only used if nothing was reported.

mod container;
mod object;
mod protocol;
mod remote;
mod rollout;
mod service;
mod traffic;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
};

pub use self::object::ObjectDraft;
pub(super) use self::object::{ObjectChecker, ObjectPlaces};
use super::{Protocol, Service, written};
use crate::{
    base::{Secret, ServiceName, VersionName},
    yaml::{
        Field,
        finding::{Findings, Span},
        text::quote,
    },
};

/// A service as its manifest gives it, before the files that it names have been read.
#[derive(Clone, Debug, PartialEq)]
pub struct Draft {
    pub service: Arc<Service>,
    /// In order of precedence, the lowest first.
    pub references: Vec<Reference>,
    pub(super) places: Places,
}

impl Draft {
    /// Of its name.
    pub(super) fn line(&self) -> u32 {
        self.places.name.line
    }

    /// The same service, at another place in its file.
    pub(super) fn moved(&self, to: impl Fn(Span) -> Span) -> Self {
        let mut moved = self.clone();
        let Places {
            name,
            listen,
            backend_api,
            protocol,
            hosts,
            depends_on,
            egress,
        } = &mut moved.places;
        let keys = [name, listen, backend_api, protocol]
            .into_iter()
            .chain(hosts.values_mut());
        let references = moved
            .references
            .iter_mut()
            .map(|reference| &mut reference.at);
        for at in keys
            .chain(depends_on.values_mut())
            .chain(egress.values_mut())
            .chain(references)
        {
            *at = to(*at);
        }
        moved
    }
}

/// A file that a version needs.
#[derive(Clone, Debug, PartialEq)]
pub struct Reference {
    pub version: VersionName,
    pub path: PathBuf,
    pub usage: FileUse,
    pub at: Span,
}

#[derive(Clone, Debug, PartialEq)]
pub enum FileUse {
    Env,
    /// With its name under `/run/secrets`.
    Secret(String),
}

/// Where the keys stand that can conflict with other services.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Places {
    pub name: Span,
    pub listen: Span,
    pub backend_api: Span,
    pub protocol: Span,
    pub hosts: BTreeMap<String, Span>,
    pub depends_on: BTreeMap<ServiceName, Span>,
    pub egress: BTreeMap<ServiceName, Span>,
}

/// Checks one document. Relative paths start at `folder`.
pub(super) fn check(
    document: &Field<written::Service>,
    origin: &str,
    folder: &Path,
    findings: &mut Findings,
) -> Option<Draft> {
    let (written, at) = document.located()?;
    let protocol = match written.protocol.get() {
        None | Some(written::Protocol::Http) => Protocol::Http,
        Some(written::Protocol::Grpc) => Protocol::Grpc,
        Some(written::Protocol::Tcp) => Protocol::Tcp,
        Some(written::Protocol::None) => Protocol::None,
    };
    Checker {
        findings,
        folder,
        protocol,
        references: Vec::new(),
    }
    .service(written, at, origin)
}

struct Checker<'a> {
    findings: &'a mut Findings,
    folder: &'a Path,
    protocol: Protocol,
    references: Vec<Reference>,
}

impl Checker<'_> {
    /// The value of a key that the mapping at `parent` must have.
    fn need<'f, T>(&mut self, field: &'f Field<T>, parent: Span, example: &str) -> Option<&'f T> {
        if !field.is_set() {
            let key = example.split(':').next().unwrap_or(example);
            self.findings.add(
                parent,
                format!("`{key}` is missing"),
                format!("add it, like `{example}`"),
            );
        }
        field.get()
    }

    fn at_most(&mut self, most: usize, count: usize, what: &str, at: Span) {
        if count > most {
            self.findings.add(
                at,
                format!("there are {count} {what}"),
                format!("the limit is {most}"),
            );
        }
    }

    fn headers(&mut self, field: &Field<written::Headers>) -> BTreeMap<String, Secret> {
        let mut headers = BTreeMap::new();
        for (name, value, at) in field.entries() {
            if headers.insert(name.0.clone(), value.0.clone()).is_some() {
                let message = format!("the header {} is repeated", quote(&name.0));
                self.findings
                    .add(at, message, "case makes no difference in a header's name");
            }
        }
        self.at_most(64, headers.len(), "headers", field.at());
        headers
    }

    /// `path` from the manifest's folder. It is stored as JSON, which holds only UTF-8.
    fn path(&mut self, path: &Path, at: Span) -> PathBuf {
        let path: PathBuf = self.folder.join(path).components().collect();
        if path.to_str().is_none() {
            self.findings.add(
                at,
                "the manifest's folder has a name that is not UTF-8",
                "write an absolute path",
            );
        }
        path
    }

    fn is_http(&self) -> bool {
        self.protocol.takes_requests()
    }
}

/// The parsed value of a scalar field, if it is set and valid.
macro_rules! value {
    ($field:expr) => {
        $field.get().map(|scalar| scalar.0.to_owned())
    };
}
use value;
