//! The errors of starting, hot-restarting and stopping Envoy.

use std::{
    io,
    path::{Path, PathBuf},
    time::Duration,
};

use super::MINIMUM;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot run Envoy from {}; name a working binary with --envoy, or use --envoy-image", path.display())]
    Binary { path: PathBuf, source: io::Error },
    /// The caller should pull this reference and try again.
    #[error("the Envoy image {0} is not on this host")]
    ImageMissing(String),
    #[error("Envoy {found} is too old; install {MINIMUM} or later, or use --envoy-image")]
    TooOld { found: String },
    #[error("{program} does not seem to be Envoy: asked for its version, it said {output:?}")]
    NotEnvoy { program: String, output: String },
    #[error("the new Envoy refuses the bootstrap, so the old one stays: {reason}")]
    Invalid { reason: String },
    #[error("Envoy exited while starting: {reason}")]
    Died { reason: String },
    #[error("the old Envoy exited during the hot restart")]
    Abandoned,
    #[error(
        "Envoy's container is not visible in /proc; run cutover on Docker's host, in its PID namespace"
    )]
    Invisible,
    #[error("gave up after {} waiting for {what}", humantime::format_duration(*after))]
    Deadline { what: &'static str, after: Duration },
    #[error(transparent)]
    Docker(#[from] crate::adapters::docker::Error),
    #[error("cannot {action} {}", path.display())]
    File {
        action: &'static str,
        path: PathBuf,
        source: io::Error,
    },
    #[error("cannot {action} Envoy's process {pid}")]
    Process {
        action: &'static str,
        pid: u32,
        source: io::Error,
    },
}

impl Error {
    pub(super) fn file(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |source| Self::File {
            action,
            path: path.to_owned(),
            source,
        }
    }
}

/// Runs `work` with a timeout. `what` completes the message "waiting for ...".
pub(super) async fn with_timeout<T>(
    after: Duration,
    what: &'static str,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    tokio::time::timeout(after, work)
        .await
        .unwrap_or(Err(Error::Deadline { what, after }))
}
