//! Decodes the text of a file, and escapes text for a terminal.

use super::finding::{Finding, Span};

/// Decodes a file as UTF-8, or as UTF-16 if its byte-order mark says so. The result has no
/// byte-order mark, and its lines end with `\n`.
pub fn decode(bytes: &[u8]) -> Result<String, Finding> {
    let (text, encoding, has_errors) = encoding_rs::UTF_8.decode(bytes);
    if has_errors {
        // The decoder has put a replacement character where the bad bytes were.
        let before = text.split(char::REPLACEMENT_CHARACTER).next();
        return Err(Finding::new(
            end_of(before.unwrap_or_default()),
            format!("the text is not {}", encoding.name()),
            "save the file as UTF-8",
        ));
    }
    let text = if text.contains('\r') {
        text.replace("\r\n", "\n").replace('\r', "\n")
    } else {
        text.into_owned()
    };
    match text.split_once('\0') {
        // The parser would treat a NUL as the end of the file, and silently drop the rest.
        Some((before, _)) => Err(Finding::new(
            end_of(before),
            "the file holds a NUL byte",
            "it is damaged or is not text; save it as UTF-8",
        )),
        None => Ok(text),
    }
}

fn end_of(text: &str) -> Span {
    let last = text.rsplit('\n').next().unwrap_or_default();
    Span::new(text.matches('\n').count() + 1, last.chars().count() + 1, 0)
}

/// Whether `c` is a space outside ASCII, such as the no-break space in text pasted from a web page.
pub fn is_odd_space(c: char) -> bool {
    !c.is_ascii() && c.is_whitespace()
}

/// Whether `c` would be invisible on a terminal, or would change how other text is shown.
pub fn is_unprintable(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{200b}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{2069}' | '\u{feff}')
}

/// Escapes the characters that would be invisible or misleading on a terminal.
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

/// Quotes a user's text for a message. The text is escaped and shortened, and everything after
/// `://` is masked, since a URL may hold credentials.
pub fn quote(text: &str) -> String {
    const MAX_LEN: usize = 80;
    if let Some((scheme, _)) = text.split_once("://") {
        return quote(scheme).trim_end_matches('`').to_owned() + "://***`";
    }
    let mut chars = text.chars();
    let start: String = chars.by_ref().take(MAX_LEN).collect();
    format!(
        "`{}{}`",
        escape(&start),
        if chars.next().is_some() { "…" } else { "" }
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_byte_order_mark_selects_the_encoding() {
        for bytes in [
            &b"\xef\xbb\xbf\xc3\xa9\r\n"[..],
            b"\xff\xfe\xe9\0\r\0\n\0",
            b"\xfe\xff\0\xe9\0\r\0\n",
        ] {
            assert_eq!(decode(bytes).unwrap(), "é\n");
        }
    }

    #[test]
    fn bad_bytes_are_reported_at_their_position() {
        for (bytes, message) in [
            (&b"a\nb\xe9c"[..], "the text is not UTF-8"),
            (b"\xff\xfea\0\n\0b\0\0\xd8c\0", "the text is not UTF-16LE"),
            (b"\xfe\xff\0a\0\n\0b\0", "the text is not UTF-16BE"),
        ] {
            let finding = decode(bytes).unwrap_err();
            assert_eq!(
                (finding.at, &*finding.message),
                (Span::new(2, 2, 0), message)
            );
        }
    }
}
