//! The files that a gateway or a pipeline names, such as certificates, keys and scripts.
//!
//! Validation only records their paths. The controller reads them, and checks their content.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::base::Secret;

/// Text that is written in the manifest, or in a file that it names.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Content {
    Inline(Secret),
    File(PathBuf),
}

/// What a named file must hold.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FileKind {
    /// A chain of certificates for the key at this path.
    Certificate(PathBuf),
    Key,
    Authorities,
    JwtSecret,
    Jwks,
    Users,
    Lua,
    Wasm,
}

/// The users and passwords in lines of `user:password`, or else the number of a line and its fault.
pub fn parse_users(text: &str) -> Result<Vec<(&str, &str)>, (usize, &'static str)> {
    let lines = text
        .lines()
        .zip(1..)
        .filter(|(line, _)| !line.trim().is_empty() && !line.starts_with('#'));
    let user = |(line, number)| match str::split_once(line, ':') {
        None | Some(("", _) | (_, "")) => Err((number, "this is not `user:password`")),
        Some((_, password)) if is_password_hash(password) => {
            Err((number, "Envoy cannot check a hashed password"))
        }
        Some(user) => Ok(user),
    };
    lines.map(user).collect()
}

/// Taken as a password, a hash would let in whoever has seen it, and nobody else.
pub fn is_password_hash(text: &str) -> bool {
    ["{SHA}", "$apr1$", "$2a$", "$2b$", "$2y$", "$5$", "$6$"]
        .iter()
        .any(|sign| text.starts_with(sign))
}
