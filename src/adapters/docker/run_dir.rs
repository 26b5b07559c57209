//! A container's run directory, `DIR/run/<name>`, which holds what is mounted into it: the
//! directory for its socket, and its secrets.
//!
//! Whoever fills or deletes a run directory holds a lock on it. It is a file lock and not a mutex,
//! because `cutover exec --new` creates containers in one process while the controller sweeps in
//! another.

use std::{
    collections::BTreeMap,
    fs::{self, File, Permissions, TryLockError},
    io,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    time::Duration,
};

use base64::{Engine as _, engine::general_purpose::STANDARD};
use cutover_core::base::Secret;

use super::{Error, Result, engine::WRITE_TIMEOUT, labels::is_file_name};
use crate::adapters::os::files::{create_private_dir, if_present};

/// The subdirectory that the application can write to. It is a mount point in the container, so the
/// application cannot replace it, for instance with a symlink.
pub(super) const PRIVATE: &str = "private";
pub(super) const SECRETS: &str = "secrets";
const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(5);

/// A locked run directory. Dropping it releases the lock and leaves the directory in place.
pub(super) struct RunDir {
    path: PathBuf,
    _lock: File,
}

impl RunDir {
    /// Creates the directory if it is missing, and waits for its lock.
    pub(super) async fn lock(path: PathBuf) -> Result<Self> {
        let operation = || format!("prepare {}", path.display());
        let wait = async {
            loop {
                create_private_dir(&path)?;
                if let Some(locked) = Self::try_lock(&path)? {
                    return io::Result::Ok(locked);
                }
                tokio::time::sleep(LOCK_POLL_INTERVAL).await;
            }
        };
        match tokio::time::timeout(WRITE_TIMEOUT, wait).await {
            Ok(locked) => locked.map_err(|error| Error::new(operation(), error)),
            Err(_) => Err(Error::new(
                operation(),
                "another start or removal still holds it",
            )),
        }
    }

    /// Returns `None` if somebody else holds the lock, or has just deleted the directory.
    pub(super) fn try_lock(path: &Path) -> io::Result<Option<Self>> {
        let Some(lock) = if_present(File::open(path))? else {
            return Ok(None);
        };
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Ok(None),
            Err(TryLockError::Error(error)) => return Err(error),
        }
        let is_in_place = if_present(fs::metadata(path))?.map(|metadata| metadata.ino())
            == Some(lock.metadata()?.ino());
        Ok(is_in_place.then(|| Self {
            path: path.to_owned(),
            _lock: lock,
        }))
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    /// Whether [`Self::fill`] has run on this directory, in this process or an earlier one.
    pub(super) fn was_filled(&self) -> bool {
        self.path.join(PRIVATE).exists()
    }

    /// Creates the private directory and writes the secrets. It deletes the old content first,
    /// because a socket that an earlier container left would make the application's `bind` fail.
    pub(super) fn fill(&self, secrets: &BTreeMap<String, Secret>) -> Result<()> {
        let fill = || {
            self.clear()?;
            create_dir_with_mode(&self.path.join(PRIVATE), 0o1777)?;
            self.write_secrets(secrets)
        };
        fill().map_err(|error| Error::new(format!("prepare {}", self.path.display()), error))
    }

    fn write_secrets(&self, secrets: &BTreeMap<String, Secret>) -> io::Result<()> {
        let folder = self.path.join(SECRETS);
        create_dir_with_mode(&folder, 0o755)?;
        for (name, content) in secrets {
            let content = STANDARD
                .decode(content.expose())
                .ok()
                .filter(|_| is_file_name(name));
            let content =
                content.ok_or_else(|| io::Error::other(format!("secret {name:?} is damaged")))?;
            fs::write(folder.join(name), content)?;
            fs::set_permissions(folder.join(name), Permissions::from_mode(0o444))?;
        }
        Ok(())
    }

    fn clear(&self) -> io::Result<()> {
        if_present(fs::remove_dir_all(self.path.join(SECRETS)))?;
        let private = self.path.join(PRIVATE);
        // An application can leave files that only root may delete. Move them aside, so that the
        // next container of this name can still start.
        if if_present(fs::remove_dir_all(&private)).is_err() {
            fs::rename(
                private,
                self.path.join(format!("left-{:08x}", fastrand::u32(..))),
            )?;
        }
        Ok(())
    }

    /// Deletes the directory. Whatever cannot be deleted now is left for the next sweep.
    pub(super) fn delete(self) {
        if let Err(error) = self.clear().and_then(|()| fs::remove_dir_all(&self.path)) {
            tracing::debug!("cannot delete {}: {error}", self.path.display());
        }
    }
}

/// Creates a directory, and sets its mode in a second step so that the umask does not affect it.
fn create_dir_with_mode(path: &Path, mode: u32) -> io::Result<()> {
    fs::create_dir(path)?;
    fs::set_permissions(path, Permissions::from_mode(mode))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_sweep_cannot_take_a_locked_directory() {
        let root = tempfile::tempdir().unwrap();
        let path = root.path().join("run/a");
        let locked = RunDir::lock(path.clone()).await.unwrap();
        assert!(RunDir::try_lock(&path).unwrap().is_none());
        drop(locked);
        RunDir::lock(path.clone()).await.unwrap().delete();
        assert!(!path.exists());
    }

    #[tokio::test]
    async fn filling_drops_what_an_earlier_container_left() {
        let root = tempfile::tempdir().unwrap();
        let locked = RunDir::lock(root.path().join("a")).await.unwrap();
        let secrets =
            BTreeMap::from([("key".to_owned(), STANDARD.encode("value").as_str().into())]);
        locked.fill(&secrets).unwrap();
        let socket = locked.path().join("private/app.sock");
        fs::write(&socket, "").unwrap();
        locked.fill(&secrets).unwrap();
        assert!(!socket.exists());
        assert_eq!(
            fs::read_to_string(locked.path().join("secrets/key")).unwrap(),
            "value"
        );
        let mode = |name| fs::metadata(locked.path().join(name)).unwrap().mode() & 0o7777;
        assert_eq!(
            [".", PRIVATE, "secrets/key"].map(mode),
            [0o700, 0o1777, 0o444]
        );
    }
}
