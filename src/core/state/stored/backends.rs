//! The versions that the backend API has been given: the stored part of a service's desired state.

use std::{collections::BTreeMap, path::PathBuf};

use serde::{Deserialize, Serialize};

use super::StoredState;
use crate::{
    base::{ServiceName, VersionName},
    manifest::{Endpoint, Service, Version},
};

/// As many as a manifest may have.
const MOST_BACKENDS: usize = 1000;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Backends {
    versions: BTreeMap<VersionName, Backend>,
    /// One of `versions`, unless there are none.
    default: Option<VersionName>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Backend {
    /// As the script wrote it.
    pub named: PathBuf,
    /// With its symlinks resolved. This is what was checked, and what Envoy connects to.
    pub socket: PathBuf,
    pub health_path: Option<String>,
}

#[derive(Clone, Debug)]
pub enum Edit {
    Add { backend: Backend, as_default: bool },
    MakeDefault,
    Remove,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum EditError {
    #[error("there is no version {0}")]
    Unknown(VersionName),
    #[error("{0} is the default; make another version the default first")]
    IsDefault(VersionName),
    #[error("there are {MOST_BACKENDS} versions already; remove some first")]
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

    pub fn edited(&self, version: &VersionName, edit: Edit) -> Result<Self, EditError> {
        let (mut new, is_known) = (self.clone(), self.versions.contains_key(version));
        match edit {
            Edit::Add { .. } if !is_known && self.versions.len() >= MOST_BACKENDS => {
                return Err(EditError::Full);
            }
            Edit::Add {
                backend,
                as_default,
            } => {
                new.versions.insert(version.clone(), backend);
                // As in a manifest, an only version is the default.
                if as_default || self.default.is_none() {
                    new.default = Some(version.clone());
                }
            }
            Edit::MakeDefault if is_known => new.default = Some(version.clone()),
            Edit::MakeDefault => return Err(EditError::Unknown(version.clone())),
            Edit::Remove if self.is_default(version) => {
                return Err(EditError::IsDefault(version.clone()));
            }
            Edit::Remove => drop(new.versions.remove(version)),
        }
        Ok(new)
    }

    /// `service` with these as its versions.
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
            let own = |(name, backend): (&VersionName, &Backend)| {
                Some((name.clone(), backend.health_path.clone()?))
            };
            api.health_paths = self.iter().filter_map(own).collect();
        }
        filled
    }

    /// The inverse of [`Self::fill`].
    fn within(service: &Service) -> Option<Self> {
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
    /// If the host's record was lost, the service's last good definition still has them.
    pub fn backends(&self, service: &ServiceName) -> Backends {
        let recovered = || Backends::within(self.services.get(service)?.definition.as_ref()?);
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
    fn a_definition_is_a_second_copy_of_the_backends() {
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
                    Edit::Add {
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
        assert_eq!(Backends::within(&backends.fill(&service)), Some(backends));
        assert_eq!(Backends::within(&service), Some(Backends::default()));
    }
}
