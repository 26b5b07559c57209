//! Converts a Compose file into a manifest, for `cutover init --from`.
//!
//! The result is always valid. It is checked like any other manifest, and each setting that is
//! rejected is removed and listed in a note. Every Compose key that has no counterpart gets a note
//! too, so nothing is dropped silently.

mod draft;
mod mounts;
mod network;
mod service;
mod stack;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, path::Path};

use serde::Serialize;

use self::{draft::Draft, stack::Stack};
use super::{HostFacts, ManifestFile};
use crate::{
    base::Secret,
    yaml::{self, Diagnostics, Node, Problem, text},
};

/// The top-level keys that need no note: they either have no effect, or are read when a service
/// refers to them.
const KNOWN_TOP_LEVEL_KEYS: [&str; 6] = [
    "version", "name", "services", "volumes", "networks", "secrets",
];
/// The limit on rounds of validating and removing. Each round removes every rejected setting, so
/// another is needed only where one error has hidden a second.
const MAX_ROUNDS: usize = 50;

/// The variable that sets the project's name, which is the prefix of its volumes and networks.
pub const PROJECT_NAME: &str = "COMPOSE_PROJECT_NAME";

/// What the conversion needs to know besides the Compose file's text.
pub struct Project<'a> {
    /// The name of the Compose file's folder. It is the project's name, unless a variable or the
    /// file sets one.
    pub folder_name: &'a str,
    /// The folder from which the Compose file's relative paths start, if that is not the manifest's
    /// folder.
    pub base: Option<&'a Path>,
    /// The variables that Compose would substitute. Only the project's name is copied from them,
    /// since the others may be secrets.
    pub variables: &'a BTreeMap<String, Secret>,
    /// Tells whether a file exists. The path is spelled as in the Compose file.
    pub has_file: &'a dyn Fn(&str) -> bool,
}

impl Project<'_> {
    fn explicit_name<'a>(&'a self, file: &'a Node<'a>) -> Option<&'a str> {
        let variable = self
            .variables
            .get(PROJECT_NAME)
            .map(Secret::expose)
            .filter(|name| !name.is_empty());
        variable.or_else(|| file.get("name")?.text())
    }
}

pub struct Conversion {
    pub manifest: String,
    pub notes: Vec<Note>,
}

/// Describes something that the conversion left out or changed. It never shows a variable's value.
#[derive(Debug, PartialEq, Serialize)]
pub struct Note {
    /// The Compose key, such as `web.ports`.
    pub key: String,
    pub message: String,
}

/// Converts the bytes of a Compose file. An error is a message for the user.
pub fn convert(bytes: &[u8], project: &Project) -> Result<Conversion, String> {
    let text = text::decode(bytes).map_err(|finding| finding.message)?;
    let mut drafts = Vec::new();
    let mut notes = Vec::new();
    let mut reading = Diagnostics::default();
    let mut documents = 0;
    let mut is_name_unknown = false;
    yaml::parse(&text, &mut reading, |file, _| {
        documents += 1;
        is_name_unknown = project
            .explicit_name(file)
            .is_some_and(|name| name.contains('$'));
        for key in file.entries().iter().filter_map(|(key, _)| key.text()) {
            if !KNOWN_TOP_LEVEL_KEYS.contains(&key) && !key.starts_with("x-") {
                notes.push(Note {
                    key: key.to_owned(),
                    message: "has no counterpart".to_owned(),
                });
            }
        }
        let stack = Stack::of(file, &mut notes);
        for (name, keys) in &stack.services {
            drafts.push(service::convert(
                name, keys, file, &stack, project, &mut notes,
            ));
        }
    });
    if let Some(finding) = reading.findings.iter().next() {
        return Err(format!("line {}: {}", finding.at.line, finding.message));
    }
    if documents > 1 {
        return Err("it has several documents; `docker compose config` merges them".to_owned());
    }
    if drafts.is_empty() {
        return Err("it has no `services` that keep running".to_owned());
    }
    if is_name_unknown {
        return Err(format!(
            "its `name`, with which those of its volumes start, needs a variable; \
             set {PROJECT_NAME}, or convert the output of `docker compose config`"
        ));
    }
    let manifest = render_valid(drafts, &mut notes)?;
    notes.dedup();
    Ok(Conversion { manifest, notes })
}

/// Renders the drafts, and removes what validation rejects until the manifest is valid.
fn render_valid(mut drafts: Vec<Draft>, notes: &mut Vec<Note>) -> Result<String, String> {
    let first_rejection = notes.len();
    for _ in 0..MAX_ROUNDS {
        if drafts.is_empty() {
            break;
        }
        let (manifest, lines) = draft::render(&drafts);
        let problems = problems(&manifest);
        if problems.is_empty() {
            return Ok(manifest);
        }
        let rejected = problems
            .iter()
            .filter_map(|problem| Some((*lines.get(problem.line? - 1)?, problem)));
        // Remove a whole service only if no error points at a single setting.
        let mut rejected: Vec<_> = rejected.collect();
        if rejected.iter().any(|(owner, _)| owner.setting.is_some()) {
            rejected.retain(|(owner, _)| owner.setting.is_some());
        }
        rejected.dedup_by_key(|(owner, _)| (owner.draft, owner.setting));
        rejected.sort_by_key(|(owner, _)| std::cmp::Reverse((owner.draft, owner.setting)));
        for (owner, problem) in rejected {
            let key = match owner.setting {
                Some(index) => drafts[owner.draft].settings.remove(index).origin,
                None => drafts.remove(owner.draft).name,
            };
            notes.push(Note {
                key,
                message: format!("left out: {}", problem.message),
            });
        }
    }
    let cause = notes
        .get(first_rejection)
        .map(|note| format!("; {} is {}", note.key, note.message));
    Err(format!(
        "none of its services can be carried over{}",
        cause.unwrap_or_default()
    ))
}

/// Validates a manifest, without reading the files that it names.
pub fn problems(manifest: &str) -> Vec<Problem> {
    let origin = "desired.yaml";
    ManifestFile::parse_for(
        &HostFacts::default(),
        manifest.as_bytes(),
        origin,
        Path::new("/project"),
    )
    .problems_alone(origin)
}
