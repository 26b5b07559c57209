//! What an agent keeps in the state directory.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use serde::{
    Serialize,
    de::{DeserializeOwned, IgnoredAny},
};

use super::FleetSnapshot;
use crate::{
    adapters::{
        os::errors::causes,
        store::{Durability, replace_file},
    },
    fleet::{
        Error, Release,
        format::{decode, encode},
    },
};

const RELEASE: &str = "release.json";
const GOOD: &str = "good.json";
const IDENTITY: &str = "identity.json";

impl FleetSnapshot {
    /// The release that the host took last, so that a restart needs no store. If it is lost, the
    /// controller still has the last good definitions.
    pub fn cached(folder: &Path) -> Self {
        Self {
            release: read(&folder.join(RELEASE)),
            ..Self::default()
        }
    }
}

/// What a newer cutover wrote must not be taken for damage, and written over.
pub fn refuse_newer(folder: &Path) -> Result<(), Error> {
    for path in [RELEASE, GOOD, IDENTITY].map(|name| folder.join(name)) {
        let bytes = fs::read(&path).unwrap_or_default();
        if let Err(error @ Error::Newer { .. }) =
            decode::<IgnoredAny>(&path.display().to_string(), &bytes)
        {
            return Err(error);
        }
    }
    Ok(())
}

pub async fn keep(folder: &Path, release: Arc<Release>) {
    write(folder.join(RELEASE), release).await;
}

/// The last finished release that the host ran, for when the store no longer has one.
pub fn good(folder: &Path) -> Option<Arc<Release>> {
    read(&folder.join(GOOD))
}

pub async fn keep_good(folder: &Path, release: Arc<Release>) {
    write(folder.join(GOOD), release).await;
}

pub fn forget_releases(folder: &Path) {
    for name in [RELEASE, GOOD] {
        let _ = fs::remove_file(folder.join(name));
    }
}

/// A random word that stays with the state directory.
pub async fn identity(folder: &Path) -> String {
    if let Some(id) = read(&folder.join(IDENTITY)) {
        return id;
    }
    let id = format!("{:016x}", fastrand::u64(..));
    write(folder.join(IDENTITY), id.clone()).await;
    id
}

fn read<T: DeserializeOwned>(path: &Path) -> Option<T> {
    let decoded = decode(&path.display().to_string(), &fs::read(path).ok()?);
    decoded.inspect_err(|error| tracing::warn!("{error}")).ok()
}

/// After a failure the old content goes too, as a restart must not return to it.
async fn write(path: PathBuf, value: impl Serialize + Send + 'static) {
    let replace = move || {
        if let Err(error) = replace_file(&path, &encode(&value), Durability::Power) {
            tracing::warn!("{}", causes(&error));
            let _ = fs::remove_file(&path);
        }
    };
    let _ = tokio::task::spawn_blocking(replace).await;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_newer_format_is_refused_and_damage_is_not() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join(RELEASE), "{").unwrap();
        assert!(refuse_newer(folder.path()).is_ok());
        fs::write(folder.path().join(IDENTITY), r#"{"format": 2, "data": {}}"#).unwrap();
        assert!(matches!(
            refuse_newer(folder.path()),
            Err(Error::Newer { format: 2, .. })
        ));
    }
}
