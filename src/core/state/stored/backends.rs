//! The versions that deploy scripts have registered through a service's backend API.
//!
//! A service with `backendApi` has no `versions` in its manifest. They are stored here, and
//! [`Backends::fill`] adds them to the definition, so the planner treats it like any other service.

use std::{collections::BTreeMap, path::PathBuf};

use serde::{Deserialize, Serialize};

use super::StoredState;
use crate::{
    base::{ServiceName, VersionName},
    manifest::{Endpoint, Service, Version},
};

/// The same limit as on the number of versions in a manifest.
const MAX_BACKENDS: usize = 1000;

/// The registered versions of one service.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Backends {
    /// The server behind each version.
    versions: BTreeMap<VersionName, Backend>,
    /// The version that gets the traffic. It is one of `versions`, and `None` only if there are
    /// none.
    default: Option<VersionName>,
}

/// A server that something other than cutover runs, and that listens on a Unix socket.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Backend {
    /// The socket's path as the script gave it, for messages and listings.
    pub named: PathBuf,
    /// That path with its symlinks resolved. This is the path that was validated, and the one that
    /// Envoy connects to.
    pub socket: PathBuf,
    /// The HTTP path to probe, if the script gave one in place of the service's own.
    pub health_path: Option<String>,
}

/// A request to the backend API that changes one version.
#[derive(Clone, Debug)]
pub enum BackendEdit {
    /// Adds the version or replaces its backend. With `as_default`, also makes it the default.
    Add { backend: Backend, as_default: bool },
    /// Sends the traffic to a version that is already registered.
    MakeDefault,
    /// Removes a version other than the default. It is no error if the version does not exist.
    Remove,
}

/// Why an [`Edit`] was refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum EditError {
    #[error("there is no version {0}")]
    Unknown(VersionName),
    #[error("{0} is the default; make another version the default first")]
    IsDefault(VersionName),
    #[error("there are {MAX_BACKENDS} versions already; remove some first")]
    Full,
}

impl Backends {
    pub fn get(&self, version: &VersionName) -> Option<&Backend> {
        self.versions.get(version)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&VersionName, &Backend)> {
        self.versions.iter()
    }

    pub fn is_default(&self, version: &VersionName) -> bool {
        self.default.as_ref() == Some(version)
    }

    /// Returns a copy with `edit` applied to `version`.
    pub fn edited(&self, version: &VersionName, edit: BackendEdit) -> Result<Self, EditError> {
        let is_known = self.versions.contains_key(version);
        let mut new = self.clone();
        match edit {
            BackendEdit::Add { .. } if !is_known && self.versions.len() >= MAX_BACKENDS => {
                return Err(EditError::Full);
            }
            BackendEdit::Add {
                backend,
                as_default,
            } => {
                new.versions.insert(version.clone(), backend);
                // As in a manifest, a service's only version is its default.
                if as_default || self.default.is_none() {
                    new.default = Some(version.clone());
                }
            }
            BackendEdit::MakeDefault if is_known => new.default = Some(version.clone()),
            BackendEdit::MakeDefault => return Err(EditError::Unknown(version.clone())),
            BackendEdit::Remove if self.is_default(version) => {
                return Err(EditError::IsDefault(version.clone()));
            }
            BackendEdit::Remove => {
                new.versions.remove(version);
            }
        }
        Ok(new)
    }

    /// Returns a copy of `service` that has these backends as its versions.
    pub fn fill(&self, service: &Service) -> Service {
        let mut filled = service.clone();
        let version =
            |backend: &Backend| Version::Endpoints([Endpoint::Unix(backend.socket.clone())].into());
        filled.versions = self
            .iter()
            .map(|(name, backend)| (name.clone(), version(backend)))
            .collect();
        filled.default = self.default.clone().unwrap_or_else(|| "".into());
        if let Some(api) = &mut filled.backend_api {
            let health_path = |(name, backend): (&VersionName, &Backend)| {
                Some((name.clone(), backend.health_path.clone()?))
            };
            api.health_paths = self.iter().filter_map(health_path).collect();
        }
        filled
    }

    /// Recovers the backends from a definition that [`Self::fill`] made. `None` if the service has
    /// no backend API.
    fn from_definition(service: &Service) -> Option<Self> {
        let api = service.backend_api.as_ref()?;
        let backend = |(name, version): (&VersionName, &Version)| {
            let Version::Endpoints(endpoints) = version else {
                return None;
            };
            let Endpoint::Unix(socket) = endpoints.first()? else {
                return None;
            };
            let health_path = api.health_paths.get(name).cloned();
            Some((
                name.clone(),
                Backend {
                    named: socket.clone(),
                    socket: socket.clone(),
                    health_path,
                },
            ))
        };
        let versions: BTreeMap<_, _> = service.versions.iter().filter_map(backend).collect();
        Some(Self {
            default: Some(service.default.clone()).filter(|name| versions.contains_key(name)),
            versions,
        })
    }
}

impl StoredState {
    /// The backends of a service. If the host's record was lost, they are recovered from the
    /// service's last good definition, which is stored in another file.
    pub fn backends(&self, service: &ServiceName) -> Backends {
        let recovered =
            || Backends::from_definition(self.services.get(service)?.definition.as_ref()?);
        self.host
            .backends
            .get(service)
            .cloned()
            .or_else(recovered)
            .unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::manifest::services_from;

    #[test]
    fn the_backends_can_be_recovered_from_a_definition() {
        let service = services_from("kind: Service\nname: web\nbackendApi: 127.0.0.1:7530\n")
            .unwrap()
            .remove(0);
        let add = |backends: Backends, (name, health_path): (&str, Option<&str>)| {
            let socket = PathBuf::from(format!("/run/{name}.sock"));
            let backend = Backend {
                named: socket.clone(),
                socket,
                health_path: health_path.map(Into::into),
            };
            backends
                .edited(
                    &name.into(),
                    BackendEdit::Add {
                        backend,
                        as_default: false,
                    },
                )
                .unwrap()
        };
        let backends = [("v2", Some("/up")), ("v1", None)]
            .into_iter()
            .fold(Backends::default(), add);
        assert!(backends.is_default(&"v2".into()));
        assert_eq!(
            Backends::from_definition(&backends.fill(&service)),
            Some(backends)
        );
        assert_eq!(
            Backends::from_definition(&service),
            Some(Backends::default())
        );
    }
}
