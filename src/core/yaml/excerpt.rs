//! Builds the excerpt of an error: the offending line, with possible secrets masked.
//!
//! The values of a misspelt or misplaced `env` are just as secret as those of a correct one. So the
//! excerpt shows only what is known to be harmless: keys, punctuation, and values that were read as
//! ordinary settings.

use super::{finding::Span, text::escape};

const MASK: &str = "***";
const CUT: char = '…';
const WIDTH: usize = 160;
/// An error beyond this column gets no excerpt. Such a line was written by a program, and is not
/// worth searching.
const MAX_COLUMN: usize = 4096;

/// The part of `line` around `at`, with everything outside `harmless` masked. `harmless` must be
/// sorted, and may hold spans of other lines.
pub fn of(line: &str, at: Span, harmless: &[Span]) -> Option<String> {
    let column = at.column as usize;
    if column > MAX_COLUMN {
        return None;
    }
    let start = if column > WIDTH {
        column - WIDTH / 2
    } else {
        0
    };
    let end = column + WIDTH;
    let chars: Vec<char> = line.chars().take(end).collect();
    let mut shown = vec![false; chars.len()];
    let first = harmless.partition_point(|span| span.line < at.line);
    let spans = harmless.get(first..)?.iter();
    for span in spans.take_while(|span| span.line == at.line && span.column as usize <= end) {
        let from = (span.column as usize).saturating_sub(1);
        for is_shown in shown.iter_mut().skip(from).take(span.width as usize) {
            *is_shown = true;
        }
    }
    let marked: Vec<_> = chars.into_iter().zip(shown).skip(start).collect();
    let mut excerpt = if start > 0 {
        CUT.to_string()
    } else {
        String::new()
    };
    for run in marked.chunk_by(|a, b| a.1 == b.1) {
        let text: String = run.iter().map(|(c, _)| c).collect();
        excerpt += &if run.iter().any(|(_, shown)| *shown) {
            text
        } else {
            mask(&text)
        };
    }
    let cut = line.chars().nth(end).map(|_| CUT);
    let excerpt: String = escape(excerpt.trim_end_matches(' '))
        .chars()
        .chain(cut)
        .collect();
    (!excerpt.is_empty()).then_some(excerpt)
}

/// Masks `text`, but keeps the punctuation at both ends. A comment is dropped.
fn mask(text: &str) -> String {
    let rest = text.trim_start_matches(|c: char| c.is_whitespace() || "{}[],:-".contains(c));
    let before = text.strip_suffix(rest).unwrap_or_default();
    if rest.is_empty() || rest.starts_with('#') {
        return before.to_owned();
    }
    let hidden = rest.trim_end_matches([' ', '{', '}', '[', ']', ',']);
    format!(
        "{before}{MASK}{}",
        rest.strip_prefix(hidden).unwrap_or_default()
    )
}

/// The text before `column`, for placing the caret. It is `None` if masking or escaping has shifted
/// the columns.
pub fn before(excerpt: &str, column: usize) -> Option<String> {
    let before: String = excerpt.chars().take(column.saturating_sub(1)).collect();
    (!before.contains(['*', '\\', CUT])).then_some(before)
}

/// The position of the key at the start of a line that could not be parsed.
pub fn leading_key(line: &str, number: usize) -> Option<Span> {
    let (key, rest) = line.split_once(':')?;
    let is_word = key
        .trim()
        .trim_start_matches("- ")
        .chars()
        .all(|c| c.is_alphanumeric() || "_-.".contains(c));
    (is_word && rest.chars().next().is_none_or(char::is_whitespace))
        .then(|| Span::new(number, 1, key.chars().count()))
}
