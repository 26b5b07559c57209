//! Where the real components are, and what happens when one is not.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::{env, fs, thread};

pub const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// A real component that this machine lacks.
#[derive(Debug)]
pub struct Missing(pub String);

impl Missing {
    /// Says that the current test is skipped, or under `CI=true` fails it.
    pub fn skip(self) {
        assert!(!env::var("CI").is_ok_and(|ci| ci == "true"), "this test needs {}", self.0);
        let thread = thread::current();
        // The test runner captures `eprintln!`, but not the stream itself.
        let _ = writeln!(io::stderr(), "\nSKIPPED {}: it needs {}", thread.name().unwrap_or("?"), self.0);
    }
}

/// What `tests/fetch-tools.sh` fetched under this name.
pub fn tool(name: &str) -> Result<PathBuf, Missing> {
    let path = Path::new(ROOT).join("target/tools").join(name);
    if path.exists() { Ok(path) } else { Err(Missing(format!("{name}, which `make test` fetches"))) }
}

pub fn envoy() -> Result<PathBuf, Missing> {
    match env::var_os("CUTOVER_TEST_ENVOY").map(PathBuf::from) {
        Some(path) if path.exists() => Ok(path),
        Some(path) => Err(Missing(format!("Envoy, and CUTOVER_TEST_ENVOY={} is not there", path.display()))),
        None => tool("envoy/envoy"),
    }
}

/// The text of a built-in template.
pub fn template(name: &str) -> String {
    fs::read_to_string(format!("{ROOT}/templates/{name}.json.j2")).unwrap()
}

/// A file that Cargo built in the same profile as the running program.
pub fn built(name: &str) -> PathBuf {
    env::current_exe().unwrap().ancestors().nth(2).unwrap().join(name)
}

/// The sample application, built here if need be: `cargo test --test` and `cargo bench` skip examples.
pub fn app() -> &'static Path {
    static APP: OnceLock<PathBuf> = OnceLock::new();
    APP.get_or_init(|| {
        let app = built("examples/app");
        let modified = |path: &Path| fs::metadata(path).and_then(|file| file.modified()).ok();
        let mut sources = fs::read_dir(Path::new(ROOT).join("examples/app")).unwrap();
        if sources.any(|source| modified(&source.unwrap().path()) > modified(&app)) {
            let profile = if cfg!(debug_assertions) { "dev" } else { "release" };
            let mut cargo = Command::new(env!("CARGO"));
            cargo.current_dir(ROOT).args(["build", "--example", "app", "--profile", profile]);
            assert!(cargo.status().unwrap().success(), "cannot build the sample application");
        }
        app
    })
}
