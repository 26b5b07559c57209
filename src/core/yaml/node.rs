//! A piece of a document, with its position.

use std::{borrow::Cow, rc::Rc};

use crate::yaml::{finding::Span, text::quote};

#[derive(Clone, Debug)]
pub struct Node<'a> {
    pub at: Span,
    pub value: Value<'a>,
    /// About the memory that it would take if every alias were a copy.
    pub(super) weight: usize,
}

/// Cloning is cheap, so an alias costs nothing until the limits have been checked.
#[derive(Clone, Debug)]
pub enum Value<'a> {
    Scalar {
        text: Rc<Cow<'a, str>>,
        plain: bool,
    },
    List(Rc<[Node<'a>]>),
    /// Keys are distinct scalars.
    Map(Rc<[(Node<'a>, Node<'a>)]>),
}

impl<'a> Node<'a> {
    pub fn text(&self) -> Option<&str> {
        match &self.value {
            Value::Scalar { text, .. } => Some(text),
            _ => None,
        }
    }

    pub(super) fn plain(&self) -> Option<&str> {
        self.text()
            .filter(|_| matches!(self.value, Value::Scalar { plain: true, .. }))
    }

    /// Whether nothing at all was written.
    pub fn is_blank(&self) -> bool {
        self.plain() == Some("")
    }

    pub fn is_null(&self) -> bool {
        matches!(self.plain(), Some("~" | "null" | "Null" | "NULL"))
    }

    pub fn entries(&self) -> &[(Node<'a>, Node<'a>)] {
        match &self.value {
            Value::Map(entries) => entries,
            _ => &[],
        }
    }

    pub fn get(&self, key: &str) -> Option<&Node<'a>> {
        self.entries()
            .iter()
            .find(|(name, _)| name.text() == Some(key))
            .map(|(_, value)| value)
    }

    /// A key for a message. Half of a secret can be taken for a key, but then has no value, or has a `=`.
    pub fn as_key_of(&self, value: &Node) -> Option<String> {
        self.text()
            .filter(|text| !value.is_blank() && !text.contains('='))
            .map(quote)
    }
}
