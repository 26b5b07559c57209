//! Versions whose servers the manifest does not list: discovered ones, and the backend API's.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    net::SocketAddr,
    path::PathBuf,
};

use serde::{Deserialize, Serialize};

use crate::base::{ServiceName, VersionName};

/// Where a version's servers are listed. Equal values give equal lists, so they share one lookup.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Discover {
    /// An absolute path.
    File(PathBuf),
    Dns {
        host: String,
        port: u16,
    },
    /// A service's name.
    Consul(String),
    /// What the keys start with.
    Etcd(String),
    Fleet {
        service: ServiceName,
        version: VersionName,
    },
}

impl fmt::Display for Discover {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => write!(f, "the file {}", path.display()),
            Self::Dns { host, .. } => write!(f, "the DNS name {host}"),
            Self::Consul(name) => write!(f, "the Consul service {name}"),
            Self::Etcd(prefix) => write!(f, "the etcd prefix {prefix}"),
            Self::Fleet { service, .. } => write!(f, "the fleet's service {service}"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BackendApi {
    /// On loopback, unless there is a `token_file`.
    pub listen: SocketAddr,
    pub token_file: Option<PathBuf>,
    /// Empty if a socket may be anywhere.
    pub socket_dirs: BTreeSet<PathBuf>,
    /// The versions that were added with a health path of their own.
    pub health_paths: BTreeMap<VersionName, String>,
}

/// What a manifest's rules allow, for values that arrive by another way. An error says why not.
pub mod as_in_manifest {
    use crate::{
        base::VersionName,
        manifest::{Endpoint, written},
        yaml::finding::Refusal,
    };

    fn parse<T: TryFrom<written::Typed<T>, Error = Refusal> + written::Scalar<Source = String>>(
        text: &str,
    ) -> Result<T, String> {
        T::try_from(written::Typed::new(text.to_owned())).map_err(|Refusal { message, hint }| {
            hint.into_iter()
                .fold(message, |message, hint| format!("{message}; {hint}"))
        })
    }

    pub fn version_name(text: &str) -> Result<VersionName, String> {
        parse(text).map(|written::Name(name)| name.as_str().into())
    }

    pub fn endpoint(text: &str) -> Result<Endpoint, String> {
        parse(text).map(|written::Address(endpoint)| endpoint)
    }

    pub fn request_path(text: &str) -> Result<String, String> {
        parse(text).map(|written::RequestPath(path)| path)
    }
}
