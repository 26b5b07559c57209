//! What the loop tells of itself beside the status: for the watchdog, the metrics and the page.

use std::{collections::BTreeMap, time::Duration};

use cutover_core::{
    base::ServiceName,
    manifest::Step,
    state::{
        status::{Phase, Status},
        stored::StoredState,
    },
};
use parking_lot::Mutex;
use prometheus_client::metrics::{counter::Counter, histogram::Histogram};
use tokio::time::Instant;

const CONVERGE_BUCKETS: [f64; 12] = [
    0.1, 0.25, 0.5, 1., 2.5, 5., 10., 30., 60., 300., 900., 3600.,
];

#[derive(Debug, Default)]
pub struct Metrics {
    pub passes: Counter,
    /// Pulls, starts, stops and other effects that ended in an error.
    pub failed_jobs: Counter,
    notes: Mutex<Notes>,
}

#[derive(Debug, Default)]
struct Notes {
    last_turn: Option<Instant>,
    has_started: bool,
    services: BTreeMap<ServiceName, ServiceVitals>,
}

#[derive(Clone, Debug)]
pub struct ServiceVitals {
    /// The seconds from leaving the phase `converged` to reaching it again.
    pub times_to_converge: Histogram,
    /// Those of the rollout that the status shows.
    pub steps: Vec<Step>,
    differs_since: Option<Instant>,
}

impl Metrics {
    /// The loop turns at least once a second. `None` before its first turn.
    pub fn since_last_turn(&self) -> Option<Duration> {
        self.notes.lock().last_turn.map(|turn| turn.elapsed())
    }

    /// Whether there has been a moment at which no service was still on its way to a first instance.
    pub fn has_started(&self) -> bool {
        self.notes.lock().has_started
    }

    pub fn services(&self) -> BTreeMap<ServiceName, ServiceVitals> {
        self.notes.lock().services.clone()
    }

    pub fn note_turn(&self) {
        self.notes.lock().last_turn = Some(Instant::now());
    }

    pub(super) fn note_status(&self, status: &Status, remembered: &StoredState) {
        let mut notes = self.notes.lock();
        notes
            .services
            .retain(|name, _| status.service(name).is_some());
        notes.has_started |= !status.services.is_empty()
            && status
                .services
                .iter()
                .all(|service| service.phase != Phase::Progressing || service.serves());
        for service in &status.services {
            let vitals = notes
                .services
                .entry(service.name.clone())
                .or_insert_with(|| ServiceVitals {
                    times_to_converge: Histogram::new(CONVERGE_BUCKETS),
                    steps: Vec::new(),
                    differs_since: None,
                });
            if service.phase != Phase::Converged {
                vitals.differs_since.get_or_insert_with(Instant::now);
            } else if let Some(since) = vitals.differs_since.take() {
                vitals
                    .times_to_converge
                    .observe(since.elapsed().as_secs_f64());
            }
            let memory = remembered
                .services
                .get(&service.name)
                .filter(|_| service.rollout.is_some());
            let rollout = memory.and_then(|memory| memory.definition.as_ref()?.rollout.as_ref());
            vitals.steps = rollout
                .map(|rollout| rollout.steps.clone())
                .unwrap_or_default();
        }
    }
}
