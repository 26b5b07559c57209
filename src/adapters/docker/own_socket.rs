//! Makes an application's socket ours, for a controller that is not root.
//!
//! The kernel lets only a socket's owner link to it or change its mode. When Docker unpacks a hard
//! link from an archive it gives the file the entry's owner and mode, which does both for us.

use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::{FileTypeExt, PermissionsExt},
    path::Path,
};

use bollard::query_parameters::UploadToContainerOptionsBuilder;
use cutover_core::{base::InstanceId, manifest::PRIVATE_MOUNT, state::observed::AppAddress};
use rustix::process::{getegid, geteuid};

use super::{Engine, Error, Result, engine::QUESTION};

const EXTRA_LINK: &str = ".cutover-link";

impl Engine {
    /// Gives the container's own socket this process's user and group, and mode 0666.
    pub async fn own_socket(&self, id: &InstanceId) -> Result<()> {
        let operation = format!("take over the socket of container {id}");
        let Some(AppAddress::Socket(socket)) =
            self.inlet(&self.existing(id.as_str()).await?.labels, None)
        else {
            return Err(Error::new(operation, "it has none"));
        };
        let archive = archive(&socket).map_err(|error| Error::new(&operation, error))?;
        let options = UploadToContainerOptionsBuilder::new()
            .path(PRIVATE_MOUNT)
            .build();
        let body = bollard::body_full(archive.into());
        let upload = self.call(operation, QUESTION, |docker| {
            docker.upload_to_container(id.as_str(), Some(options), body)
        });
        let outcome = upload.await;
        // These two fail only if the application has taken the folder for itself, and then the
        // link goes with the container. The sticky bit would keep it from replacing its socket.
        let _ = fs::remove_file(socket.with_file_name(EXTRA_LINK));
        let _ = socket
            .parent()
            .map(|folder| fs::set_permissions(folder, Permissions::from_mode(0o777)));
        outcome
    }
}

fn archive(socket: &Path) -> io::Result<Vec<u8>> {
    let is_socket = fs::symlink_metadata(socket)?.file_type().is_socket();
    let name = socket
        .file_name()
        .filter(|_| is_socket)
        .ok_or_else(|| io::Error::other("it is not a socket"))?;
    let mut header = tar::Header::new_gnu();
    header.set_entry_type(tar::EntryType::Link);
    header.set_size(0);
    header.set_mode(0o666);
    header.set_uid(geteuid().as_raw().into());
    header.set_gid(getegid().as_raw().into());
    header.set_mtime(
        std::time::UNIX_EPOCH
            .elapsed()
            .unwrap_or_default()
            .as_secs(),
    );
    let mut archive = tar::Builder::new(Vec::new());
    archive.append_link(&mut header, EXTRA_LINK, name)?;
    archive.into_inner()
}
