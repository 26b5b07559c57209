//! A list of servers as text: one to a line, or a JSON array.

use cutover_core::{manifest::as_in_manifest, yaml::decode};

use super::Answer;

/// One bad entry fails the whole list, which may have been cut short there.
pub fn parse(bytes: &[u8]) -> Answer {
    let text = decode(bytes).map_err(|finding| finding.message)?;
    // The entry is not quoted: a path that is mistyped may name a file of secrets.
    let entry = |unit: &str, number: usize, entry: &str| {
        as_in_manifest::endpoint(entry)
            .map_err(|_| format!("{unit} {number} is neither `host:port` nor `unix:/path`"))
    };
    if let Ok(items) = serde_json::from_str::<Vec<String>>(&text) {
        return items
            .iter()
            .zip(1..)
            .map(|(item, number)| entry("item", number, item))
            .collect();
    }
    let lines = text
        .lines()
        .map(|line| line.split('#').next().unwrap_or_default().trim())
        .zip(1..);
    lines
        .filter(|(line, _)| !line.is_empty())
        .map(|(line, number)| entry("line", number, line))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::parse;

    fn listed(text: &str) -> Result<String, String> {
        parse(text.as_bytes())
            .map(|servers| servers.iter().map(|server| format!("{server} ")).collect())
    }

    #[test]
    fn lines_and_json_say_the_same() {
        let expected = Ok("unix:/a.sock [::1]:80 web:80 ".to_owned());
        assert_eq!(
            listed("\u{feff}[::1]:80\r\n\n# spare\n WEB:80 # rack 2\nweb:80\nunix:/a.sock"),
            expected
        );
        assert_eq!(
            listed(r#"["web:80", "[::1]:80", "unix:/a.sock"]"#),
            expected
        );
        let utf16: Vec<u8> = "\u{feff}web:80\r\n"
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect();
        assert_eq!(parse(&utf16), parse(b"web:80"));
    }

    #[test]
    fn a_bad_entry_fails_the_list_and_is_not_shown() {
        assert_eq!(
            listed("web:80\n\nhunter2"),
            Err("line 3 is neither `host:port` nor `unix:/path`".to_owned())
        );
        assert!(listed(r#"["web:80", "web:8"#).is_err());
    }
}
