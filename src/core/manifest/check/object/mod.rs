//! From what was written to a checked Gateway or Pipeline.

mod flow;
mod gateway;
mod steps;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{Checker, value};
use crate::{
    base::ServiceName,
    manifest::{
        Fields, FileKind, Object, ObjectName, Pattern, Protocol, Spec, path_literal, regex_literal,
        written::{self, Flag, TextTest},
    },
    yaml::{
        Entries, Field, ListOr, ScalarOr,
        finding::{Findings, Span},
        text::quote,
    },
};

/// A gateway or pipeline as its manifest gives it, before the files that it names have been read.
#[derive(Debug)]
pub struct ObjectDraft {
    pub object: Arc<Object>,
    pub files: Vec<(PathBuf, FileKind, Span)>,
    pub(in crate::manifest) places: ObjectPlaces,
}

/// Where the keys stand that can conflict with other objects.
#[derive(Debug, Default)]
pub(in crate::manifest) struct ObjectPlaces {
    pub name: Span,
    pub ports: BTreeMap<u16, Span>,
    pub services: BTreeMap<ServiceName, Span>,
    pub pipelines: BTreeMap<ObjectName, Span>,
    pub last_step: Span,
}

pub(in crate::manifest) struct ObjectChecker<'a> {
    base: Checker<'a>,
    origin: &'a str,
    files: Vec<(PathBuf, FileKind, Span)>,
    places: ObjectPlaces,
}

impl<'a> ObjectChecker<'a> {
    /// Relative paths start at `folder`.
    pub fn new(origin: &'a str, folder: &'a Path, findings: &'a mut Findings) -> Self {
        let base = Checker {
            findings,
            folder,
            protocol: Protocol::Http,
            references: Vec::new(),
        };
        Self {
            base,
            origin,
            files: Vec::new(),
            places: ObjectPlaces::default(),
        }
    }

    fn finish(self, name: ObjectName, spec: Spec) -> ObjectDraft {
        let origin = self.origin.to_owned();
        let object = Object {
            name,
            origin,
            spec,
            files: BTreeMap::new(),
            files_digest: String::new(),
        };
        ObjectDraft {
            object: Arc::new(object),
            files: self.files,
            places: self.places,
        }
    }

    fn refuse(&mut self, at: Span, message: impl Into<String>, hint: impl Into<String>) {
        self.base.findings.add(at, message, hint);
    }

    /// Reports a mapping that has several of `keys`, or none if one `is_needed`.
    fn one_of(&mut self, keys: &[(&str, Option<Span>)], is_needed: bool, at: Span) {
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
    fn refuse_empty_list<T>(&mut self, field: &Field<written::OneOrMore<T>>) {
        if field.is_empty_list() {
            self.refuse(
                field.at(),
                "this list is empty",
                "add an item, or remove the key",
            );
        }
    }

    fn refuse_empty_tests<K, V>(&mut self, field: &Field<Entries<K, V>>) {
        if field.is_empty_mapping() {
            self.refuse(
                field.at(),
                "this is empty, so every request would match",
                "add a test, or remove the key",
            );
        }
    }

    fn file(&mut self, field: &Field<written::HostPath>, kind: FileKind) -> Option<PathBuf> {
        let (path, at) = field.located()?;
        let path = self.base.path(&path.0, at);
        self.files.push((path.clone(), kind, at));
        Some(path)
    }

    fn service(&mut self, name: &written::Name, at: Span) -> ServiceName {
        let name = ServiceName::from(name.0.as_str());
        self.places.services.entry(name.clone()).or_insert(at);
        name
    }

    fn needed_service(
        &mut self,
        field: &Field<written::Name>,
        parent: Span,
    ) -> Option<ServiceName> {
        self.base
            .need(field, parent, "service: web")
            .map(|name| self.service(name, field.at()))
    }

    fn pattern(&mut self, test: &TextTest, at: Span) -> Option<Pattern> {
        self.pattern_of(test, at, regex_literal)
    }

    fn path_pattern(&mut self, test: &TextTest, at: Span) -> Option<Pattern> {
        let mut can_match = true;
        let pattern = self.pattern_of(test, at, |path| {
            can_match &= written::is_normal_path(path);
            path_literal(path)
        });
        if !can_match {
            self.refuse(
                at,
                "no request has such a path",
                "start with `/`, and leave out any query, `//` and `..`",
            );
        }
        pattern
    }

    /// `literal` gives the expression for one value.
    fn pattern_of(
        &mut self,
        test: &TextTest,
        at: Span,
        mut literal: impl FnMut(&str) -> String,
    ) -> Option<Pattern> {
        let pattern = match test {
            ScalarOr::Scalar(text) => Pattern::trusted(&literal(text.0.expose())),
            ScalarOr::Other(ListOr::List(texts)) if texts.is_empty() => {
                self.refuse(at, "nothing matches an empty list", "add a value");
                return None;
            }
            ScalarOr::Other(ListOr::List(texts)) => {
                let each = texts
                    .iter()
                    .filter_map(Field::get)
                    .map(|text| literal(text.0.expose()));
                Pattern::trusted(&Vec::from_iter(each).join("|"))
            }
            ScalarOr::Other(ListOr::Other(keys)) => {
                let written::TextKeys {
                    prefix,
                    regex,
                    present,
                } = keys;
                let keys = [
                    ("prefix", prefix.place()),
                    ("regex", regex.place()),
                    ("present", present.place()),
                ];
                self.one_of(&keys, true, at);
                if let Some(Flag(false)) = present.get() {
                    self.refuse(
                        present.at(),
                        "`present` can only be true",
                        "match the opposite, and jump",
                    );
                }
                let any = present.get().map(|_| Pattern::trusted(Pattern::REST));
                let start = prefix
                    .get()
                    .map(|text| Pattern::trusted(&(literal(text.0.expose()) + Pattern::REST)));
                value!(regex).or(start).or(any)?
            }
        };
        self.base.at_most(
            32_768,
            pattern.expression().len(),
            "bytes in these values",
            at,
        );
        // Envoy takes no empty expression.
        Some(if pattern.expression().is_empty() {
            Pattern::trusted("()")
        } else {
            pattern
        })
    }

    fn header_tests(&mut self, field: &Field<written::HeaderTests>) -> Fields {
        let mut tests = Fields::new();
        for (name, test, at) in field.entries() {
            self.public_header(&name.0, at);
            if self
                .pattern(test, at)
                .and_then(|pattern| tests.insert(name.0.clone(), pattern))
                .is_some()
            {
                let message = format!("the header {} is repeated", quote(&name.0));
                self.refuse(at, message, "case makes no difference in a header's name");
            }
        }
        self.base.at_most(64, tests.len(), "headers", field.at());
        tests
    }

    /// The private ones steer requests inside Envoy.
    fn public_header(&mut self, name: &str, at: Span) {
        if name.starts_with("x-cutover-") || name.starts_with("x-envoy-") {
            self.refuse(
                at,
                format!("the header {} is the proxy's own", quote(name)),
                "choose another name",
            );
        }
    }

    fn header_names(
        &mut self,
        field: &Field<written::OneOrMore<written::HeaderName>>,
    ) -> Vec<String> {
        let items = field.items();
        items
            .iter()
            .for_each(|(name, at)| self.public_header(&name.0, *at));
        items.into_iter().map(|(name, _)| name.0.clone()).collect()
    }
}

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
use values;
