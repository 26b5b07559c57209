//! One manifest file, read as far as it can be without looking at any other.

use std::{collections::BTreeSet, path::Path};

use super::{
    Candidate, Draft, HostFacts, Kind, ObjectDraft, OtherManifests, Spec, admit, gateway,
    host::Fitter,
    incremental::{self, Document, Earlier, Unchanged},
    pipeline, service,
    validator::Validator,
};
use crate::yaml::{
    self, Finding, Node, Notes, Problem, excerpt,
    finding::{Findings, Span, suggest},
    text::{self, quote},
};

#[derive(Default)]
pub struct ManifestFile {
    /// Incomplete, and only good for finding more errors, unless the file [is sound](Self::is_valid).
    pub drafts: Vec<Draft>,
    pub objects: Vec<ObjectDraft>,
    /// How many documents are for this host, and how many for others.
    pub matched: usize,
    pub skipped: usize,
    /// The values that were made up for a sample host, and so are not judged.
    guessed: BTreeSet<Span>,
    documents: Vec<Document>,
    text: String,
    notes: Notes,
}

impl ManifestFile {
    /// In bytes.
    pub const MAX_SIZE: usize = 16 << 20;

    #[cfg(any(test, feature = "test-util"))]
    pub fn parse(bytes: &[u8], origin: &str, folder: &Path) -> Self {
        Self::parse_for(&HostFacts::default(), bytes, origin, folder)
    }

    /// `origin` goes into each service. Relative paths start at `folder`, which is absolute.
    pub fn parse_for(host: &HostFacts, bytes: &[u8], origin: &str, folder: &Path) -> Self {
        let text = match text::decode(bytes) {
            Ok(text) => text,
            Err(finding) => {
                let mut file = Self::default();
                file.notes.findings.push(finding);
                return file;
            }
        };
        let mut file = Self::read(host, &text, Unchanged::default(), origin, folder);
        if file.matched + file.skipped == 0 && file.is_valid() {
            let message = if bytes.is_empty() {
                "the file is empty"
            } else {
                "the file defines nothing"
            };
            let hint = "an empty file removes nothing: delete it from its directory, or use `cutover down`";
            file.notes.findings.add(Span::default(), message, hint);
        }
        Self { text, ..file }
    }

    /// The same as [`Self::parse_for`], for an edit of this file, in time that goes with the edit's size.
    pub fn parse_edit(&self, host: &HostFacts, bytes: &[u8], origin: &str, folder: &Path) -> Self {
        // A made-up value depends on its line.
        if let Ok(text) = text::decode(bytes)
            && self.is_valid()
            && self.guessed.is_empty()
        {
            let earlier = Earlier {
                text: &self.text,
                documents: &self.documents,
                drafts: &self.drafts,
                harmless: &self.notes.harmless,
            };
            let (unchanged, rest) = incremental::find(&earlier, &text);
            let file = Self::read(host, &rest, unchanged, origin, folder);
            // What is wrong is best told from the text as it was written.
            if file.is_valid() && file.matched > 0 {
                return Self { text, ..file };
            }
        }
        Self::parse_for(host, bytes, origin, folder)
    }

    fn read(
        host: &HostFacts,
        text: &str,
        unchanged: Unchanged,
        origin: &str,
        folder: &Path,
    ) -> Self {
        let Unchanged {
            mut documents,
            mut drafts,
            mut notes,
        } = unchanged;
        let (mut objects, mut bulk) = (Vec::new(), notes.bulk);
        let mut fitter = Fitter::new(host);
        fitter.matched = drafts.len();
        let is_whole = yaml::parse(text, &mut notes, |document, notes| {
            let before = std::mem::replace(&mut bulk, notes.bulk);
            documents.push(Document {
                line: document.at.line,
                bulk: bulk.since(before),
            });
            // Now, or they would use up the room for real findings.
            notes
                .findings
                .retain(|finding| !fitter.guessed.contains(&finding.at));
            let Some(document) = &fitter.fit(document, notes) else {
                return;
            };
            let Some(kind) = kind_of(document, notes) else {
                return;
            };
            if notes.findings.is_full() {
                return;
            }
            match validate(kind, document, notes, origin, folder) {
                Some(Validated::Service(draft)) => drafts.push(draft),
                Some(Validated::Object(draft)) => objects.push(draft),
                None => {}
            }
        });
        if !is_whole {
            // Services that were never reached would be reported as missing.
            drafts.clear();
            objects.clear();
        }
        let Fitter {
            guessed,
            matched,
            skipped,
            ..
        } = fitter;
        notes
            .findings
            .retain(|finding| !guessed.contains(&finding.at));
        drafts.sort_by_key(Draft::line);
        documents.sort_by_key(|document| document.line);
        notes.harmless.sort_unstable();
        Self {
            drafts,
            objects,
            matched,
            skipped,
            guessed,
            documents,
            text: String::new(),
            notes,
        }
    }

    /// Decoded, and with plain line ends.
    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn is_valid(&self) -> bool {
        self.notes.findings.is_empty()
    }

    pub fn candidate<'a>(&'a self, origin: &'a str) -> Candidate<'a> {
        let Self {
            drafts,
            objects,
            guessed,
            ..
        } = self;
        Candidate {
            origin,
            drafts,
            objects,
            guessed,
            is_valid: self.is_valid(),
        }
    }

    /// What is wrong with it as a host's only manifest, leaving aside the files that it names.
    pub fn problems_alone(&self, origin: &str) -> Vec<Problem> {
        let rejected = admit(
            &[self.candidate(origin)],
            &[],
            &[],
            &OtherManifests::Nothing,
        );
        self.problems(origin, rejected.into_values().flatten())
    }

    /// The file's own problems together with `more`, in the order of their lines.
    pub fn problems(&self, source: &str, more: impl IntoIterator<Item = Finding>) -> Vec<Problem> {
        let mut findings = self.notes.findings.clone();
        for finding in more {
            if !self.guessed.contains(&finding.at) {
                findings.push(finding);
            }
        }
        if findings.is_empty() {
            return Vec::new();
        }
        let mut lines = self.text.lines().zip(1..).peekable();
        let mut problems = Vec::new();
        for Finding { at, message, hint } in findings.iter() {
            while lines.next_if(|(_, number)| *number < at.line).is_some() {}
            let line = lines.peek().filter(|(_, number)| *number == at.line);
            problems.push(Problem {
                line: (at.line > 0).then_some(at.line as usize),
                column: (at.line > 0).then_some(at.column as usize),
                excerpt: line.and_then(|(line, _)| excerpt::of(line, *at, &self.notes.harmless)),
                ..Problem::new(source, message, hint.as_deref())
            });
        }
        if findings.is_full() {
            let message = format!("stopped after {} problems", Findings::MOST);
            problems.push(Problem::new(
                source,
                &message,
                Some("fix these to see any others"),
            ));
        }
        problems
    }
}

/// The kind of a document, or `None` if the kind is unknown.
///
/// An unknown kind gets one error here, rather than one for each of its keys. A document with no
/// kind is validated as a Service, which reports that `kind` is missing.
fn kind_of(document: &Node, notes: &mut Notes) -> Option<Kind> {
    if let Some(node) = document.get("kind")
        && let Some(name) = node.text().filter(|name| !name.is_empty())
    {
        let kind = Kind::from_name(name);
        if kind.is_none() {
            let hint = suggest(name, Kind::ALL.iter().map(|kind| kind.name()));
            notes.harmless.push(node.at);
            notes
                .findings
                .add(node.at, format!("unknown kind {}", quote(name)), hint);
        }
        return kind;
    }
    Some(Kind::Service)
}

enum Validated {
    Service(Draft),
    Object(ObjectDraft),
}

/// Deserializes a document into the raw form of its kind, and validates that.
fn validate(
    kind: Kind,
    document: &Node,
    notes: &mut Notes,
    origin: &str,
    folder: &Path,
) -> Option<Validated> {
    let (name, spec, validator) = match kind {
        Kind::Service => {
            let raw = yaml::deserialize(document, notes);
            let validator = Validator::new(folder, &mut notes.findings);
            return service::validate(validator, &raw, origin).map(Validated::Service);
        }
        Kind::Gateway => {
            let raw = yaml::deserialize(document, notes);
            let mut validator = Validator::new(folder, &mut notes.findings);
            let (name, gateway) = gateway::validate(&mut validator, &raw)?;
            (name, Spec::Gateway(Box::new(gateway)), validator)
        }
        Kind::Pipeline => {
            let raw = yaml::deserialize(document, notes);
            let mut validator = Validator::new(folder, &mut notes.findings);
            let (name, pipeline) = pipeline::validate(&mut validator, &raw)?;
            (name, Spec::Pipeline(pipeline), validator)
        }
    };
    Some(Validated::Object(ObjectDraft::new(
        name, spec, origin, validator,
    )))
}

/// The services of one file named `desired.yaml` in `/etc/cutover`, without the files that it names.
#[cfg(any(test, feature = "test-util"))]
pub fn services_from(text: &str) -> Result<Vec<super::Service>, Vec<Problem>> {
    let origin = "desired.yaml";
    let file = ManifestFile::parse(text.as_bytes(), origin, Path::new("/etc/cutover"));
    let problems = file.problems_alone(origin);
    if problems.is_empty() {
        Ok(file
            .drafts
            .iter()
            .map(|draft| (*draft.service).clone())
            .collect())
    } else {
        Err(problems)
    }
}

/// The gateways and the like of one sound file.
#[cfg(any(test, feature = "test-util"))]
pub fn objects_from(
    text: &str,
) -> std::collections::BTreeMap<super::ObjectName, std::sync::Arc<super::Object>> {
    let file = ManifestFile::parse(text.as_bytes(), "gateway.yaml", Path::new("/"));
    assert!(file.is_valid(), "{text}");
    file.objects
        .into_iter()
        .map(|draft| (draft.object.name.clone(), draft.object))
        .collect()
}
