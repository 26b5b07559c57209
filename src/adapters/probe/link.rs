//! The controller's own hard link to an application's socket.
//!
//! An application can put anything at its socket's path at any time, such as a symlink to Envoy's
//! admin socket. So whatever is there is first linked to where the application cannot reach, and
//! only then checked and put to use.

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

use super::{OwnSocket, check::Miss};
use crate::adapters::os::files::create_private_dir;

/// Envoy may run as any user. The folder above the link keeps others out.
const OPEN_TO_ALL: u32 = 0o666;

pub(super) struct Link {
    pub id: InstanceId,
    /// The application controls the last part only: the folder is its mount point.
    pub socket: PathBuf,
    pub path: PathBuf,
    pub own_socket: OwnSocket,
}

#[derive(Debug, thiserror::Error)]
enum Obstacle {
    #[error("{0} is in the socket's place")]
    NoSocket(&'static str),
    #[error("cannot link the socket: {0}")]
    Io(#[from] io::Error),
}

impl Link {
    /// Makes `path` lead to the application's newest socket. If the application has none, an
    /// earlier link is left, since it may still answer.
    pub(super) async fn renew(&self) -> Result<(), Miss> {
        let mut outcome = self.try_renew();
        if matches!(&outcome, Err(Obstacle::Io(error)) if Errno::from_io_error(error) == Some(Errno::PERM))
        {
            (self.own_socket)(self.id.clone())
                .await
                .map_err(Miss::new)?;
            outcome = self.try_renew();
        }
        match outcome {
            Err(Obstacle::Io(error)) if error.kind() == io::ErrorKind::NotFound => {
                let has_link =
                    fs::symlink_metadata(&self.path).is_ok_and(|link| link.file_type().is_socket());
                if has_link {
                    Ok(())
                } else {
                    Err(Miss::nothing_listens("the socket"))
                }
            }
            outcome => outcome.map_err(|obstacle| Miss::new(obstacle.to_string())),
        }
    }

    fn try_renew(&self) -> Result<(), Obstacle> {
        let theirs = socket_at(&self.socket)?;
        let is_current = fs::symlink_metadata(&self.path).is_ok_and(|ours| {
            (ours.dev(), ours.ino()) == (theirs.dev(), theirs.ino())
                && ours.mode() & OPEN_TO_ALL == OPEN_TO_ALL
        });
        if is_current {
            return Ok(());
        }
        let draft = self.path.with_extension("new");
        let _ = fs::remove_file(&draft);
        let outcome = self.link_by_way_of(&draft);
        // Also after a success: renaming one link of a file onto another leaves both.
        let _ = fs::remove_file(&draft);
        outcome
    }

    fn link_by_way_of(&self, draft: &Path) -> Result<(), Obstacle> {
        let (Some(folder), Some(name), Some(links)) = (
            self.socket.parent(),
            self.socket.file_name(),
            draft.parent(),
        ) else {
            return Err(io::Error::from(io::ErrorKind::InvalidInput).into());
        };
        create_private_dir(links)?;
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let folder = open(folder, flags, Mode::empty()).map_err(io::Error::from)?;
        linkat(folder, name, CWD, draft, AtFlags::empty()).map_err(io::Error::from)?;
        socket_at(draft)?;
        fs::set_permissions(draft, Permissions::from_mode(OPEN_TO_ALL))?;
        Ok(fs::rename(draft, &self.path)?)
    }
}

fn socket_at(path: &Path) -> Result<Metadata, Obstacle> {
    let found = fs::symlink_metadata(path)?;
    match found.file_type() {
        kind if kind.is_socket() => Ok(found),
        kind if kind.is_symlink() => Err(Obstacle::NoSocket("a symlink")),
        kind if kind.is_dir() => Err(Obstacle::NoSocket("a directory")),
        kind if kind.is_file() => Err(Obstacle::NoSocket("a plain file")),
        _ => Err(Obstacle::NoSocket("a pipe or a device")),
    }
}
