//! Runs a program from Debian's packages as `tests/fetch-tools.sh` unpacked them.

use std::env;
use std::process::Command;

use crate::tool;

/// A command for the program at `path` within the tool `name`, set up to find the shared libraries
/// that were unpacked with it.
pub fn unpacked(name: &str, path: &str) -> Command {
    let root = tool(name);
    let libraries = root.join(format!("usr/lib/{}-linux-gnu", env::consts::ARCH));
    let mut command = Command::new(root.join(path));
    // The C library must be the one that goes with this machine's loader.
    let system = format!("/usr/lib/{}-linux-gnu", env::consts::ARCH);
    let paths = [
        system.into(),
        libraries.join("pulseaudio"),
        libraries,
        root.join(format!("lib/{}-linux-gnu", env::consts::ARCH)),
    ];
    command.env("LD_LIBRARY_PATH", env::join_paths(paths).unwrap());
    command
}
