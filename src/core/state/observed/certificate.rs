//! Certificates that an ACME authority issues.

use serde::{Deserialize, Serialize};

use crate::{
    base::{Secret, Timestamp, digest},
    manifest::Acme,
    xds::KeyPair,
};

/// A certificate to get, and to keep renewed.
#[derive(Clone, Debug, PartialEq)]
pub struct CertificateOrder {
    pub acme: Acme,
    /// The content of `acme.ca`.
    pub ca: Option<Secret>,
}

impl CertificateOrder {
    /// Tells apart the orders that one certificate cannot fill.
    pub fn key(&self) -> String {
        digest(
            self.acme
                .hosts
                .iter()
                .fold(self.acme.directory.clone(), |text, host| text + "\n" + host),
            16,
        )
    }
}

/// How an order stands. It is stored, so that a restart neither orders anew nor cuts a pause short.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct OrderState {
    pub certificate: Option<Certificate>,
    /// Why the last try failed.
    #[serde(rename = "trouble")]
    pub error: Option<String>,
    /// A digest of the order at that try.
    pub tried: String,
    /// Challenges that have failed in a row.
    pub failures: u32,
    pub next_try: Timestamp,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Certificate {
    pub pair: KeyPair,
    pub expires: Timestamp,
}
