//! The controller's own hard link to an application's socket. Probes and Envoy connect only through
//! this link.
//!
//! An application can put anything at its socket's path at any time, such as a symlink to Envoy's
//! admin socket. So whatever is there is first hard-linked into a directory that the application
//! cannot reach, and only then checked and used.

use std::{
    fs::{self, Metadata, Permissions},
    io,
    os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
};

use cutover_core::base::InstanceId;
use rustix::{
    fs::{AtFlags, CWD, Mode, OFlags, linkat, open},
    io::Errno,
};

use super::{OwnSocket, check::CheckFailure};
use crate::adapters::os::files::create_private_dir;

/// The socket's mode. It is open to all because Envoy may run as any user. The private directory
/// that holds the link keeps other users out.
const SOCKET_MODE: u32 = 0o666;

pub(super) struct SocketLink {
    pub id: InstanceId,
    /// The application's socket. The application controls only the last component of this path,
    /// because the directory is a mount point in its container.
    pub socket: PathBuf,
    /// Where the link is created.
    pub path: PathBuf,
    pub own_socket: OwnSocket,
}

#[derive(Debug, thiserror::Error)]
enum LinkError {
    #[error("{0} is in the socket's place")]
    NotASocket(&'static str),
    #[error("cannot link the socket: {0}")]
    Io(#[from] io::Error),
}

impl SocketLink {
    /// Makes `path` a link to the application's newest socket. If the application's path has no
    /// socket now, an existing link is kept, because the application may still be listening on it.
    pub(super) async fn renew(&self) -> Result<(), CheckFailure> {
        let mut outcome = self.try_renew();
        if matches!(&outcome, Err(LinkError::Io(error)) if Errno::from_io_error(error) == Some(Errno::PERM))
        {
            (self.own_socket)(self.id.clone())
                .await
                .map_err(CheckFailure::new)?;
            outcome = self.try_renew();
        }
        match outcome {
            Err(LinkError::Io(error)) if error.kind() == io::ErrorKind::NotFound => {
                let has_link =
                    fs::symlink_metadata(&self.path).is_ok_and(|link| link.file_type().is_socket());
                if has_link {
                    Ok(())
                } else {
                    Err(CheckFailure::nothing_listens("the socket"))
                }
            }
            outcome => outcome.map_err(|error| CheckFailure::new(error.to_string())),
        }
    }

    fn try_renew(&self) -> Result<(), LinkError> {
        let app_socket = socket_at(&self.socket)?;
        let is_current = fs::symlink_metadata(&self.path).is_ok_and(|link| {
            (link.dev(), link.ino()) == (app_socket.dev(), app_socket.ino())
                && link.mode() & SOCKET_MODE == SOCKET_MODE
        });
        if is_current {
            return Ok(());
        }
        let staged = self.path.with_extension("new");
        let _ = fs::remove_file(&staged);
        let outcome = self.link_via(&staged);
        // The temporary link can remain even after a success, because renaming one link of a file
        // onto another link of the same file keeps both.
        let _ = fs::remove_file(&staged);
        outcome
    }

    /// Links the socket to `staged`, checks that it really is a socket, and renames it into place.
    fn link_via(&self, staged: &Path) -> Result<(), LinkError> {
        let (Some(folder), Some(name), Some(links)) = (
            self.socket.parent(),
            self.socket.file_name(),
            staged.parent(),
        ) else {
            return Err(io::Error::from(io::ErrorKind::InvalidInput).into());
        };
        create_private_dir(links)?;
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let folder = open(folder, flags, Mode::empty()).map_err(io::Error::from)?;
        linkat(folder, name, CWD, staged, AtFlags::empty()).map_err(io::Error::from)?;
        socket_at(staged)?;
        fs::set_permissions(staged, Permissions::from_mode(SOCKET_MODE))?;
        Ok(fs::rename(staged, &self.path)?)
    }
}

/// Returns the metadata of `path`, without following a symlink, if it is a socket.
fn socket_at(path: &Path) -> Result<Metadata, LinkError> {
    let found = fs::symlink_metadata(path)?;
    match found.file_type() {
        kind if kind.is_socket() => Ok(found),
        kind if kind.is_symlink() => Err(LinkError::NotASocket("a symlink")),
        kind if kind.is_dir() => Err(LinkError::NotASocket("a directory")),
        kind if kind.is_file() => Err(LinkError::NotASocket("a plain file")),
        _ => Err(LinkError::NotASocket("a pipe or a device")),
    }
}
