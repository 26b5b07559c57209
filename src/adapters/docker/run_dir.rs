//! `DIR/run/<name>`: what is mounted into one container.
//!
//! Whoever fills or deletes such a folder holds a lock on it. The lock is the kernel's, since
//! `exec --new` runs in another process than the controller that sweeps.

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

use super::{Error, Result, engine::EFFECT, labels::is_file_name};
use crate::adapters::os::files::{create_private_dir, if_present};

/// The folder that the application can write. It is a mount point, so it cannot be swapped.
pub(super) const PRIVATE: &str = "private";
pub(super) const SECRETS: &str = "secrets";
const LOCK_POLL: Duration = Duration::from_millis(5);

pub(super) struct RunDir {
    path: PathBuf,
    _lock: File,
}

impl RunDir {
    /// Creates the folder if it is missing, and waits for whoever holds it.
    pub(super) async fn hold(path: PathBuf) -> Result<Self> {
        let operation = || format!("prepare {}", path.display());
        let wait = async {
            loop {
                create_private_dir(&path)?;
                if let Some(held) = Self::try_hold(&path)? {
                    return io::Result::Ok(held);
                }
                tokio::time::sleep(LOCK_POLL).await;
            }
        };
        match tokio::time::timeout(EFFECT, wait).await {
            Ok(held) => held.map_err(|error| Error::new(operation(), error)),
            Err(_) => Err(Error::new(
                operation(),
                "another start or removal still holds it",
            )),
        }
    }

    /// `None` if somebody holds the folder, or has just deleted it.
    pub(super) fn try_hold(path: &Path) -> io::Result<Option<Self>> {
        let Some(lock) = if_present(File::open(path))? else {
            return Ok(None);
        };
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Ok(None),
            Err(TryLockError::Error(error)) => return Err(error),
        }
        let is_in_place =
            if_present(fs::metadata(path))?.map(|now| now.ino()) == Some(lock.metadata()?.ino());
        Ok(is_in_place.then(|| Self {
            path: path.to_owned(),
            _lock: lock,
        }))
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn was_filled(&self) -> bool {
        self.path.join(PRIVATE).exists()
    }

    /// Starts from nothing, since a socket that an earlier container left would fail a `bind`.
    pub(super) fn fill(&self, secrets: &BTreeMap<String, Secret>) -> Result<()> {
        let fill = || {
            self.clear()?;
            make_folder(&self.path.join(PRIVATE), 0o1777)?;
            self.write_secrets(secrets)
        };
        fill().map_err(|error| Error::new(format!("prepare {}", self.path.display()), error))
    }

    fn write_secrets(&self, secrets: &BTreeMap<String, Secret>) -> io::Result<()> {
        let folder = self.path.join(SECRETS);
        make_folder(&folder, 0o755)?;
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
        // An application can leave files that only root may delete. They must not block its slot.
        if if_present(fs::remove_dir_all(&private)).is_err() {
            fs::rename(
                private,
                self.path.join(format!("left-{:08x}", fastrand::u32(..))),
            )?;
        }
        Ok(())
    }

    /// What cannot be deleted now is left for the next sweep.
    pub(super) fn delete(self) {
        if let Err(error) = self.clear().and_then(|()| fs::remove_dir_all(&self.path)) {
            tracing::debug!("cannot delete {}: {error}", self.path.display());
        }
    }
}

/// The mode is set apart, so that the umask has no say.
fn make_folder(path: &Path, mode: u32) -> io::Result<()> {
    fs::create_dir(path)?;
    fs::set_permissions(path, Permissions::from_mode(mode))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_folder_that_is_held_cannot_be_taken_by_a_sweep() {
        let root = tempfile::tempdir().unwrap();
        let path = root.path().join("run/a");
        let held = RunDir::hold(path.clone()).await.unwrap();
        assert!(RunDir::try_hold(&path).unwrap().is_none());
        drop(held);
        RunDir::hold(path.clone()).await.unwrap().delete();
        assert!(!path.exists());
    }

    #[tokio::test]
    async fn filling_drops_what_an_earlier_container_left() {
        let root = tempfile::tempdir().unwrap();
        let held = RunDir::hold(root.path().join("a")).await.unwrap();
        let secrets =
            BTreeMap::from([("key".to_owned(), STANDARD.encode("value").as_str().into())]);
        held.fill(&secrets).unwrap();
        let socket = held.path().join("private/app.sock");
        fs::write(&socket, "").unwrap();
        held.fill(&secrets).unwrap();
        assert!(!socket.exists());
        assert_eq!(
            fs::read_to_string(held.path().join("secrets/key")).unwrap(),
            "value"
        );
        let mode = |name| fs::metadata(held.path().join(name)).unwrap().mode() & 0o7777;
        assert_eq!(
            [".", PRIVATE, "secrets/key"].map(mode),
            [0o700, 0o1777, 0o444]
        );
    }
}
