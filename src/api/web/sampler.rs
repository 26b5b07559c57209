//! Decides when Envoy is asked for its counts: seldom, unless somebody is looking.

use std::{collections::BTreeMap, time::Duration};

use cutover_core::{base::RevisionId, state::status::Status};
use tokio::{
    sync::{Mutex, MutexGuard},
    time::{Instant, sleep_until, timeout},
};

use super::{
    Statuses,
    traffic::{Subject, Traffic},
};
use crate::adapters::{
    envoy::Admin,
    os::{errors::causes, system},
};

const AT_REST: Duration = Duration::from_secs(15);
/// Envoy publishes latencies no more often.
const SHORTEST_REST: Duration = Duration::from_secs(1);
/// Envoy answers on the thread that applies updates, so a reading is followed by this many times its length.
const REST_FACTOR: u32 = 20;
/// A reader gets the last figures rather than wait any longer for new ones.
const READER_PATIENCE: Duration = Duration::from_secs(2);

pub struct Sampler {
    admin: Admin,
    statuses: Statuses,
    /// Held during a reading.
    rests_until: Mutex<Instant>,
    traffic: Mutex<Traffic>,
    outcomes: Mutex<BTreeMap<String, u64>>,
}

impl Sampler {
    pub fn new(admin: Admin, statuses: Statuses) -> Self {
        Self {
            admin,
            statuses,
            rests_until: Mutex::new(Instant::now()),
            traffic: Mutex::default(),
            outcomes: Mutex::default(),
        }
    }

    /// As fresh as it can be had without burdening Envoy.
    pub async fn traffic(&self) -> MutexGuard<'_, Traffic> {
        if let Ok(mut rests_until) = self.rests_until.try_lock()
            && *rests_until <= Instant::now()
        {
            // In case this reading is cut short.
            *rests_until = Instant::now() + READER_PATIENCE * REST_FACTOR;
            let _ = timeout(READER_PATIENCE, self.read(&mut rests_until)).await;
        }
        self.traffic.lock().await
    }

    /// Envoy's count of each outcome of a pipeline, at the last reading.
    pub async fn outcomes(&self) -> MutexGuard<'_, BTreeMap<String, u64>> {
        self.outcomes.lock().await
    }

    /// Keeps the history going, and reads a new revision early, since its counting starts then.
    pub async fn run(&self) {
        loop {
            let _ = timeout(AT_REST, self.new_revision()).await;
            let rests_until = *self.rests_until.lock().await;
            sleep_until(rests_until).await;
            self.read(&mut *self.rests_until.lock().await).await;
        }
    }

    async fn new_revision(&self) {
        let mut statuses = self.statuses.clone();
        loop {
            let present = revisions(statuses.borrow_and_update().as_deref());
            let traffic = self.traffic.lock().await;
            if !present.keys().all(|revision| traffic.knows(revision)) {
                return;
            }
            drop(traffic);
            if statuses.changed().await.is_err() {
                std::future::pending().await
            }
        }
    }

    async fn read(&self, rests_until: &mut Instant) {
        let began = Instant::now();
        let present = revisions(self.statuses.borrow().as_deref());
        let wanted = self.traffic.lock().await.to_read(&present);
        match self.admin.counts(&wanted).await {
            Ok(counts) => self
                .traffic
                .lock()
                .await
                .take(&present, counts, system::now()),
            Err(error) => tracing::debug!("cannot read Envoy's counts: {}", causes(&error)),
        }
        let has_pipelines = self
            .statuses
            .borrow()
            .as_ref()
            .is_some_and(|status| !status.pipelines.is_empty());
        if has_pipelines {
            match self.admin.outcomes().await {
                Ok(outcomes) => *self.outcomes.lock().await = outcomes,
                Err(error) => {
                    tracing::debug!("cannot read the pipelines' outcomes: {}", causes(&error))
                }
            }
        }
        *rests_until = Instant::now() + SHORTEST_REST.max(began.elapsed() * REST_FACTOR);
    }
}

/// None while there is no Envoy to ask.
fn revisions(status: Option<&Status>) -> BTreeMap<RevisionId, Subject> {
    let services = status
        .filter(|status| status.envoy.pid.is_some())
        .into_iter()
        .flat_map(|status| &status.services);
    services
        .flat_map(|service| {
            (service.revisions.iter()).map(|revision| {
                (
                    revision.id.clone(),
                    (service.name.clone(), revision.version.clone()),
                )
            })
        })
        .collect()
}
