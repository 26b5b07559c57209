//! Why Envoy is behind its files: it refuses them, or no longer notices them.

use std::{
    collections::BTreeMap,
    path::Path,
    time::{Duration, Instant},
};

use super::{
    admin::{Admin, Error, Updates},
    logs, reasons,
};
use crate::routing::FileId;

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
    has_refused: bool,
}

/// Envoy has yet to confirm a write.
struct Behind {
    since: Instant,
    /// How often it has tried to load the files concerned, and when that last changed.
    tries: (u64, Instant),
}

impl Lag {
    pub fn is_deaf(&self) -> bool {
        self.behind.as_ref().is_some_and(|behind| behind.tries.1.elapsed() > WATCH_IS_LOST)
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
            if self.settled.is_none() || self.has_refused {
                (self.settled, self.has_refused) = (Some(admin.updates().await?), false);
            }
            return Ok(Vec::new());
        }
        let now = Instant::now();
        let behind = self.behind.get_or_insert(Behind { since: now, tries: (0, now) });
        if behind.since.elapsed() < OVERDUE {
            return Ok(Vec::new());
        }
        let updates = admin.updates().await?;
        let tries = files.iter().filter_map(|file| updates.get(file)).map(|updates| updates.tried).sum();
        if tries != behind.tries.0 {
            behind.tries = (tries, now);
        }
        let is_refused = |file: &&FileId| {
            let count = |updates: &BTreeMap<FileId, Updates>| updates.get(file).map_or(0, |it| it.refused);
            count(&updates) > self.settled.as_ref().map_or(0, count)
        };
        let reason = |file: &FileId| {
            let reason = logs::since(log, 0).ok().and_then(|log| reasons::rejection(&log, &file.to_string()));
            format!("Envoy rejected {file}: {}", reason.as_deref().unwrap_or("the reason is in its log"))
        };
        let reasons: Vec<_> = files.iter().filter(is_refused).map(reason).collect();
        self.has_refused |= !reasons.is_empty();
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
            let (admin, folder) = Admin::answering(answer);
            let long_ago = Instant::now() - OVERDUE;
            lag.behind = Some(Behind { since: long_ago, tries: (0, long_ago) });
            lag.explain(&admin, &folder.path().join("log"), files).await.unwrap().len()
        };
        let once: fn(&str) -> _ = |_| Some("cluster_manager.cds.update_rejected: 1");
        assert_eq!(reasons(|_| Some(""), &[]).await, 0);
        assert_eq!(reasons(once, &[FileId::Clusters]).await, 1);
        assert_eq!(reasons(once, &[]).await, 0);
        assert_eq!(reasons(once, &[FileId::Clusters]).await, 0);
        assert_eq!(reasons(|_| Some("cluster_manager.cds.update_rejected: 2"), &[FileId::Clusters]).await, 1);
    }
}
