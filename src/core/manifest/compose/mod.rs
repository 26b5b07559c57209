//! Converts a Compose file, for `cutover init --from`.
//!
//! The result is always valid: the ordinary reader judges it, and whatever that refuses is taken
//! out and listed, as is every key that has no counterpart. Nothing is dropped in silence.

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
    yaml::{self, Node, Notes, Problem, text},
};

/// Top-level keys that say nothing by themselves, or are read where a service names them.
const CONSULTED: [&str; 6] = [
    "version", "name", "services", "volumes", "networks", "secrets",
];
/// Each round takes out all that the reader refused, and only some refusals hide others.
const MOST_ROUNDS: usize = 50;

/// The variable that names the project, and so its volumes and networks.
pub const PROJECT_NAME: &str = "COMPOSE_PROJECT_NAME";

pub struct Project<'a> {
    /// The project's name, unless a variable or the file gives one.
    pub folder_name: &'a str,
    /// Where relative paths start, if not in the manifest's folder.
    pub base: Option<&'a Path>,
    /// What Compose would fill in. No value but the project's name is used.
    pub variables: &'a BTreeMap<String, Secret>,
    /// Whether there is a file at a path, as the Compose file writes it.
    pub has_file: &'a dyn Fn(&str) -> bool,
}

impl Project<'_> {
    fn written_name<'a>(&'a self, file: &'a Node<'a>) -> Option<&'a str> {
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

/// Something that was left out or changed. It never shows a variable's value.
#[derive(Debug, PartialEq, Serialize)]
pub struct Note {
    /// As in `web.ports`.
    pub key: String,
    pub message: String,
}

pub fn convert(bytes: &[u8], project: &Project) -> Result<Conversion, String> {
    let text = text::decode(bytes).map_err(|finding| finding.message)?;
    let (mut drafts, mut notes, mut reading, mut documents) =
        (Vec::new(), Vec::new(), Notes::default(), 0);
    let mut is_name_unknown = false;
    yaml::parse(&text, &mut reading, |file, _| {
        documents += 1;
        is_name_unknown = project
            .written_name(file)
            .is_some_and(|name| name.contains('$'));
        for key in file.entries().iter().filter_map(|(key, _)| key.text()) {
            if !CONSULTED.contains(&key) && !key.starts_with("x-") {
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
    let manifest = without_what_is_refused(drafts, &mut notes)?;
    notes.dedup();
    Ok(Conversion { manifest, notes })
}

fn without_what_is_refused(
    mut drafts: Vec<Draft>,
    notes: &mut Vec<Note>,
) -> Result<String, String> {
    let first_refusal = notes.len();
    for _ in 0..MOST_ROUNDS {
        if drafts.is_empty() {
            break;
        }
        let (manifest, lines) = draft::render(&drafts);
        let problems = problems(&manifest);
        if problems.is_empty() {
            return Ok(manifest);
        }
        let refused = problems
            .iter()
            .filter_map(|problem| Some((*lines.get(problem.line? - 1)?, problem)));
        // A service is given up only when none of its settings is to blame.
        let mut refused: Vec<_> = refused.collect();
        if refused.iter().any(|(place, _)| place.setting.is_some()) {
            refused.retain(|(place, _)| place.setting.is_some());
        }
        refused.dedup_by_key(|(place, _)| (place.draft, place.setting));
        refused.sort_by_key(|(place, _)| std::cmp::Reverse((place.draft, place.setting)));
        for (place, problem) in refused {
            let key = match place.setting {
                Some(index) => drafts[place.draft].settings.remove(index).origin,
                None => drafts.remove(place.draft).name,
            };
            notes.push(Note {
                key,
                message: format!("left out: {}", problem.message),
            });
        }
    }
    let cause = notes
        .get(first_refusal)
        .map(|note| format!("; {} is {}", note.key, note.message));
    Err(format!(
        "none of its services can be carried over{}",
        cause.unwrap_or_default()
    ))
}

/// What the reader has against a manifest, without looking at the files that it names.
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
