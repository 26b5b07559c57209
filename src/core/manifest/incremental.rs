//! The services that an edit of a file has left alone, so that only the rest is parsed again.

use std::collections::HashMap;

use super::Draft;
use crate::yaml::{Bulk, Notes, finding::Span};

#[derive(Clone, Copy)]
pub struct Document {
    pub line: u32,
    pub bulk: Bulk,
}

/// An earlier reading of the file, which found it sound. Each list is in the order of its lines.
pub struct Earlier<'a> {
    pub text: &'a str,
    pub documents: &'a [Document],
    pub drafts: &'a [Draft],
    pub harmless: &'a [Span],
}

/// A head start on reading a file. The default is none.
#[derive(Default)]
pub struct Unchanged {
    pub documents: Vec<Document>,
    pub drafts: Vec<Draft>,
    /// As reading those documents would have left them.
    pub notes: Notes,
}

/// Also gives the text with those documents blanked, and every other line in its place.
pub fn find(earlier: &Earlier<'_>, text: &str) -> (Unchanged, String) {
    let known: HashMap<_, _> = stretches(earlier.text)
        .map(|old| (old.text, old.first_line))
        .collect();
    let (mut unchanged, mut rest) = (Unchanged::default(), String::new());
    for new in stretches(text) {
        let old = known.get(new.text).map(|first_line| Stretch {
            first_line: *first_line,
            ..new
        });
        let found = old.map(|old| {
            (
                old,
                old.part_of(earlier.documents, |document| document.line),
                old.part_of(earlier.drafts, Draft::line),
            )
        });
        let Some((old, &[Document { line, bulk }], [draft])) = found else {
            rest.push_str(new.text);
            continue;
        };
        // Line 0 is that of a key that was not written.
        let moved = |line: u32| {
            line.checked_sub(old.first_line)
                .map_or(0, |offset| new.first_line + offset)
        };
        let moved_span = |at: Span| Span {
            line: moved(at.line),
            ..at
        };
        unchanged.documents.push(Document {
            line: moved(line),
            bulk,
        });
        unchanged.drafts.push(draft.moved(moved_span));
        let harmless = old.part_of(earlier.harmless, |at| at.line);
        unchanged
            .notes
            .harmless
            .extend(harmless.iter().copied().map(moved_span));
        unchanged.notes.bulk += bulk;
        // The marker stays, or a block of text in the document before would take in the blank lines.
        rest.push_str("---");
        rest.extend((0..new.lines).map(|_| '\n'));
    }
    (unchanged, rest)
}

/// From one `---` up to the next. YAML lets nothing but a directive reach across that.
#[derive(Clone, Copy)]
struct Stretch<'a> {
    text: &'a str,
    first_line: u32,
    lines: u32,
}

impl Stretch<'_> {
    fn part_of<'i, T>(&self, items: &'i [T], line: impl Fn(&T) -> u32) -> &'i [T] {
        let place = |first: u32| items.partition_point(|item| line(item) < first);
        &items[place(self.first_line)..place(self.first_line + self.lines)]
    }
}

fn stretches(text: &str) -> impl Iterator<Item = Stretch<'_>> {
    let has_directives = text.starts_with('%') || text.contains("\n%");
    let is_marker =
        move |line: &str| !has_directives && (line == "---\n" || line.starts_with("--- "));
    let mut lines = text.split_inclusive('\n').peekable();
    let (mut start, mut first_line) = (0, 1);
    std::iter::from_fn(move || {
        let (mut end, mut count) = (start + lines.next()?.len(), 1);
        while let Some(line) = lines.next_if(|line| !is_marker(line)) {
            (end, count) = (end + line.len(), count + 1);
        }
        let stretch = Stretch {
            text: &text[start..end],
            first_line,
            lines: count,
        };
        (start, first_line) = (end, first_line + count);
        Some(stretch)
    })
}
