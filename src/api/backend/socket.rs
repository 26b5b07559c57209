//! Decides which sockets may be added as backends. Whatever is added becomes reachable through the
//! service's port, so the sockets of Docker, Envoy and the controller must be kept out.

use std::{
    fs::{self, Metadata},
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::{Path, PathBuf},
};

use axum::http::StatusCode;
use cutover_core::{
    manifest::{BackendApi, as_in_manifest},
    state::layout::Layout,
};

use super::Refusal;
use crate::adapters::docker;

/// Returns the socket's path with every symlink resolved, so that nobody can redirect it later by
/// changing a link.
pub fn validate(named: &Path, settings: &BackendApi, layout: &Layout) -> Result<PathBuf, Refusal> {
    let refuse = |status, why: &str| Refusal(status, format!("sock: {} {why}", named.display()));
    let unusable = |error| refuse(StatusCode::BAD_REQUEST, &format!("cannot be used: {error}"));
    let path = named.canonicalize().map_err(unusable)?;
    let metadata = fs::metadata(&path).map_err(unusable)?;

    let contains_path = |folder: &PathBuf| {
        folder
            .canonicalize()
            .is_ok_and(|folder| path.starts_with(folder))
    };
    let own_sockets = [
        layout.admin_socket(),
        layout.control_socket(),
        layout.probe_socket(),
    ];
    if docker::socket_paths()
        .iter()
        .any(|other| is_same_file(&metadata, other))
    {
        Err(refuse(StatusCode::FORBIDDEN, "is Docker's socket"))
    } else if path.starts_with(layout.root())
        || own_sockets
            .iter()
            .any(|other| is_same_file(&metadata, other))
    {
        Err(refuse(
            StatusCode::FORBIDDEN,
            "leads into the state directory",
        ))
    } else if !settings.socket_dirs.is_empty() && !settings.socket_dirs.iter().any(contains_path) {
        Err(refuse(StatusCode::FORBIDDEN, "leads outside `socketDirs`"))
    } else if !metadata.file_type().is_socket() {
        Err(refuse(StatusCode::BAD_REQUEST, "is not a socket"))
    } else if path
        .to_str()
        .is_none_or(|path| as_in_manifest::endpoint(&format!("unix:{path}")).is_err())
    {
        Err(refuse(
            StatusCode::BAD_REQUEST,
            "leads to a path that is not plain text of at most 107 bytes",
        ))
    } else {
        Ok(path)
    }
}

/// Compares inodes, so that a hard link or a bind mount cannot disguise a socket.
fn is_same_file(metadata: &Metadata, other: &Path) -> bool {
    fs::metadata(other)
        .is_ok_and(|other| (other.dev(), other.ino()) == (metadata.dev(), metadata.ino()))
}
