//! What `secret.json.j2` sees.

use serde::Serialize;

use crate::{
    base::Secret,
    xds::{KeyPair, Pem, SecretFile, SecretId},
};

#[derive(Serialize)]
pub struct View<'a> {
    serial: String,
    name: String,
    pair: Option<&'a KeyPair>,
    authorities: Option<&'a Secret>,
}

/// `None` for one that has been deleted.
pub fn of(id: SecretId, file: &SecretFile) -> Option<View<'_>> {
    let (pair, authorities) = match file.content.as_ref()? {
        Pem::Own(pair) | Pem::Issued(pair) => (Some(pair), None),
        Pem::Authorities(authorities) => (None, Some(authorities)),
    };
    Some(View {
        serial: file.config_version.0.to_string(),
        name: id.to_string(),
        pair,
        authorities,
    })
}
