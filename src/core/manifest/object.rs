//! Gateways and pipelines, as far as they are alike. These types are stored in the state directory.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use super::{Gateway, Pipeline};
use crate::base::{Secret, ServiceName, text_type};

text_type! {
    /// A kind and a name, such as `gateway/public`.
    ObjectName
}

impl ObjectName {
    pub fn gateway(name: &str) -> Self {
        format!("gateway/{name}").as_str().into()
    }

    pub fn pipeline(name: &str) -> Self {
        format!("pipeline/{name}").as_str().into()
    }

    /// Without the kind.
    pub fn short(&self) -> &str {
        self.as_str()
            .split_once('/')
            .map_or(self.as_str(), |(_, name)| name)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Object {
    pub name: ObjectName,
    /// The file that defines it, as shown in messages.
    pub origin: String,
    pub spec: Spec,
    /// The content of each file that `spec` names: text as it is, and a Wasm module in Base64.
    pub files: BTreeMap<PathBuf, Secret>,
    /// Of `files`, taken when they are read, so that no pass has to hash a module.
    pub files_digest: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Spec {
    Gateway(Box<Gateway>),
    Pipeline(Pipeline),
}

impl Object {
    /// As a manifest spells it.
    pub fn kind(&self) -> &'static str {
        match self.spec {
            Spec::Gateway(_) => "Gateway",
            Spec::Pipeline(_) => "Pipeline",
        }
    }

    pub fn gateway(&self) -> Option<&Gateway> {
        match &self.spec {
            Spec::Gateway(gateway) => Some(gateway),
            Spec::Pipeline(_) => None,
        }
    }

    pub fn pipeline(&self) -> Option<&Pipeline> {
        match &self.spec {
            Spec::Pipeline(pipeline) => Some(pipeline),
            Spec::Gateway(_) => None,
        }
    }

    pub fn file(&self, path: &Path) -> Secret {
        self.files.get(path).cloned().unwrap_or_else(|| "".into())
    }

    pub fn text(&self, text: &Content) -> Secret {
        match text {
            Content::Inline(text) => text.clone(),
            Content::File(path) => self.file(path),
        }
    }

    /// The services that it names itself.
    pub fn services(&self) -> BTreeSet<&ServiceName> {
        match &self.spec {
            Spec::Gateway(gateway) => gateway.services().collect(),
            Spec::Pipeline(pipeline) => pipeline
                .steps
                .iter()
                .flat_map(|step| step.action.services())
                .collect(),
        }
    }

    pub fn pipelines(&self) -> impl Iterator<Item = &ObjectName> {
        self.gateway()
            .into_iter()
            .flat_map(|gateway| gateway.before.iter().chain(gateway.route_pipelines()))
    }
}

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
