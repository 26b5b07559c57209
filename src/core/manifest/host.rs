//! `nodes`, `${node.name}` and `${node.labels.KEY}`: one pass that fits a document to a host,
//! before its kind is looked at.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::values::is_word;
use crate::yaml::{
    Node, Notes,
    finding::{Span, suggest},
    text::quote,
};

pub type Labels = BTreeMap<String, String>;

/// What a manifest may ask of the host that reads it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostFacts {
    /// Empty for a [sample](Self::sample).
    pub name: String,
    pub labels: Labels,
}

/// What stands between `${node.` and `}`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Fact {
    Name,
    Label(String),
}

impl HostFacts {
    /// Stands for any host with these labels. A value that depends on more is left unjudged.
    pub fn sample(labels: Labels) -> Self {
        Self {
            name: String::new(),
            labels,
        }
    }

    pub fn is_sample(&self) -> bool {
        self.name.is_empty()
    }

    pub fn parse_name(text: &str) -> Result<String, String> {
        let is_name =
            is_word(text, "._-", LONGEST) && text.starts_with(|c: char| c.is_ascii_alphanumeric());
        is_name
            .then(|| text.to_owned())
            .ok_or_else(|| "a host's name is letters, digits and ._-".to_owned())
    }

    pub fn parse_label(text: &str) -> Result<(String, String), String> {
        match text.split_once('=') {
            Some((key, value))
                if is_label(key) && value.len() <= LONGEST && !value.contains(char::is_control) =>
            {
                Ok((key.to_owned(), value.to_owned()))
            }
            _ => Err(format!(
                "a label is KEY=VALUE, with letters, digits and ._-/ in KEY, and up to {LONGEST} bytes in each"
            )),
        }
    }

    pub(super) fn matches(&self, selector: &Labels) -> bool {
        selector
            .iter()
            .all(|(key, value)| self.labels.get(key) == Some(value))
    }

    pub(super) fn get(&self, fact: &Fact) -> Option<&str> {
        match fact {
            Fact::Name => Some(self.name.as_str()).filter(|name| !name.is_empty()),
            Fact::Label(key) => self.labels.get(key).map(String::as_str),
        }
    }
}

const LONGEST: usize = 253;

fn is_label(key: &str) -> bool {
    is_word(key, "._-/", LONGEST)
}

/// Fits the documents of one file to a host.
pub(super) struct Fitter<'a> {
    pub host: &'a HostFacts,
    /// The values that a sample had to make up.
    pub guessed: BTreeSet<Span>,
    pub matched: usize,
    pub skipped: usize,
    lacks_label: bool,
}

impl<'h> Fitter<'h> {
    pub fn new(host: &'h HostFacts) -> Self {
        Self {
            host,
            guessed: BTreeSet::new(),
            matched: 0,
            skipped: 0,
            lacks_label: false,
        }
    }

    /// The document without `nodes` and with its values filled in, or `None` if it is for other hosts
    /// or needs a label that this one lacks.
    pub fn fit<'a>(&mut self, document: &Node<'a>, notes: &mut Notes) -> Option<Node<'a>> {
        if !self.host.matches(&selector(document, notes)) {
            self.skipped += 1;
            return None;
        }
        self.matched += 1;
        let document = own_keys(document);
        let fitted = document
            .rewrite(&mut |text, at| self.fill_in(text, at, notes))
            .unwrap_or(document);
        // Made-up values would only add errors that mislead.
        (!std::mem::take(&mut self.lacks_label)).then_some(fitted)
    }

    fn fill_in(&mut self, text: &str, at: Span, notes: &mut Notes) -> Option<String> {
        substitute(text, |fact| {
            let value = self.host.get(fact);
            match (value, fact) {
                (Some(_), _) => {}
                (None, Fact::Label(key)) if !self.host.is_sample() => {
                    let hint = if self.host.labels.is_empty() {
                        format!("give it one with `--label {key}=VALUE`")
                    } else {
                        suggest(key, self.host.labels.keys().map(String::as_str))
                    };
                    self.lacks_label = true;
                    notes
                        .findings
                        .add(at, format!("the host has no label {}", quote(key)), hint);
                }
                (None, _) => drop(self.guessed.insert(at)),
            }
            // It passes for a name, a port and a count, and differs from place to place.
            value.map_or_else(|| (at.line % 1000 + 1).to_string(), str::to_owned)
        })
    }
}

/// Without `nodes`, and without the anchors' `x-` keys, whose content is already where it is used.
pub(super) fn own_keys<'a>(document: &Node<'a>) -> Node<'a> {
    document.without(|key| key == "nodes" || key.starts_with("x-"))
}

/// The labels that a document's `nodes` asks for.
pub(super) fn selector(document: &Node, notes: &mut Notes) -> Labels {
    let Some(nodes) = document.get("nodes") else {
        return Labels::new();
    };
    const HINT: &str = "write it like `nodes: {role: web}`, or leave it out for every host";
    if nodes.entries().is_empty() {
        notes
            .findings
            .add(nodes.at, "`nodes` must name at least one label", HINT);
    }
    let mut labels = Labels::new();
    for (key, value) in nodes.entries() {
        match key
            .text()
            .filter(|key| is_label(key))
            .zip(value.text().filter(|_| !value.is_blank()))
        {
            Some((_, text)) if substitute(text, |_| String::new()).is_some() => {
                notes
                    .findings
                    .add(value.at, "`nodes` cannot depend on the host", HINT);
            }
            Some((key, text)) => drop(labels.insert(key.to_owned(), text.to_owned())),
            None => notes
                .findings
                .add(key.at, "this is not a label with one value", HINT),
        }
    }
    labels
}

/// `None` if there is nothing to replace. What is put in is not looked at again.
pub(super) fn substitute(text: &str, mut value: impl FnMut(&Fact) -> String) -> Option<String> {
    const OPENING: &str = "${node.";
    let (before, rest) = text.split_once(OPENING)?;
    let (mut result, mut is_changed) = (before.to_owned(), false);
    for piece in rest.split(OPENING) {
        let fact =
            piece
                .split_once('}')
                .and_then(|(inner, after)| match inner.strip_prefix("labels.") {
                    Some(key) if is_label(key) => Some((Fact::Label(key.to_owned()), after)),
                    _ => (inner == "name").then_some((Fact::Name, after)),
                });
        is_changed |= fact.is_some();
        result += &match fact {
            Some((fact, after)) => value(&fact) + after,
            None => format!("{OPENING}{piece}"),
        };
    }
    is_changed.then_some(result)
}
