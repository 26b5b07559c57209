//! Helpers that format text for a terminal.

use std::fmt::Write;

use anstyle::Style;
use serde::Serialize;
use unicode_width::UnicodeWidthStr;

/// Escapes every character that a terminal would act on, except line breaks. Use it on untrusted
/// text, such as a container's output.
pub fn printable(text: &str) -> String {
    // Unicode's bidirectional controls, and its line and paragraph separators.
    let moves_text = |c| matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if (c.is_control() && c != '\n') || moves_text(c) {
            safe.extend(c.escape_default());
        } else {
            safe.push(c);
        }
    }
    safe
}

/// The string that an enum variant, such as a phase, has in the JSON status.
pub fn json_name(value: impl Serialize) -> String {
    serde_json::to_value(value)
        .ok()
        .and_then(|value| value.as_str().map(str::to_owned))
        .unwrap_or_default()
}

/// Pads the cells so that the columns line up. `style(row, column)` gives the style of each cell.
pub fn columns<const N: usize>(
    rows: &[[String; N]],
    style: impl Fn(usize, usize) -> Style,
) -> String {
    let widths: [_; N] = std::array::from_fn(|column| {
        rows.iter()
            .map(|row| row[column].width())
            .max()
            .unwrap_or(0)
    });
    let mut text = String::new();
    for (index, row) in rows.iter().enumerate() {
        let mut line = String::new();
        for (column, (cell, width)) in row.iter().zip(widths).enumerate() {
            let style = style(index, column);
            let _ = write!(
                line,
                "{style}{cell}{style:#}{:1$}",
                "",
                width - cell.width() + 2
            );
        }
        let _ = writeln!(text, "{}", line.trim_end());
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_moves_or_hides_text_is_escaped() {
        assert_eq!(
            printable("é\n\x1b\u{200f}\u{2028}\u{202e}"),
            "é\n\\u{1b}\\u{200f}\\u{2028}\\u{202e}"
        );
    }
}
