//! Keeps a second name for each socket that is bound only once, to bring it back if it is deleted.

use std::{fs, io, os::unix::fs::MetadataExt, path::Path};

use cutover_core::state::layout::Layout;

/// A hot restart would not help Envoy's private listener: the new process inherits it as it is.
pub fn keep(layout: &Layout) {
    for (socket, spare) in [
        (layout.control_socket(), layout.spare_control_socket()),
        (layout.probe_socket(), layout.spare_probe_socket()),
    ] {
        if let Err(error) = keep_one(&socket, &spare) {
            tracing::debug!("cannot keep a spare of {}: {error}", socket.display());
        }
    }
}

fn keep_one(socket: &Path, spare: &Path) -> io::Result<()> {
    let inode = |path| fs::symlink_metadata(path).ok().map(|file| file.ino());
    match (inode(socket), inode(spare)) {
        (None, Some(_)) => fs::hard_link(spare, socket),
        (now, kept) if now == kept => Ok(()),
        _ => {
            let _ = fs::remove_file(spare);
            fs::hard_link(socket, spare)
        }
    }
}
