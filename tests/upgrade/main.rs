//! Upgrades from the last release to the binary that Cargo just built.
//!
//! `make test-upgrade` builds that release and runs these tests. A plain `cargo test` ignores them,
//! because building the release needs the git history and takes minutes.

mod fleet;
mod host;

use std::path::PathBuf;
use std::{env, fs};

/// The binary of the last release.
fn released_binary() -> PathBuf {
    let path = env::var("CUTOVER_TEST_RELEASED").expect(
        "CUTOVER_TEST_RELEASED should name the last release's binary: run `make test-upgrade`",
    );
    fs::canonicalize(&path).unwrap_or_else(|error| panic!("CUTOVER_TEST_RELEASED={path}: {error}"))
}

fn new_binary() -> PathBuf {
    env!("CARGO_BIN_EXE_cutover").into()
}
