//! A file's documents as trees, with aliases and `<<` resolved and every scalar as it was typed.

use std::{
    collections::{HashMap, HashSet},
    ops::AddAssign,
    rc::Rc,
};

use saphyr_parser::{Event, Parser, ScalarStyle, Tag};

use super::{
    Notes,
    node::{Node, Value},
    syntax,
};
use crate::yaml::finding::{Finding, Span};

const DEEPEST: usize = 32;
const MOST_DOCUMENTS: usize = 50_000;
/// The parser holds a whole `[...]` or `{...}` in memory before it yields any of it.
const MOST_FLOW_ITEMS: usize = 100_000;
/// In one document, as written.
const MOST_NODES: usize = 250_000;
/// For a whole file.
const HEAVIEST: usize = 64 << 20;
const NODE_WEIGHT: usize = 32;

/// What counts against the limits of a whole file.
#[derive(Clone, Copy, Debug, Default)]
pub struct Bulk {
    documents: usize,
    weight: usize,
}

impl Bulk {
    pub fn since(self, earlier: Self) -> Self {
        Self {
            documents: self.documents - earlier.documents,
            weight: self.weight - earlier.weight,
        }
    }

    fn excess(self, at: Span) -> Result<(), Finding> {
        let message = if self.weight > HEAVIEST {
            format!(
                "with aliases and shared settings expanded, the file passes {} MiB",
                HEAVIEST >> 20
            )
        } else if self.documents > MOST_DOCUMENTS {
            format!("the file has more than {MOST_DOCUMENTS} documents")
        } else {
            return Ok(());
        };
        Err(Finding::new(at, message, SPLIT))
    }
}

impl AddAssign for Bulk {
    fn add_assign(&mut self, more: Self) {
        self.documents += more.documents;
        self.weight = self.weight.saturating_add(more.weight);
    }
}

/// Hands each document that holds anything to `each`, so that only one is in memory at a time.
/// Returns false if it could not reach the end; `notes` then says why.
pub fn parse(text: &str, notes: &mut Notes, mut each: impl FnMut(&Node, &mut Notes)) -> bool {
    syntax::find_debris(text, notes);
    limit_flow_items(text, notes);
    if !notes.findings.is_empty() {
        return false;
    }
    let mut builder = Builder {
        notes,
        open: Vec::new(),
        anchors: HashMap::new(),
        finished: None,
        nodes: 0,
    };
    for event in Parser::new_from_str(text) {
        let step = event
            .map(|(event, span)| builder.take(event, span))
            .unwrap_or_else(|error| {
                Err(syntax::explain(
                    text,
                    &error,
                    builder.open.last().map(|open| open.at),
                    builder.notes,
                ))
            });
        if let Err(finding) = step {
            builder
                .open
                .iter()
                .for_each(|open| open.note_keys(builder.notes));
            builder.notes.findings.push(finding);
            return false;
        }
        if let Some(document) = builder.finished.take() {
            each(&document, builder.notes);
        }
    }
    true
}

fn limit_flow_items(text: &str, notes: &mut Notes) {
    let mut items = 0;
    for (line, number) in text.lines().zip(1..) {
        if line == "---" || line.starts_with("--- ") {
            items = 0;
        }
        items += line
            .bytes()
            .filter(|byte| matches!(byte, b',' | b'[' | b'{'))
            .count();
        if items > MOST_FLOW_ITEMS {
            let message =
                format!("this document has more than {MOST_FLOW_ITEMS} brackets and commas");
            return notes
                .findings
                .add(Span::new(number, 1, 0), message, ONE_EACH);
        }
    }
}

const ONE_EACH: &str = "a document is one service, gateway or pipeline; put `---` between them";
const SPLIT: &str = "split it into several files in a directory";

pub fn too_deep(at: Span) -> Finding {
    Finding::new(
        at,
        format!("this is nested more than {DEEPEST} levels deep"),
        "check the brackets and the indentation",
    )
}

struct Open<'a> {
    at: Span,
    anchor: usize,
    is_map: bool,
    children: Vec<Node<'a>>,
    depth: usize,
}

impl Open<'_> {
    /// Lets excerpts show the keys. Between braces, half of a secret can pass for a key with no value.
    fn note_keys(&self, notes: &mut Notes) {
        let has_braces = self.at.width > 0;
        for entry in self.children.chunks(2).filter(|_| self.is_map) {
            let has_value = entry.get(1).is_some_and(|value| !value.is_blank());
            let key = entry
                .first()
                .filter(|key| key.text().is_some_and(|text| !text.contains('=')));
            notes
                .harmless
                .extend(key.filter(|_| has_value || !has_braces).map(|key| key.at));
        }
    }
}

struct Builder<'a, 'n> {
    notes: &'n mut Notes,
    open: Vec<Open<'a>>,
    /// With each node's depth, which aliases of aliases could otherwise raise without limit.
    anchors: HashMap<usize, (Node<'a>, usize)>,
    finished: Option<Node<'a>>,
    /// In the current document.
    nodes: usize,
}

impl<'a> Builder<'a, '_> {
    fn take(&mut self, event: Event<'a>, span: saphyr_parser::Span) -> Result<(), Finding> {
        let (start, end) = (span.start, span.end);
        let width = if start.line() == end.line() {
            end.col().saturating_sub(start.col())
        } else {
            0
        };
        let at = Span::new(start.line(), start.col() + 1, width);
        match event {
            Event::DocumentStart(_) => (self.anchors, self.nodes) = (HashMap::new(), 0),
            Event::Scalar(text, style, anchor, tag) => {
                let plain = style == ScalarStyle::Plain && tag.is_none();
                self.check_tag(tag.as_deref(), at);
                if plain && syntax::has_odd_space(&text) {
                    return Err(syntax::odd_space(at));
                }
                let weight = NODE_WEIGHT + text.len();
                self.charge(weight, at)?;
                self.place(
                    Node {
                        at,
                        value: Value::Scalar {
                            text: Rc::new(text),
                            plain,
                        },
                        weight,
                    },
                    anchor,
                    0,
                )?;
            }
            Event::Alias(anchor) => {
                self.notes.harmless.push(at);
                let (node, depth) = self.anchors.get(&anchor).cloned().ok_or_else(|| {
                    let message = "this alias refers to itself or to another document";
                    Finding::new(
                        at,
                        message,
                        "an anchor can be used after its value ends, up to the next `---`",
                    )
                })?;
                self.charge(node.weight, at)?;
                self.place(Node { at, ..node }, 0, depth)?;
            }
            Event::SequenceStart(anchor, tag) => self.begin(at, anchor, tag.as_deref(), false)?,
            Event::MappingStart(anchor, tag) => self.begin(at, anchor, tag.as_deref(), true)?,
            Event::SequenceEnd | Event::MappingEnd => self.end()?,
            Event::Nothing | Event::StreamStart | Event::StreamEnd | Event::DocumentEnd => {}
        }
        Ok(())
    }

    fn check_tag(&mut self, tag: Option<&Tag>, at: Span) {
        let is_known = |tag: &Tag| {
            tag.is_yaml_core_schema()
                && ["str", "int", "float", "bool", "map", "seq"].contains(&&*tag.suffix)
        };
        if !tag.is_none_or(is_known) {
            self.notes.findings.add(
                at,
                "YAML tags are not supported",
                "quote a value that starts with `!`",
            );
        }
    }

    fn charge(&mut self, weight: usize, at: Span) -> Result<(), Finding> {
        self.nodes += 1;
        if self.nodes > MOST_NODES {
            return Err(Finding::new(
                at,
                format!("this document has more than {MOST_NODES} keys and values"),
                ONE_EACH,
            ));
        }
        self.notes.bulk += Bulk {
            documents: 0,
            weight,
        };
        self.notes.bulk.excess(at)
    }

    fn begin(
        &mut self,
        at: Span,
        anchor: usize,
        tag: Option<&Tag>,
        is_map: bool,
    ) -> Result<(), Finding> {
        if self.open.len() >= DEEPEST {
            return Err(too_deep(at));
        }
        self.check_tag(tag, at);
        self.open.push(Open {
            at,
            anchor,
            is_map,
            children: Vec::new(),
            depth: 1,
        });
        self.charge(NODE_WEIGHT, at)
    }

    fn end(&mut self) -> Result<(), Finding> {
        let Some(open) = self.open.pop() else {
            return Ok(());
        };
        open.note_keys(self.notes);
        let Open {
            at,
            anchor,
            is_map,
            children,
            depth,
        } = open;
        let weight = NODE_WEIGHT + children.iter().map(|child| child.weight).sum::<usize>();
        let value = if is_map {
            Value::Map(self.pair(&children).into())
        } else {
            Value::List(children.into())
        };
        self.place(Node { at, value, weight }, anchor, depth)
    }

    fn place(&mut self, node: Node<'a>, anchor: usize, depth: usize) -> Result<(), Finding> {
        if depth > DEEPEST {
            return Err(too_deep(node.at));
        }
        if anchor != 0 {
            self.anchors.insert(anchor, (node.clone(), depth));
        }
        if let Some(parent) = self.open.last_mut() {
            parent.depth = parent.depth.max(depth + 1);
            parent.children.push(node);
        } else if !node.is_blank() && !node.is_null() {
            self.notes.bulk.documents += 1;
            self.notes.bulk.excess(node.at)?;
            // `container` is copied into every version, just as an alias would be.
            if let (Some(shared), Some(versions)) = (node.get("container"), node.get("versions")) {
                self.charge(
                    shared
                        .weight
                        .saturating_mul(versions.entries().len().saturating_sub(1)),
                    node.at,
                )?;
            }
            self.finished = Some(node);
        }
        Ok(())
    }

    /// A mapping's own entries, then those from `<<` that it lacks.
    fn pair(&mut self, children: &[Node<'a>]) -> Vec<(Node<'a>, Node<'a>)> {
        let mut entries = Vec::with_capacity(children.len() / 2);
        let mut lines = HashMap::with_capacity(children.len() / 2);
        let mut merged = Vec::new();
        for [key, value] in children.as_chunks().0 {
            let Some(name) = key.text() else {
                let hint =
                    "if `{{ ... }}` belongs to a template, render it first; otherwise quote it";
                self.notes.findings.add(
                    key.at,
                    "a key must be text, not a list or a mapping",
                    hint,
                );
                continue;
            };
            if key.plain() == Some("<<") {
                match &value.value {
                    Value::List(items) => merged.extend(items.iter()),
                    _ => merged.push(value),
                }
            } else if let Some(line) = lines.insert(name, key.at.line) {
                let message = format!(
                    "the key {} is repeated",
                    key.as_key_of(value).unwrap_or("here".into())
                );
                let separator = if name == "kind" {
                    "; put `---` between documents"
                } else {
                    ""
                };
                self.notes.findings.add(
                    key.at,
                    message,
                    format!("it is also on line {line}{separator}"),
                );
            } else {
                entries.push((key.clone(), value.clone()));
            }
        }
        let mut inherited = HashSet::new();
        for source in merged {
            if !matches!(source.value, Value::Map(_)) {
                self.notes.findings.add(
                    source.at,
                    "`<<` takes a mapping or a list of mappings",
                    "write `<<: *name`",
                );
            }
            let mut is_new = |name| !lines.contains_key(name) && inherited.insert(name);
            entries.extend(
                source
                    .entries()
                    .iter()
                    .filter(|(key, _)| key.text().is_some_and(&mut is_new))
                    .cloned(),
            );
        }
        entries
    }
}
