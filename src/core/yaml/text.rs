//! Text on its way in from a file, and on its way out to a terminal.

use super::finding::{Finding, Span};

/// The text of a file however it was saved: without a byte-order mark, and with `\n` line ends.
pub fn decode(bytes: &[u8]) -> Result<String, Finding> {
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes)?,
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes)?,
        _ => match std::str::from_utf8(bytes) {
            Ok(text) => text.trim_start_matches('\u{feff}').to_owned(),
            Err(error) => {
                let good =
                    String::from_utf8_lossy(bytes.get(..error.valid_up_to()).unwrap_or_default());
                return Err(Finding::new(
                    end_of(&good),
                    "the text is not UTF-8",
                    "save the file as UTF-8",
                ));
            }
        },
    };
    let text = if text.contains('\r') {
        text.replace("\r\n", "\n").replace('\r', "\n")
    } else {
        text
    };
    match text.split_once('\0') {
        // The parser would take it for the end, and drop the rest in silence.
        Some((before, _)) => Err(Finding::new(
            end_of(before),
            "the file holds a NUL byte",
            "it is damaged or is not text; save it as UTF-8",
        )),
        None => Ok(text),
    }
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, Finding> {
    let (pairs, odd) = bytes.as_chunks();
    let text: Result<String, _> = char::decode_utf16(pairs.iter().copied().map(unit)).collect();
    text.ok().filter(|_| odd.is_empty()).ok_or_else(|| {
        Finding::new(
            Span::default(),
            "the text is damaged UTF-16",
            "save the file as UTF-8",
        )
    })
}

fn end_of(text: &str) -> Span {
    let last = text.rsplit('\n').next().unwrap_or_default();
    Span::new(text.matches('\n').count() + 1, last.chars().count() + 1, 0)
}

/// A space other than the ordinary one, as pasted from a web page.
pub fn is_odd_space(c: char) -> bool {
    !c.is_ascii() && c.is_whitespace()
}

/// Whether `c` would be invisible on a terminal, or would change how other text is shown.
pub fn is_unprintable(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{200b}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{2069}' | '\u{feff}')
}

pub fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        if is_unprintable(c) || is_odd_space(c) {
            escaped.extend(c.escape_default());
        } else {
            escaped.push(c);
        }
    }
    escaped
}

/// A user's text for a message: escaped, shortened, and without what looks like a URL's credentials.
pub fn quote(text: &str) -> String {
    const LONGEST: usize = 80;
    if let Some((scheme, _)) = text.split_once("://") {
        return quote(scheme).trim_end_matches('`').to_owned() + "://***`";
    }
    let mut chars = text.chars();
    let start: String = chars.by_ref().take(LONGEST).collect();
    format!(
        "`{}{}`",
        escape(&start),
        if chars.next().is_some() { "…" } else { "" }
    )
}
