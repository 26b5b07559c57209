//! Checks the folders that the controller and Envoy write to.

use std::{io, os::unix::fs::MetadataExt, path::Path};

use cutover_core::state::layout::Layout;
use rustix::{
    fs::{Access, AtFlags, CWD, accessat},
    process::geteuid,
};

use super::check::Check;

const NAME: &str = "permissions";

fn writable(folder: &Path) -> io::Result<()> {
    if !folder.metadata()?.is_dir() {
        return Err(io::ErrorKind::NotADirectory.into());
    }
    Ok(accessat(
        CWD,
        folder,
        Access::WRITE_OK | Access::EXEC_OK,
        AtFlags::EACCESS,
    )?)
}

pub fn state_directory(layout: &Layout) -> Check {
    let root = layout.root();
    let shown = root.display();
    // The directory may not exist yet, and then it must be possible to create it.
    let nearest = root
        .ancestors()
        .find(|folder| folder.exists())
        .unwrap_or(root);
    if let Err(error) = writable(nearest) {
        let message = format!("cannot write {}: {error}", nearest.display());
        return Check::fail(
            NAME,
            message,
            "run as its owner, or choose another directory with --state-dir",
        );
    }
    // Before the first run the mode does not matter, since the controller sets it.
    match layout
        .marker()
        .metadata()
        .and_then(|marker| Ok((marker.uid(), root.metadata()?.mode())))
    {
        Ok((owner, _)) if owner != geteuid().as_raw() => Check::warn(
            NAME,
            format!(
                "the controller of {shown} is user {owner}, whose Envoy another user cannot adopt"
            ),
            format!("run cutover as that user: `sudo -u '#{owner}' cutover ...`"),
        ),
        Ok((_, mode)) if mode & 0o077 != 0 => Check::warn(
            NAME,
            format!("others can enter {shown}, which holds secrets"),
            format!("`chmod 700 {shown}`"),
        ),
        _ => Check::ok(NAME, format!("the state directory {shown} can be written")),
    }
}

pub fn shared_memory() -> Check {
    match writable(Path::new("/dev/shm")) {
        Ok(()) => Check::ok(NAME, "/dev/shm can be written, for Envoy's hot restart"),
        Err(error) => Check::fail(
            NAME,
            format!("cannot write /dev/shm, which Envoy needs: {error}"),
            "`sudo mount -t tmpfs -o mode=1777 shm /dev/shm`",
        ),
    }
}

pub fn path_length(layout: &Layout) -> Check {
    const NAME: &str = "paths";
    match layout.excess_length() {
        0 => Check::ok(NAME, "the paths of the sockets are short enough"),
        excess => Check::fail(
            NAME,
            format!(
                "the state directory's path is {excess} bytes too long for the sockets under it"
            ),
            "give --state-dir a shorter one, such as /var/lib/cutover; a symlink does not help",
        ),
    }
}
