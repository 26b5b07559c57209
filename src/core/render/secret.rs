//! The view for `secret.json.j2`.

use serde::Serialize;

use crate::{
    base::Secret,
    xds::{KeyPair, Pem, SecretFile, SecretId},
};

/// Exactly one of `pair` and `authorities` is set.
#[derive(Serialize)]
pub struct View<'a> {
    /// The file's config version. Users' templates refer to it by this name.
    serial: String,
    /// A line to put before the PEM text, which PEM parsers ignore. It differs for each write. If
    /// Envoy reads content that it has rejected before, it sees no change and reports success.
    stamp: String,
    name: String,
    pair: Option<&'a KeyPair>,
    authorities: Option<&'a Secret>,
}

/// `None` for a secret that has been deleted.
pub fn view(id: SecretId, file: &SecretFile) -> Option<View<'_>> {
    let (pair, authorities) = match file.content.as_ref()? {
        Pem::FromFiles(pair) | Pem::Issued(pair) => (Some(pair), None),
        Pem::Authorities(authorities) => (None, Some(authorities)),
    };
    Some(View {
        serial: file.config_version.0.to_string(),
        stamp: format!("write {}\n", file.config_version.0),
        name: id.to_string(),
        pair,
        authorities,
    })
}
