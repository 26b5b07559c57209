//! Ends a service's pass: what to remember, and what to report.

use std::{cmp::Reverse, collections::BTreeMap, sync::Arc};

use super::{Instance, ServicePass, instances::State, lanes::Division};
use crate::{
    analysis::Reading,
    base::{RevisionId, Weight},
    plan::{Condition, NoticeKind, pass::Pass},
    state::{
        observed::EnvoyProcess,
        status::{
            DesiredDefault, InstanceState, InstanceStatus, Percent, Phase, RevisionStatus, Role,
            RolloutState, RolloutStatus, ServiceStatus,
        },
        stored::{Revision, ServiceState, Update},
    },
};

impl<'a> ServicePass<'a> {
    pub fn conclude(mut self, pass: &mut Pass<'a>) {
        self.list_probes(pass);
        self.add_host_waits(pass);
        let before = pass.remembered.services.get(&self.name);
        let is_gone = self.choice.is_leaving
            && self.waits.is_empty()
            && !self
                .memory
                .revisions
                .keys()
                .any(|id| self.has_remains(id, pass));
        if is_gone {
            if before.is_some() {
                self.notice(pass, NoticeKind::Removed, None, "removed".to_owned());
                pass.plan.updates.push(Update::Service(self.name, None));
            }
            return;
        }
        let status = self.status(pass);
        pass.plan.services.push(status);
        let address = |memory: &ServiceState| memory.resolved.as_ref().map(Arc::as_ptr);
        match before {
            Some(before) if self.memory == **before && address(&self.memory) == address(before) => {
            }
            None if self.memory == ServiceState::default() => {}
            _ => pass
                .plan
                .updates
                .push(Update::Service(self.name, Some(Arc::new(self.memory)))),
        }
    }

    fn add_host_waits(&mut self, pass: &Pass<'a>) {
        if let Some(trouble) = pass
            .observed
            .docker_error
            .clone()
            .filter(|_| self.uses_docker())
        {
            self.wait(Condition::Docker(trouble));
        }
        let has_routing = !self.published.is_empty() || !self.published_doors.is_empty();
        let is_leaving_envoy = self.choice.is_leaving
            && pass.observed.published.listeners.is_some()
            && !self.is_confirmed();
        if self.needs_envoy() || has_routing || is_leaving_envoy {
            pass.envoy_wait()
                .into_iter()
                .for_each(|wait| self.wait(wait));
            let is_settled =
                self.routes_are_in_force && self.clusters == self.published && self.is_confirmed();
            let is_pending = !self.is_frozen && (!is_settled || self.is_undecided(pass));
            if is_pending
                && self
                    .waits
                    .iter()
                    .all(|wait| wait.phase() != Phase::Progressing)
            {
                self.wait(Condition::Confirmation);
            }
        }
    }

    fn status(&mut self, pass: &Pass<'a>) -> ServiceStatus {
        let is_confirmed = if self.published.tcp.is_some() {
            self.has_tcp_split(pass)
        } else {
            self.routes_confirmed
        };
        let mut ports = self
            .listeners
            .iter()
            .filter(|listener| listener.address().is_some())
            .peekable();
        let is_open = ports.peek().is_none() || ports.any(|listener| pass.is_listening(listener));
        let is_up = pass.observed.envoy.process != EnvoyProcess::Absent;
        let has_doors = !self.published_doors.is_empty() || self.published.tcp.is_some();
        let split = match (is_confirmed && is_open && is_up, has_doors) {
            (false, _) => Vec::new(),
            (true, true) => self.published_split(),
            // Nothing leads to it yet, and this is what a caller would get.
            (true, false) => self.traffic.split.clone(),
        };
        let mut traffic = BTreeMap::<_, Percent>::new();
        for (pool, share) in split
            .iter()
            .filter_map(|(id, share)| Some((self.published.revisions.get(id)?, share)))
        {
            let sum = traffic.entry(pool.version.clone()).or_default();
            sum.0 = sum.0.plus(*share);
        }
        let shown = self
            .memory
            .revisions
            .iter()
            .filter(|(id, _)| self.wanted.contains_key(id) || self.has_remains(id, pass));
        let mut revisions: Vec<_> = shown
            .map(|(id, revision)| self.revision_status(id, revision, &split))
            .collect();
        revisions.sort_by_key(|revision| revision.role);

        self.waits.sort_by_key(|wait| Reverse(wait.phase()));
        let phase = self
            .waits
            .first()
            .map_or(Phase::Converged, Condition::phase);
        // A failure is reported once the traffic has left what failed.
        let is_turning_back = self.memory.failure.is_some()
            && !self.routes_are_in_force
            && pass.envoy_wait().is_none();
        let ask = self.memory.desired_default();
        let restored = ask
            .and_then(|ask| ask.revision.as_ref())
            .filter(|_| self.choice.is_restored);
        let pinned = self.memory.pin.as_ref().map(|pin| &pin.to).or(restored);
        let is_current =
            self.choice.wait.is_none() && self.memory.resolved == self.choice.definition;
        let asked = self
            .choice
            .definition
            .as_ref()
            .zip(ask)
            .filter(|_| is_current)
            .map(|(service, ask)| DesiredDefault {
                version: service.default.clone(),
                settings: ask.settings.short(),
                serves: ask.revision.is_some() && ask.revision.as_ref() == self.memory.stable(),
            });
        let pin = pinned.map(|to| format!("pinned to {to} by a rollback"));
        let maintenance = self
            .in_force()
            .filter(|service| service.maintenance.is_some())
            .map(|_| "in maintenance".to_owned());
        let messages: Vec<_> = self
            .waits
            .iter()
            .map(Condition::to_string)
            .chain(self.ejections())
            .chain(pin)
            .chain(maintenance)
            .chain(self.volume_warning())
            .collect();
        ServiceStatus {
            name: self.name.clone(),
            phase: if phase == Phase::Failed && is_turning_back {
                Phase::Progressing
            } else {
                phase
            },
            message: messages.join("; "),
            traffic,
            desired: asked,
            pinned: pinned.cloned(),
            rollout: self.rollout.take().or_else(|| self.failed_rollout()),
            revisions,
            history: self.memory.history.iter().rev().cloned().collect(),
            stale: self
                .waits
                .iter()
                .any(|wait| matches!(wait, Condition::Source | Condition::Undefined)),
            traffic_is_unconfirmed: !is_confirmed && is_up,
        }
    }

    fn volume_warning(&self) -> Option<String> {
        let path = self
            .all_instances()
            .filter_map(Instance::container)
            .find_map(|seen| seen.unnamed_volumes.first())?;
        Some(format!(
            "each instance starts with an empty {path}, a VOLUME of the image that is not in `volumes`"
        ))
    }

    fn failed_rollout(&self) -> Option<RolloutStatus> {
        let failure = self.memory.failure.as_ref()?;
        Some(RolloutStatus {
            revision: failure.desired.revision.clone(),
            step: 0,
            steps: self
                .choice
                .definition
                .as_ref()?
                .rollout
                .as_ref()?
                .steps
                .len(),
            state: RolloutState::Failed,
            verdict: Some("fail".to_owned()),
            message: failure.message.clone(),
        })
    }

    fn revision_status(
        &self,
        id: &RevisionId,
        revision: &Revision,
        split: &Division,
    ) -> RevisionStatus {
        let role = match self.wanted.get(id) {
            Some(want) => want.role,
            None if self.is_frozen && self.memory.stable() == Some(id) => Role::Default,
            None if self.is_frozen && self.is_in_play(id) => Role::Header,
            None => Role::Retiring,
        };
        let is_mirrored = self.traffic.mirrors.iter().any(|(other, _)| other == id);
        let counts = self
            .counts
            .and_then(|counts| counts.get(id))
            .filter(|_| is_mirrored);
        let counts = counts.map(Reading::total);
        let instance = |instance: &Instance<'a>| {
            let state = match instance.state {
                State::Exited { .. } => InstanceState::Exited,
                _ if !self.is_frozen && !self.kept.contains(&instance.id) => {
                    InstanceState::Draining
                }
                State::Ready { .. } => InstanceState::Ready,
                State::Failing { .. } => InstanceState::Unhealthy,
                State::Unknown | State::Starting { .. } => InstanceState::Starting,
            };
            InstanceStatus {
                id: instance.id.clone(),
                state,
            }
        };
        RevisionStatus {
            id: id.clone(),
            version: revision.version.clone(),
            role,
            weight: Percent(
                split
                    .iter()
                    .find(|(other, _)| other == id)
                    .map_or(Weight::NONE, |(_, share)| *share),
            ),
            image: revision
                .container()
                .map(|container| container.spec.image.clone()),
            image_id: revision.image_id().cloned(),
            replicas: if self.is_frozen {
                self.replicas(id)
            } else {
                self.size(id)
            },
            ready: self.count(id, Instance::is_ready),
            instances: self.instances_of(id).iter().map(instance).collect(),
            requests: counts.as_ref().map(|counts| counts.requests),
            errors: counts.map(|counts| counts.errors),
        }
    }

    /// The revisions that need a socket for their calls to other services.
    pub fn callers(&self) -> impl Iterator<Item = &Revision> {
        let is_present = |id| {
            self.size(id) > 0
                || self.is_frozen && self.is_in_play(id)
                || self.count(id, |instance| instance.container().is_some()) > 0
        };
        let calls =
            |revision: &Revision| !revision.egress.is_empty() && revision.image_id().is_some();
        self.memory
            .revisions
            .iter()
            .filter(move |(id, revision)| calls(revision) && is_present(id))
            .map(|(_, revision)| revision)
    }
}
