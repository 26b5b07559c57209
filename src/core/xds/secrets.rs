//! Certificates and keys. Each has a file of its own, which Envoy reloads with no change to a listener.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use super::ConfigVersion;
use crate::base::Secret;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SecretId {
    pub port: u16,
    /// `None` for the authorities of client certificates.
    pub slot: Option<u8>,
}

impl fmt::Display for SecretId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.slot {
            Some(slot) => write!(f, "tls-{}-{slot}", self.port),
            None => write!(f, "tls-{}-ca", self.port),
        }
    }
}

impl FromStr for SecretId {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let (port, slot) = text
            .strip_prefix("tls-")
            .and_then(|rest| rest.split_once('-'))
            .ok_or(())?;
        let slot = (slot != "ca")
            .then(|| slot.parse())
            .transpose()
            .map_err(drop)?;
        Ok(Self {
            port: port.parse().map_err(drop)?,
            slot,
        })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SecretFile {
    #[serde(rename = "serial")]
    pub config_version: ConfigVersion,
    /// `None` deletes the file.
    pub content: Option<Pem>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Pem {
    Own(KeyPair),
    /// By ACME.
    Issued(KeyPair),
    Authorities(Secret),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KeyPair {
    pub chain: Secret,
    pub key: Secret,
}
