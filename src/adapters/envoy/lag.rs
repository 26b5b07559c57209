//! Why Envoy is behind its files: it refuses them, or no longer notices them.

use std::{
    collections::BTreeMap,
    path::Path,
    time::{Duration, Instant},
};

use cutover_core::xds::{ConfigVersion, FileId};

use super::{
    admin::{Admin, Error, Updates},
    logs, reasons,
};

/// How long a write may go unconfirmed before the reason is looked for.
const OVERDUE: Duration = Duration::from_millis(250);
/// How long Envoy may ignore its files before only a new one can help.
const WATCH_IS_LOST: Duration = Duration::from_secs(5);

/// Of one process.
#[derive(Default)]
pub struct Lag {
    behind: Option<Behind>,
    /// Its counts from when it last caught up after a refusal. They run for its whole life.
    settled: Option<BTreeMap<FileId, Updates>>,
    may_have_refused: bool,
    /// For each file that it is behind on, the first write that it was seen to lack.
    awaited: BTreeMap<FileId, ConfigVersion>,
}

/// Envoy has yet to confirm a write.
struct Behind {
    since: Instant,
    /// How often it has tried to load the files concerned, and when that last changed.
    tries: (u64, Instant),
}

impl Lag {
    pub fn is_deaf(&self) -> bool {
        self.behind
            .as_ref()
            .is_some_and(|behind| behind.tries.1.elapsed() > WATCH_IS_LOST)
    }

    /// The files of which Envoy has `loaded` an older write than was `written`.
    pub fn compare(
        &mut self,
        written: &BTreeMap<FileId, ConfigVersion>,
        loaded: &BTreeMap<FileId, ConfigVersion>,
    ) -> Vec<FileId> {
        // A write that was passed over may have been refused, and mended before it was overdue.
        self.may_have_refused |= self
            .awaited
            .iter()
            .any(|(file, first)| loaded.get(file) > Some(first));
        let is_behind = |file: &FileId, serial: &ConfigVersion| {
            loaded.get(file).is_some_and(|held| held < serial)
        };
        self.awaited.retain(|file, first| is_behind(file, first));
        let behind = written
            .iter()
            .filter(|(file, serial)| is_behind(file, serial));
        for (file, serial) in behind.clone() {
            self.awaited.entry(*file).or_insert(*serial);
        }
        behind.map(|(file, _)| *file).collect()
    }

    /// Envoy's reasons for refusing any of `files`, which are those that it has yet to confirm.
    pub async fn explain(
        &mut self,
        admin: &Admin,
        log: &Path,
        files: &[FileId],
    ) -> Result<Vec<String>, Error> {
        if files.is_empty() {
            self.behind = None;
            if self.settled.is_none() || self.may_have_refused {
                (self.settled, self.may_have_refused) = (Some(admin.updates().await?), false);
            }
            return Ok(Vec::new());
        }
        let now = Instant::now();
        let behind = self.behind.get_or_insert(Behind {
            since: now,
            tries: (0, now),
        });
        if behind.since.elapsed() < OVERDUE {
            return Ok(Vec::new());
        }
        let updates = admin.updates().await?;
        let tries = files
            .iter()
            .filter_map(|file| updates.get(file))
            .map(|updates| updates.tried)
            .sum();
        if tries != behind.tries.0 {
            behind.tries = (tries, now);
        }
        let is_refused = |file: &&FileId| {
            let count =
                |updates: &BTreeMap<FileId, Updates>| updates.get(file).map_or(0, |it| it.refused);
            count(&updates) > self.settled.as_ref().map_or(0, count)
        };
        let reason = |file: &FileId| {
            let reason = logs::since(log, 0)
                .ok()
                .and_then(|log| reasons::rejection(&log, &file.to_string()));
            format!(
                "Envoy rejected {file}: {}",
                reason.as_deref().unwrap_or("the reason is in its log")
            )
        };
        let reasons: Vec<_> = files.iter().filter(is_refused).map(reason).collect();
        self.may_have_refused |= !reasons.is_empty();
        Ok(reasons)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_refusal_that_was_mended_is_not_blamed_for_a_slow_load() {
        let mut lag = Lag::default();
        let mut reasons = async |answer, files: &[FileId]| {
            let (admin, folder) = Admin::stub(answer);
            let long_ago = Instant::now() - OVERDUE;
            lag.behind = Some(Behind {
                since: long_ago,
                tries: (0, long_ago),
            });
            lag.explain(&admin, &folder.path().join("log"), files)
                .await
                .unwrap()
                .len()
        };
        let once: fn(&str) -> _ = |_| Some("cluster_manager.cds.update_rejected: 1");
        assert_eq!(reasons(|_| Some(""), &[]).await, 0);
        assert_eq!(reasons(once, &[FileId::Clusters]).await, 1);
        assert_eq!(reasons(once, &[]).await, 0);
        assert_eq!(reasons(once, &[FileId::Clusters]).await, 0);
        assert_eq!(
            reasons(
                |_| Some("cluster_manager.cds.update_rejected: 2"),
                &[FileId::Clusters]
            )
            .await,
            1
        );
    }

    #[tokio::test]
    async fn nor_is_one_that_was_mended_before_it_was_overdue() {
        let mut lag = Lag::default();
        let mut reasons = async |answer, written, loaded, waited| {
            let (admin, folder) = Admin::stub(answer);
            let clusters = |serial| [(FileId::Clusters, ConfigVersion(serial))].into();
            let files = lag.compare(&clusters(written), &clusters(loaded));
            let since = Instant::now() - waited;
            lag.behind = Some(Behind {
                since,
                tries: (0, since),
            });
            lag.explain(&admin, &folder.path().join("log"), &files)
                .await
                .unwrap()
                .len()
        };
        let never: fn(&str) -> _ = |_| Some("");
        let once = |_: &str| Some("cluster_manager.cds.update_rejected: 1");
        assert_eq!(reasons(never, 1, 1, Duration::ZERO).await, 0);
        assert_eq!(reasons(never, 2, 1, Duration::ZERO).await, 0);
        assert_eq!(reasons(once, 3, 3, Duration::ZERO).await, 0);
        assert_eq!(reasons(once, 4, 3, OVERDUE).await, 0);
        assert_eq!(
            reasons(
                |_| Some("cluster_manager.cds.update_rejected: 2"),
                4,
                3,
                OVERDUE
            )
            .await,
            1
        );
    }
}
