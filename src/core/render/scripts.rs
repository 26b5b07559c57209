//! The Lua that Envoy runs where it has no filter that fits.

use std::fmt::Write;

pub const AUTHORIZE: &str = include_str!("lua/authorize.lua");
pub const BODY_LIMIT: &str = include_str!("lua/body_limit.lua");
pub const DICE: &str = include_str!("lua/dice.lua");
pub const STEP: &str = include_str!("lua/step.lua");

/// The script, with a table `settings` of strings.
pub fn with_settings(script: &str, settings: &[(&str, &str)]) -> String {
    let fields: Vec<_> = settings
        .iter()
        .map(|(name, value)| format!("{name} = {}", literal(value)))
        .collect();
    // Envoy's errors quote the first line, so nothing of the user's stands there.
    format!(
        "-- cutover\nlocal settings = {{ {} }}\n{script}",
        fields.join(", ")
    )
}

fn literal(text: &str) -> String {
    let mut literal = String::from('"');
    for byte in text.bytes() {
        match byte {
            b' '..=b'~' if byte != b'"' && byte != b'\\' => literal.push(byte.into()),
            _ => drop(write!(literal, "\\{byte:03}")),
        }
    }
    literal + "\""
}
