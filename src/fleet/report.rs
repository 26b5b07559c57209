//! What a host tells the fleet: a report for the conductor and for people, and a presence for
//! whoever sends it requests.

use std::collections::{BTreeMap, BTreeSet};

use cutover_core::{
    base::{ServiceName, VersionName},
    manifest::Labels,
    state::status::{Percent, Phase, Role, RolloutState, Status},
};
use serde::{Deserialize, Serialize};

use super::{Release, shorten};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub labels: Labels,
    pub release: Option<u64>,
    pub release_id: Option<String>,
    pub phase: Phase,
    pub message: String,
    pub drained: bool,
    pub traffic: BTreeMap<ServiceName, BTreeMap<VersionName, Percent>>,
    /// The step of each rollout that `promote` would end.
    pub steps: BTreeMap<ServiceName, usize>,
}

/// A report as it is stored.
#[derive(Serialize, Deserialize)]
pub struct Dated {
    /// In RFC 3339, by the host's clock. It is never much more than an hour old while the host lives.
    pub at: String,
    #[serde(flatten)]
    pub report: Report,
}

/// Held under the host's lease, and written only when it changes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Presence {
    /// Tells a restart from another host with the same name.
    pub id: String,
    /// A name or an IP address, without brackets.
    pub address: String,
    pub drained: bool,
    /// Those that a port leads to.
    pub services: BTreeMap<ServiceName, Offer>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Offer {
    pub port: u16,
    /// The versions that have a ready instance, and are not retiring.
    pub ready: BTreeSet<VersionName>,
}

impl Report {
    /// Before the controller has said anything about `release`.
    pub(super) fn opening(labels: Labels, release: Option<&Release>) -> Self {
        Self {
            labels,
            release: release.map(|release| release.number),
            release_id: release.map(|release| release.id.clone()),
            phase: if release.is_some() {
                Phase::Progressing
            } else {
                Phase::Waiting
            },
            message: if release.is_some() {
                String::new()
            } else {
                "it has no release yet".to_owned()
            },
            drained: false,
            traffic: BTreeMap::new(),
            steps: BTreeMap::new(),
        }
    }

    /// Takes the traffic from any status, and the phase only from a settled one of this release.
    pub(super) fn update(&mut self, status: &Status) {
        self.drained = status.drained;
        let serving = status
            .services
            .iter()
            .filter(|service| !service.traffic.is_empty());
        self.traffic = serving
            .map(|service| (service.name.clone(), service.traffic.clone()))
            .collect();
        if !status.is_current
            || status
                .fleet
                .as_ref()
                .is_none_or(|fleet| fleet.release_id != self.release_id)
        {
            return;
        }
        // Trouble with the store is over by the time that this can be read.
        let troubles = status
            .errors
            .iter()
            .filter(|trouble| trouble.source != cutover_core::state::status::StatusError::FLEET)
            .map(|trouble| {
                (
                    if trouble.rejected {
                        Phase::Failed
                    } else {
                        Phase::Degraded
                    },
                    trouble.message.clone(),
                )
            });
        let services = status.services.iter().map(|service| {
            // A pin keeps the service from what the release says, so it proves nothing of the release.
            let least = if service.pinned.is_some() {
                Phase::Degraded
            } else {
                Phase::Converged
            };
            (
                service.phase.max(least),
                format!("{}: {}", service.name, service.message),
            )
        });
        let objects = status
            .objects()
            .map(|(name, it)| (it.phase, format!("{name}: {}", it.message)));
        let parts = objects
            .chain(services)
            .filter(|(phase, _)| *phase != Phase::Converged);
        let host = (!status.converged).then(|| (Phase::Progressing, status.message.clone()));
        let worst = host
            .into_iter()
            .chain(parts)
            .chain(troubles)
            .max_by_key(|(phase, _)| *phase);
        let (phase, message) = worst.unwrap_or((Phase::Converged, String::new()));
        (self.phase, self.message) = (phase, shorten(&message));
        let held = status.services.iter().filter_map(|service| {
            let rollout = service.rollout.as_ref()?;
            (rollout.state != RolloutState::Failed).then(|| (service.name.clone(), rollout.step))
        });
        self.steps = held.collect();
    }

    /// Whether the conductor or `promote` would act differently on the two.
    pub(super) fn is_news_beside(&self, earlier: &Self) -> bool {
        let Self {
            labels,
            release: _,
            release_id,
            phase,
            message: _,
            drained,
            traffic: _,
            steps,
        } = earlier;
        (
            &self.labels,
            &self.release_id,
            &self.phase,
            &self.drained,
            &self.steps,
        ) != (labels, release_id, phase, drained, steps)
    }
}

impl Presence {
    pub(super) fn update(&mut self, status: &Status) {
        self.drained = status.drained;
        let offers = status
            .fleet
            .iter()
            .flat_map(|fleet| &fleet.ports)
            .filter_map(|(name, port)| {
                let revisions = status.service(name)?.revisions.iter();
                let ready = revisions
                    .filter(|revision| revision.ready > 0 && revision.role != Role::Retiring);
                Some((
                    name.clone(),
                    Offer {
                        port: *port,
                        ready: ready.map(|revision| revision.version.clone()).collect(),
                    },
                ))
            });
        self.services = offers.collect();
    }
}
