//! Parses env files: lines of `NAME=value`, in the syntax that shells, Compose and systemd have in
//! common. Variables in values are not expanded.

use std::collections::BTreeMap;

use crate::{
    base::Secret,
    manifest::values::{variable_name, variable_value},
    yaml::{
        Finding,
        finding::{Findings, Span, ValueError},
        text,
    },
};

/// Parses an env file. If a name is repeated, the later line wins, as in a shell. A finding never
/// quotes the file, since any part of it may be a secret.
pub fn parse_env_file(bytes: &[u8]) -> Result<BTreeMap<String, Secret>, Vec<Finding>> {
    let text = text::decode(bytes).map_err(|finding| vec![finding])?;
    let mut variables = BTreeMap::new();
    let mut findings = Findings::default();
    let mut lines = text.lines().zip(1..);
    while let Some((line, number)) = lines.next() {
        // Concatenating files leaves a byte-order mark at the start of a later line.
        let line = line.trim_start_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
        if line.is_empty() || line.starts_with(['#', ';']) {
            continue;
        }
        match assignment(line, &mut lines.by_ref().map(|(line, _)| line)) {
            Ok((name, value)) => {
                variables.insert(name, value);
            }
            Err(error) => findings.push(error.at(Span::new(number, 1, 0))),
        }
    }
    if findings.is_empty() {
        Ok(variables)
    } else {
        Err(findings.iter().cloned().collect())
    }
}

fn assignment<'a>(
    line: &'a str,
    more: &mut impl Iterator<Item = &'a str>,
) -> Result<(String, Secret), ValueError> {
    let (name, rest) = line.split_once('=').ok_or_else(|| {
        ValueError::new(
            "this line has no `=`",
            "write `NAME=value`, and quote a value of several lines",
        )
    })?;
    let name = name.trim_end();
    let name = name
        .strip_prefix("export")
        .filter(|rest| rest.starts_with(char::is_whitespace))
        .unwrap_or(name);
    let mut chars = rest.trim_start().chars();
    let value = match chars.next() {
        Some(quote @ ('"' | '\'')) => quoted(quote, chars.as_str(), more)?,
        _ => without_comment(rest).trim().to_owned(),
    };
    Ok((
        variable_name(name.trim_start().to_owned())?,
        variable_value(value)?,
    ))
}

/// A `#` starts a comment only after a space, so `a#b` is a value.
fn without_comment(text: &str) -> &str {
    let start = [" #", "\t#"]
        .into_iter()
        .filter_map(|mark| text.find(mark))
        .min();
    start.and_then(|start| text.get(..start)).unwrap_or(text)
}

/// Reads a quoted value. `first` is the text after the opening `quote`, and lines are taken from
/// `more` until the quote closes.
fn quoted<'a>(
    quote: char,
    first: &'a str,
    more: &mut impl Iterator<Item = &'a str>,
) -> Result<String, ValueError> {
    let mut value = String::new();
    for line in std::iter::once(first).chain(more) {
        let mut chars = line.chars();
        while let Some(c) = chars.next() {
            match c {
                '\\' if quote == '"' => match chars.next() {
                    Some('n') => value.push('\n'),
                    Some('r') => value.push('\r'),
                    Some('t') => value.push('\t'),
                    Some(c @ ('"' | '\\' | '$' | '`')) => value.push(c),
                    other => value.extend(std::iter::once('\\').chain(other)),
                },
                _ if c != quote => value.push(c),
                // `'\''` is how a shell writes a single quote inside single quotes.
                '\'' if chars.as_str().starts_with(r"\''") => {
                    value.push('\'');
                    chars.nth(2);
                }
                _ if without_comment(chars.as_str()).trim().is_empty() => return Ok(value),
                _ => {
                    return Err(ValueError::new(
                        "text follows the closing quote",
                        "put the whole value in one pair of quotes",
                    ));
                }
            }
        }
        value.push('\n');
    }
    Err(ValueError::new(
        "a quote is never closed",
        "close it, or put the value in the other kind of quotes",
    ))
}
