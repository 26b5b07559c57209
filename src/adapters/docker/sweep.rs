//! Deletes what containers that are gone have left in the state directory.

use std::{collections::BTreeSet, fs, io, path::Path};

use cutover_core::base::InstanceId;

use super::{Engine, Error, Result, engine::short_id, labels, run_dir::RunDir};
use crate::adapters::os::files::if_present;

/// Each folder that is held takes a file descriptor.
const SWEEP_BATCH: usize = 128;

impl Engine {
    /// Deletes the entries of `DIR/run` and `DIR/sock` that belong to no container.
    pub async fn sweep(&self) -> Result<()> {
        // Read before the listing, so that whatever made an entry is in the listing.
        let (mut folders, links) = (
            entries(&self.layout.mounts())?,
            entries(&self.layout.links())?,
        );
        if folders.is_empty() && links.is_empty() {
            return Ok(());
        }
        let (ids, names) = self.in_use().await?;
        for link in links {
            // A link in the making is named `<id>.new`.
            if !ids.contains(&link.split('.').next().unwrap_or_default().into()) {
                delete_link(&self.layout.links().join(link));
            }
        }
        folders.retain(|name| !names.contains(name));
        for batch in folders.chunks(SWEEP_BATCH) {
            let mut held = Vec::new();
            for name in batch {
                if let Ok(Some(run_dir)) = RunDir::try_hold(&self.layout.mounts().join(name)) {
                    held.push((name, run_dir));
                }
            }
            // A start may have finished between the first listing and the lock.
            let (_, names) = self.in_use().await?;
            held.into_iter()
                .filter(|(name, _)| !names.contains(*name))
                .for_each(|(_, run_dir)| run_dir.delete());
        }
        Ok(())
    }

    /// The ids and the folders of all our containers.
    async fn in_use(&self) -> Result<(BTreeSet<InstanceId>, BTreeSet<String>)> {
        let all = self.summaries().await?;
        let ids = all
            .iter()
            .filter_map(|each| each.id.as_deref())
            .map(short_id);
        let folders = all
            .iter()
            .filter_map(|each| labels::folder(each.labels.as_ref()?));
        Ok((ids.collect(), folders.map(String::from).collect()))
    }
}

fn entries(folder: &Path) -> Result<Vec<String>> {
    let read = || -> io::Result<_> {
        let entries = if_present(fs::read_dir(folder))?.into_iter().flatten();
        entries
            .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
            .collect()
    };
    read().map_err(|error| Error::new(format!("read {}", folder.display()), error))
}

/// A link that cannot be deleted now is left for the next sweep.
pub(super) fn delete_link(path: &Path) {
    if let Err(error) = if_present(fs::remove_file(path)) {
        tracing::debug!("cannot delete {}: {error}", path.display());
    }
}
