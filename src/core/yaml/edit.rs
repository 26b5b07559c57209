//! Makes changed copies of a tree. A copy shares the unchanged nodes with the original.

use std::{borrow::Cow, rc::Rc};

use super::node::{Node, Value};
use crate::yaml::finding::Span;

impl<'a> Node<'a> {
    pub fn items(&self) -> &[Node<'a>] {
        match &self.value {
            Value::List(items) => items,
            _ => &[],
        }
    }

    /// A copy of a mapping without the keys for which `is_unwanted` is true.
    pub fn without(&self, is_unwanted: impl Fn(&str) -> bool) -> Self {
        let Value::Map(entries) = &self.value else {
            return self.clone();
        };
        let kept = entries
            .iter()
            .filter(|(key, _)| !key.text().is_some_and(&is_unwanted));
        Self {
            value: Value::Map(kept.cloned().collect()),
            ..*self
        }
    }

    /// Calls `change` for each scalar value, but not for keys. The text that it returns counts as
    /// quoted, so it is never read as null or blank. Returns `None` if nothing was changed.
    pub fn rewrite(&self, change: &mut impl FnMut(&str, Span) -> Option<String>) -> Option<Self> {
        let value = match &self.value {
            Value::Scalar { text, .. } => Value::Scalar {
                text: Rc::new(Cow::Owned(change(text, self.at)?)),
                plain: false,
            },
            Value::List(items) => Value::List(with_changes(items, |item| item.rewrite(change))?),
            Value::Map(entries) => Value::Map(with_changes(entries, |(key, value)| {
                Some((key.clone(), value.rewrite(change)?))
            })?),
        };
        Some(Self { value, ..*self })
    }
}

fn with_changes<T: Clone>(items: &[T], mut change: impl FnMut(&T) -> Option<T>) -> Option<Rc<[T]>> {
    let mut copy = None;
    for (index, item) in items.iter().enumerate() {
        if let Some(changed) = change(item) {
            copy.get_or_insert_with(|| items.to_vec())[index] = changed;
        }
    }
    copy.map(Rc::from)
}
