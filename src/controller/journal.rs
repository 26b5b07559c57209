//! Tells what happens: to the log, to the history of events, and to webhooks.

use std::{collections::BTreeMap, time::Duration};

use cutover_core::{
    base::{RevisionId, ServiceName},
    plan::{Desired, Notice, NoticeKind, Step},
    state::{
        observed::{JobKey, JobResult, Jobs},
        status::{Phase, Status, printable},
        stored::StoredState,
    },
};

use crate::adapters::{
    os::system,
    store::Event,
    webhook::{self, Client, Notifier},
};

pub struct Journal {
    notifier: Notifier,
    events: Vec<Event>,
    steps: Option<Vec<Step>>,
}

impl Journal {
    pub fn new(client: Client) -> Self {
        Self {
            notifier: Notifier::new(client),
            events: Vec::new(),
            steps: None,
        }
    }

    pub fn keep_steps(&mut self) {
        self.steps.get_or_insert_default();
    }

    pub fn into_steps(self) -> Vec<Step> {
        self.steps.unwrap_or_default()
    }

    pub fn take_events(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.events)
    }

    pub async fn flush(&self, patience: Duration) {
        self.notifier.flush(patience).await;
    }

    pub fn step(&mut self, step: Step) {
        self.record(
            step.service.as_ref(),
            "step",
            None,
            step.text.clone(),
            false,
        );
        self.steps
            .iter_mut()
            .for_each(|steps| steps.push(step.clone()));
    }

    pub fn notice(&mut self, notice: &Notice, remembered: &StoredState, desired: &Desired) {
        let Notice {
            service,
            kind,
            revision,
            message,
        } = notice;
        let is_warning = matches!(kind, NoticeKind::Crashed | NoticeKind::RolloutFailed);
        self.record(
            Some(service),
            kind.name(),
            revision.as_ref(),
            message.clone(),
            is_warning,
        );

        let last_good = remembered
            .services
            .get(service)
            .and_then(|memory| memory.definition.as_ref());
        let rollout = desired
            .services
            .get(service)
            .or(last_good)
            .and_then(|service| service.rollout.as_ref());
        if let Some(rollout) = rollout.filter(|_| kind.is_announced()) {
            let notice = webhook::Notice {
                time: system::rfc3339(system::now()),
                service: service.to_string(),
                kind: kind.name().to_owned(),
                revision: revision
                    .as_ref()
                    .map(ToString::to_string)
                    .unwrap_or_default(),
                message: message.clone(),
            };
            self.notifier.send(&rollout.notify, notice);
        }
    }

    pub fn host_event(&mut self, kind: &str, message: String) {
        self.record(None, kind, None, message, false);
    }

    pub fn trouble(&mut self, kind: &str, message: String) {
        self.record(None, kind, None, message, true);
    }

    /// A job that keeps failing in the same way is logged once.
    pub fn job_failed(&self, key: &JobKey, error: &str, jobs: &Jobs) {
        let last = jobs.get(key).and_then(|job| job.last.as_ref());
        if !matches!(last, Some(JobResult::Failed { error: earlier, .. }) if earlier.message == error)
        {
            tracing::warn!("{}; trying again", printable(error));
        }
    }

    pub fn status_changed(&mut self, earlier: Option<&Status>, status: &Status) {
        let was_troubled = |new: &cutover_core::state::status::StatusError| {
            let mut before = earlier.iter().flat_map(|earlier| &earlier.errors);
            before.any(|old| old.source == new.source && old.service == new.service)
        };
        for trouble in status
            .errors
            .iter()
            .filter(|trouble| !trouble.rejected && !was_troubled(trouble))
        {
            self.trouble(
                "trouble",
                format!("{}: {}", trouble.source, trouble.message),
            );
        }
        let degraded = |status: &Status| -> BTreeMap<_, _> {
            let objects = status
                .objects()
                .filter(|(_, object)| object.phase == Phase::Degraded);
            objects
                .map(|(name, object)| (name, object.message.clone()))
                .collect()
        };
        let were_degraded = earlier.map(degraded).unwrap_or_default();
        for (name, message) in degraded(status)
            .iter()
            .filter(|(name, _)| !were_degraded.contains_key(name))
        {
            self.trouble("degraded", format!("{name}: {message}"));
        }
        for service in &status.services {
            let before = earlier
                .and_then(|earlier| earlier.service(&service.name))
                .map(|service| service.phase);
            match service.phase {
                phase if Some(phase) == before => {}
                Phase::Failed => self.record(
                    Some(&service.name),
                    "failed",
                    None,
                    service.message.clone(),
                    true,
                ),
                Phase::Degraded => self.record(
                    Some(&service.name),
                    "degraded",
                    None,
                    service.message.clone(),
                    true,
                ),
                Phase::Waiting => {
                    tracing::info!("{}: {}", service.name, printable(&service.message))
                }
                Phase::Converged => tracing::info!("{}: converged", service.name),
                Phase::Progressing => {}
            }
        }
    }

    fn record(
        &mut self,
        service: Option<&ServiceName>,
        kind: &str,
        revision: Option<&RevisionId>,
        message: String,
        is_warning: bool,
    ) {
        let subject = service
            .map(|service| format!("{service}: "))
            .unwrap_or_default();
        let prefix = if kind == NoticeKind::Changed.name() {
            "manifest changed: "
        } else {
            ""
        };
        let line = printable(&format!("{subject}{prefix}{message}"));
        if is_warning {
            tracing::warn!("{line}");
        } else {
            tracing::info!("{line}");
        }
        let time = system::rfc3339(system::now());
        self.events.push(Event {
            time,
            service: service.cloned(),
            kind: kind.to_owned(),
            revision: revision.cloned(),
            message,
        });
    }
}
