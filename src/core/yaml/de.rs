//! A serde deserializer for the tree. It records each error and continues, so that one pass reports
//! them all.

use std::cell::RefCell;

use serde::{
    Deserializer,
    de::{
        DeserializeOwned, DeserializeSeed, IntoDeserializer, SeqAccess, Visitor,
        value::{MapDeserializer, SeqDeserializer},
    },
    forward_to_deserialize_any,
};

use super::{
    Diagnostics, Field, Node,
    node::Value,
    shapes::{HIDDEN, LIST, LOCATED, MAP, SCALAR},
};
use crate::yaml::{
    finding::{Span, ValueError, closest, suggest},
    text::quote,
};

/// Pairs of a key that other tools use and the manifest's key for it, for the hint on an unknown
/// key.
const SYNONYMS: [(&str, &str); 12] = [
    ("environment", "env"),
    ("ports", "port"),
    ("port", "listen"),
    ("args", "command"),
    ("cmd", "command"),
    ("healthcheck", "health"),
    ("networks", "network"),
    ("mounts", "volumes"),
    ("workdir", "workingDir"),
    ("stop_grace_period", "stopTimeout"),
    ("retries", "retry"),
    ("pause", "hold"),
];

/// The keys whose value is a name. For them, `null` is that word, and does not mean unset.
const NAMING_KEYS: [&str; 2] = ["name", "default"];

/// Deserializes a tree, and records every error in `diagnostics`.
pub fn deserialize<T: DeserializeOwned>(node: &Node, diagnostics: &mut Diagnostics) -> Field<T> {
    let diagnostics = RefCell::new(diagnostics);
    let reader = Reader {
        node,
        key: None,
        diagnostics: &diagnostics,
        hidden: false,
        skipped: false,
    };
    serde::Deserialize::deserialize(reader).unwrap_or_default()
}

#[derive(Clone, Copy)]
struct Reader<'r, 'n> {
    node: &'r Node<'r>,
    key: Option<&'r Node<'r>>,
    diagnostics: &'r RefCell<&'n mut Diagnostics>,
    hidden: bool,
    /// The value belongs to a misspelt key. It counts as set but invalid, so that the correct key
    /// is not also reported as missing.
    skipped: bool,
}

impl<'r> Reader<'r, '_> {
    fn child(self, key: Option<&'r Node<'r>>, node: &'r Node<'r>) -> Self {
        Self { node, key, ..self }
    }

    /// The position for an error in this value. For a collection or a blank value, that is its key.
    fn at(&self) -> Span {
        match self.key {
            Some(key) if self.skipped || self.node.text().is_none() || self.node.is_blank() => {
                key.at
            }
            _ => self.node.at,
        }
    }

    fn expected(&self, what: &str, hint: &str) -> ValueError {
        let subject = self
            .key
            .and_then(|key| key.as_key_of(self.node))
            .unwrap_or("this".into());
        let found = match self.node.value {
            Value::Scalar { .. } => "a single value",
            Value::List(_) => "a list",
            Value::Map(_) => "a mapping",
        };
        ValueError::new(format!("{subject} must be {what}, not {found}"), hint)
    }

    fn entries(&self) -> Result<&'r [(Node<'r>, Node<'r>)], ValueError> {
        if matches!(self.node.value, Value::Map(_)) || self.node.is_blank() || self.node.is_null() {
            return Ok(self.node.entries());
        }
        Err(self.expected(
            "a mapping",
            "write `key: value` lines, with a space after the colon and no dash",
        ))
    }

    /// Reports an unknown key, and returns the field that was probably meant.
    fn unknown(
        &self,
        key: &Node,
        value: &Node,
        fields: &'static [&'static str],
    ) -> Option<&'static str> {
        let name = key.text().unwrap_or_default();
        // `nodes` is valid in a document, but it has been removed by now and so is not among
        // `fields`.
        let keys = fields
            .iter()
            .copied()
            .chain(fields.contains(&"kind").then_some("nodes"));
        let synonym = SYNONYMS
            .iter()
            .find(|(theirs, ours)| *theirs == name && fields.contains(ours));
        let meant = synonym
            .map(|(_, ours)| *ours)
            .or_else(|| closest(name, keys.clone()));
        let hint = match meant {
            None if name == "image" && fields.contains(&"versions") => {
                "write `versions: {v1: {image: ...}}`".into()
            }
            None if name == "restart" => {
                "remove it: an instance that ends is always replaced".into()
            }
            None if ["depends_on", "dependsOn", "healthcheck", "health", "ports"]
                .contains(&name)
                && fields.contains(&"image") =>
            {
                "`dependsOn`, `health` and `listen` are keys of the service, beside `versions`"
                    .into()
            }
            None if name.contains(':') => "put a space after the colon".into(),
            _ => suggest(meant.unwrap_or(name), keys),
        };
        let shown = meant.map(|_| quote(name)).or_else(|| key.as_key_of(value));
        let message = shown.map_or("unknown key".into(), |name| format!("unknown key {name}"));
        self.diagnostics
            .borrow_mut()
            .findings
            .add(key.at, message, hint);
        meant.filter(|meant| fields.contains(meant))
    }
}

impl<'de> Deserializer<'de> for Reader<'_, '_> {
    type Error = ValueError;

    /// Yields every scalar as text, exactly as typed. The type that is being deserialized decides
    /// what the text means.
    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ValueError> {
        let hint = "quote a value that starts with `{` or `[`, or that holds `: `";
        let text = self
            .node
            .text()
            .ok_or_else(|| self.expected("a single value", hint))?;
        if self.node.is_blank() {
            return Err(ValueError::new(
                "a value is missing",
                "give one, remove the key, or write \"\" for empty text",
            ));
        }
        if !self.hidden && self.key.is_some() && !text.contains("://") {
            self.diagnostics.borrow_mut().harmless.push(self.node.at);
        }
        visitor.visit_str(text)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        name: &str,
        visitor: V,
    ) -> Result<V::Value, ValueError> {
        if name != LOCATED {
            return visitor.visit_newtype_struct(Self {
                hidden: name == HIDDEN,
                ..self
            });
        }
        let shape = match self.node.value {
            Value::Scalar { .. } => SCALAR,
            Value::List(_) => LIST,
            Value::Map(_) => MAP,
        };
        let Span {
            line,
            column,
            width,
        } = self.at();
        visitor.visit_seq(Locator {
            header: [line, column, width, shape].into_iter(),
            reader: self,
        })
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ValueError> {
        let items = match &self.node.value {
            Value::List(items) => &**items,
            _ if self.node.is_blank() => &[],
            _ => return Err(self.expected("a list", "write `[a, b]`, or one `- item` to a line")),
        };
        visitor.visit_seq(SeqDeserializer::new(
            items.iter().map(|item| self.child(Some(item), item)),
        ))
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ValueError> {
        let entries = self.entries()?.iter();
        let readers =
            entries.map(|(key, value)| (self.child(None, key), self.child(Some(key), value)));
        visitor.visit_map(MapDeserializer::new(readers))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, ValueError> {
        let mut known = Vec::new();
        let mut misspelt = Vec::new();
        for (key, value) in self.entries()? {
            let name = key.text().unwrap_or_default();
            let reader = self.child(Some(key), value);
            if fields.contains(&name) {
                if !value.is_null() || NAMING_KEYS.contains(&name) {
                    known.push((name, reader));
                }
            } else if !name.starts_with("x-") && !self.diagnostics.borrow().findings.is_full() {
                misspelt.extend(
                    self.unknown(key, value, fields)
                        .map(|meant| (meant, reader)),
                );
            }
        }
        for (meant, reader) in misspelt {
            if known.iter().all(|(name, _)| *name != meant) {
                known.push((
                    meant,
                    Reader {
                        skipped: true,
                        ..reader
                    },
                ));
            }
        }
        visitor.visit_map(MapDeserializer::new(known.into_iter()))
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, ValueError> {
        let text: String = serde::Deserialize::deserialize(self)?;
        if !variants.contains(&text.as_str()) {
            let key = self.key.and_then(Node::text).unwrap_or(name);
            return Err(ValueError::not(
                &text,
                &format!("a known {key}"),
                suggest(&text, variants.iter().copied()),
            ));
        }
        visitor.visit_enum(text.into_deserializer())
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit
        unit_struct tuple tuple_struct identifier ignored_any
    }
}

impl IntoDeserializer<'_, ValueError> for Reader<'_, '_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

/// Yields the sequence that a request for [`LOCATED`] expects: the position, the shape, and the
/// value.
struct Locator<'r, 'n> {
    header: std::array::IntoIter<u32, 4>,
    reader: Reader<'r, 'n>,
}

impl<'de> SeqAccess<'de> for Locator<'_, '_> {
    type Error = ValueError;

    fn next_element_seed<T: DeserializeSeed<'de>>(
        &mut self,
        seed: T,
    ) -> Result<Option<T::Value>, ValueError> {
        if let Some(number) = self.header.next() {
            return seed.deserialize(number.into_deserializer()).map(Some);
        }
        if self.reader.skipped {
            return Ok(None);
        }
        let value = seed.deserialize(self.reader).map_err(|error| {
            if !error.message.is_empty() {
                self.reader
                    .diagnostics
                    .borrow_mut()
                    .findings
                    .push(error.at(self.reader.at()));
            }
        });
        Ok(value.ok())
    }
}
