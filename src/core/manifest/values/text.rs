//! Names, paths on the host, and free text.

use std::path::PathBuf;

use super::{accept, is_word, scalar};
use crate::{
    base::Secret,
    yaml::{Hidden, finding::ValueError, text::is_unprintable},
};

/// The limit, in bytes, on the body of a fixed response.
pub const MAX_BODY_SIZE: usize = 64 * 1024;

/// Linux allows no more bytes than about this in one argument or environment variable.
const MAX_ARGUMENT_LEN: usize = 127 * 1024;

fn bounded(text: String, max_len: usize) -> Result<String, ValueError> {
    if text.len() > max_len {
        Err(ValueError::new(
            format!("this value is longer than {max_len} bytes"),
            "shorten it",
        ))
    } else if text.contains('\0') {
        Err(ValueError::new(
            "this value holds a NUL character",
            "remove it",
        ))
    } else {
        Ok(text)
    }
}

/// Whether `text` is 1 to `max_len` bytes of printable text, with no space at either end.
pub fn is_line(text: &str, max_len: usize) -> bool {
    (1..=max_len).contains(&text.len()) && text.trim() == text && !text.contains(is_unprintable)
}

/// Checks the name of an environment variable. The error does not quote the name, because a
/// mistyped line can put the secret value in it.
pub fn variable_name(name: String) -> Result<String, ValueError> {
    if !is_word(&name, "_.-:", 255) {
        Err(ValueError::new(
            "this is not the name of a variable",
            "use letters, digits and `_`",
        ))
    } else if name.starts_with("CUTOVER_") {
        Err(ValueError::new(
            "variables that start with `CUTOVER_` are set by cutover",
            "choose another name",
        ))
    } else {
        Ok(name)
    }
}

pub fn variable_value(value: String) -> Result<Secret, ValueError> {
    bounded(value, MAX_ARGUMENT_LEN).map(|value| value.as_str().into())
}

scalar!(Name(String) from String as Hidden, |text| {
    accept(is_line(&text, 200), text, "a usable name", "use 1 to 200 bytes of printable text, with no space at either end")
});
scalar!(Text(String) from String as Hidden, |text| bounded(text, 64 * 1024));
scalar!(Body(String) from String as Hidden, |text| bounded(text, MAX_BODY_SIZE));
scalar!(VariableName(String) from Hidden as String, |Hidden(text)| variable_name(text));
scalar!(SecretText(Secret) from Hidden as Hidden, |Hidden(text)| variable_value(text));
scalar!(Argument(String) from Hidden as Hidden, |Hidden(text)| bounded(text, MAX_ARGUMENT_LEN));
scalar!(CommandLine(Vec<String>) from Hidden as String, |Hidden(text)| {
    // In shell syntax, an unquoted `#` starts a comment. Reject it, rather than silently drop the
    // rest of the command.
    let text = bounded(text, MAX_ARGUMENT_LEN)?;
    let words = shlex::split(&text).filter(|words| words.concat().matches('#').count() == text.matches('#').count());
    words.ok_or_else(|| {
        ValueError::new("this command has an unclosed quote or an unquoted `#`", "quote it, or write the command as a list")
    })
});
scalar!(HostPath(PathBuf) from String as String, |text| host_path(text));

pub fn host_path(text: String) -> Result<PathBuf, ValueError> {
    let is_valid = is_line(&text, 4000) && !text.starts_with('~');
    accept(
        is_valid,
        text,
        "a usable path",
        "write an absolute path, or one from the manifest's folder; `~` is not expanded",
    )
    .map(PathBuf::from)
}

scalar!(Word(String) from String as Hidden, |text| {
    accept(is_word(&text, "-_", 63), text, "a usable name", "use 1 to 63 letters, digits, `-` and `_`")
});
scalar!(Label(String) from String as Hidden, |text| {
    accept(is_line(&text, 512) && !text.contains(['"', '\\']), text, "usable here", "use one line, with no `\"` or `\\`")
});
