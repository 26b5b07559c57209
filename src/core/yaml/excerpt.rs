//! The offending line of an error.
//!
//! A misspelt or misplaced `env` is just as secret as a correct one, so nothing is shown unless it
//! is known to be harmless: keys, punctuation, and values that were read as ordinary settings.

use super::{finding::Span, text::escape};

const MASK: &str = "***";
const CUT: char = '…';
const WIDTH: usize = 160;
/// Further along than this, a line was written by a program and is not worth the search.
const FURTHEST: usize = 4096;

/// The part of `line` around `at`. `harmless` is sorted, and may hold spans of other lines.
pub fn of(line: &str, at: Span, harmless: &[Span]) -> Option<String> {
    let column = at.column as usize;
    if column > FURTHEST {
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
        shown
            .iter_mut()
            .skip(from)
            .take(span.width as usize)
            .for_each(|shown| *shown = true);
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

/// Keeps the punctuation at both ends, and drops a comment.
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

/// What stands before `column`, unless masking or escaping has moved the columns.
pub fn before(excerpt: &str, column: usize) -> Option<String> {
    let before: String = excerpt.chars().take(column.saturating_sub(1)).collect();
    (!before.contains(['*', '\\', CUT])).then_some(before)
}

/// The key that starts a line which could not be parsed.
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
