//! Which revision should be the default, and what becomes of the one that was.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    Instance, ServicePass,
    lanes::{Division, Handover},
};
use crate::{
    base::{RevisionId, VersionName, Weight},
    manifest::{Protocol, Service, Strategy, Version},
    plan::{Condition, NoticeKind, pass::Pass},
    state::{
        status::Role,
        stored::{Backing, Revision, Standby},
    },
};

/// How many earlier defaults `rollback --to` can name.
const HISTORY: usize = 5;

#[derive(Default)]
pub struct Shares {
    pub default: Division,
    pub others: BTreeMap<VersionName, Division>,
}

impl<'a> ServicePass<'a> {
    /// Moves every lane toward the revision that its version asks for.
    pub(super) fn hand_over(&mut self, service: &Service, pass: &mut Pass<'a>) -> Shares {
        self.recover_default_lane(pass);
        self.catch_up_with_routes(service, pass);
        let target = self.default_target(pass);
        let is_beyond_repair = |id| {
            self.memory
                .revisions
                .get(id)
                .is_some_and(Revision::is_adopted)
                && self.replicas(id) == 0
        };
        if let Some(id) = target.as_ref().filter(|id| is_beyond_repair(id)) {
            let detail = Some("its settings were lost, so it cannot be started".to_owned());
            self.wait(Condition::Repairing {
                what: self.label(id),
                ready: 0,
                wanted: 1,
                detail,
            });
        }
        let mut shares = Shares::default();
        let mut lanes = self.memory.version_slots.clone();
        lanes.retain(|name, _| service.versions.contains_key(name) && *name != service.default);
        for name in service
            .versions
            .keys()
            .filter(|name| **name != service.default)
        {
            let incoming = self
                .memory
                .desired
                .get(name)
                .and_then(|ask| ask.revision.clone());
            let has = |shares: &BTreeMap<VersionName, Weight>| {
                shares.get(name).is_some_and(|share| *share > Weight::NONE)
            };
            let role = match (
                has(&service.canary) && self.memory.pin.is_none(),
                has(&service.mirror),
            ) {
                (true, _) => Role::Canary,
                (false, true) => Role::Mirror,
                (false, false) => Role::Header,
            };
            let handover = Handover {
                lane: lanes.entry(name.clone()).or_default(),
                incoming: incoming.as_ref(),
                role,
                step: None,
            };
            shares
                .others
                .insert(name.clone(), self.advance(handover, service, pass));
        }
        self.memory.version_slots = lanes;

        let step = self.rollout_step(target.as_ref(), service, pass);
        let former = self.memory.stable().cloned();
        let mut lane = self.memory.default_slot.clone();
        shares.default = self.advance(
            Handover {
                lane: &mut lane,
                incoming: target.as_ref(),
                role: Role::Default,
                step,
            },
            service,
            pass,
        );
        self.memory.default_slot = lane;
        if self.memory.stable() != former.as_ref() {
            self.complete_release(former, service, pass);
        }
        self.keep_standby(service, pass);
        shares
    }

    /// While a pin or a failure keeps the default from serving, a change of its `replicas` is for
    /// the revision that serves in its place.
    pub(super) fn scale_stand_in(&mut self, old: &Service, new: &Service) {
        let replicas = |service: &Service| match service.versions.get(&service.default)? {
            Version::Container(container) => Some(container.replicas),
            _ => None,
        };
        let memory = &mut self.memory;
        let stand_in = memory
            .pin
            .as_ref()
            .map(|pin| &pin.to)
            .or(memory.failure.as_ref().and(memory.stable()))
            .cloned();
        if let Some(replicas) = replicas(new)
            .filter(|count| old.default == new.default && Some(*count) != replicas(old))
            && let Some(Backing::Container { container, .. }) = stand_in
                .and_then(|id| memory.revisions.get_mut(&id))
                .map(|revision| &mut revision.backing)
        {
            Arc::make_mut(container).replicas = replicas;
        }
    }

    /// By `rollback`, with or without `--all`.
    pub(super) fn is_pinned(&self) -> bool {
        self.memory.pin.is_some() || self.choice.is_restored
    }

    /// The manifest's default, unless a pin or a failure says otherwise.
    fn default_target(&mut self, pass: &mut Pass<'a>) -> Option<RevisionId> {
        let ask = self.memory.desired_default()?.clone();
        if let Some(pin) = self
            .memory
            .pin
            .take_if(|pin| !pin.instead_of.is_same_as(&ask))
        {
            let message = "the pin has ended, as the manifest or a file that it names asks for another revision";
            self.notice(
                pass,
                NoticeKind::Unpinned,
                Some(&pin.to),
                message.to_owned(),
            );
        }
        self.memory
            .failure
            .take_if(|failure| !failure.desired.is_same_as(&ask));
        if let Some(pin) = &mut self.memory.pin {
            pin.instead_of.revision = ask.revision;
            // What the manifest asks for no longer matters, so neither does its image.
            self.waits.retain(|wait| {
                !matches!(wait, Condition::Image { .. } | Condition::CannotPull { .. })
            });
            return Some(pin.to.clone());
        }
        let Some(failure) = &mut self.memory.failure else {
            return ask.revision;
        };
        // After an abort in mid-pull, the failure would otherwise stand for every image of the tag.
        failure.desired.revision = ask.revision.or(failure.desired.revision.take());
        self.waits
            .push(Condition::TurnedBack(failure.message.clone()));
        self.memory.stable().cloned()
    }

    /// After the state was lost, the default is what Envoy's routes favour, or else the oldest
    /// revision that runs.
    fn recover_default_lane(&mut self, pass: &Pass<'a>) {
        let is_fresh = pass
            .remembered
            .services
            .get(&self.name)
            .is_none_or(|memory| memory.desired.is_empty());
        if !(is_fresh || pass.routes_are_unknown()) || !self.memory.default_slot.is_empty() {
            return;
        }
        let published = self.published_split();
        let favoured = published
            .iter()
            .filter(|(id, _)| self.memory.revisions.contains_key(id))
            .max_by_key(|(_, share)| *share);
        let asked = self
            .memory
            .desired_default()
            .and_then(|ask| ask.revision.as_ref());
        let running = self.instances.iter().filter_map(|(id, instances)| {
            let live = instances.iter().filter(|instance| instance.is_live());
            Some((
                live.filter_map(Instance::container)
                    .map(|seen| seen.since)
                    .min()?,
                id,
            ))
        });
        // Of two that are both asked for, the manifest's default is the likelier to have served.
        let oldest = running
            .min_by_key(|(since, id)| (self.memory.is_desired(id) && Some(*id) != asked, *since));
        let found = favoured
            .map(|(id, _)| id)
            .or(oldest.map(|(_, id)| id))
            .cloned();
        self.memory.default_slot.extend(found);
    }

    /// Routes are written before the memory is saved, so after a crash they may have left the lane
    /// behind. What they lead to then joins it, and serves until the lane's revision can. So does a
    /// canary that is withdrawn while it stands in for a first default.
    fn catch_up_with_routes(&mut self, service: &Service, pass: &Pass<'a>) {
        let memory = &self.memory;
        let is_restart = pass
            .remembered
            .services
            .get(&self.name)
            .is_some_and(|stored| stored.resolved.is_none());
        let may_be_behind = is_restart || memory.default_slot.is_empty();
        if !may_be_behind
            || memory
                .default_slot
                .iter()
                .any(|id| self.routed.contains(id))
        {
            return;
        }
        let canaries = service
            .canary
            .iter()
            .filter(|(_, share)| **share > Weight::NONE && memory.pin.is_none());
        let mut accounted_for = (canaries
            .filter_map(|(name, _)| memory.version_slots.get(name))
            .flatten())
        .chain(memory.rollout.iter().map(|progress| &progress.candidate))
        .chain(
            memory
                .failure
                .iter()
                .filter_map(|failure| failure.desired.revision.as_ref()),
        );
        let favoured = self
            .published_split()
            .into_iter()
            .max_by_key(|(_, share)| *share);
        if let Some((id, _)) = favoured.filter(|(id, _)| !accounted_for.any(|other| other == id)) {
            self.memory.default_slot.push(id);
        }
    }

    fn complete_release(
        &mut self,
        former: Option<RevisionId>,
        service: &Service,
        pass: &mut Pass<'a>,
    ) {
        let Some(stable) = self.memory.stable().cloned() else {
            return;
        };
        let was_standby = self
            .memory
            .standby
            .take()
            .is_some_and(|standby| standby.revision == stable);
        let is_forced = self.is_pinned();
        self.memory.rollout = None;
        self.memory.was_reverted = was_standby && !is_forced;
        self.memory.history.retain(|id| *id != stable);
        let Some(former) = former else {
            return self.notice(
                pass,
                NoticeKind::Released,
                Some(&stable),
                format!("{stable} is the default"),
            );
        };
        let kind = match (was_standby || is_forced, &service.rollout) {
            (true, _) => NoticeKind::RolledBack,
            (false, Some(_)) => NoticeKind::RolloutPassed,
            (false, None) => NoticeKind::Released,
        };
        self.notice(
            pass,
            kind,
            Some(&stable),
            format!("{stable} is the default, in place of {former}"),
        );

        // What a rollback has left is no place to return to.
        if !is_forced
            && self
                .memory
                .revisions
                .get(&former)
                .is_some_and(|revision| !revision.is_adopted())
        {
            self.memory.history.push(former.clone());
            self.memory
                .history
                .drain(..self.memory.history.len().saturating_sub(HISTORY));
        }
        let may_stand_by = kind == NoticeKind::RolloutPassed && service.protocol != Protocol::None;
        if let Some(rollout) = service
            .rollout
            .as_ref()
            .filter(|_| may_stand_by && self.is_able(&former, pass))
        {
            self.memory.standby = Some(Standby {
                revision: former,
                until: pass.now + rollout.standby,
            });
        }
    }

    fn keep_standby(&mut self, service: &Service, pass: &mut Pass<'a>) {
        let Some(Standby { revision, until }) = self.memory.standby.clone() else {
            return;
        };
        if service.rollout.is_none() || service.protocol == Protocol::None || pass.has_come(until) {
            return self.memory.standby = None;
        }
        let room = match service.strategy {
            Strategy::Surge { max: Some(max) } if self.image_of(&revision).is_some() => max,
            _ => u32::MAX,
        };
        self.want(&revision, self.replicas(&revision).min(room), Role::Standby);
    }
}
