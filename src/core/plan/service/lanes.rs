//! Handing a share over from the revision that has it to the one that should, and how many
//! instances each needs meanwhile.

use std::slice;

use super::{Instance, ServicePass, Want, warming::WARM};
use crate::{
    base::{RevisionId, Weight},
    manifest::{Service, Strategy},
    plan::{Condition, pass::Pass},
    state::{status::Role, stored::VersionSlot},
};

/// How a lane's share is divided, the holder last. What is left over, none of the lane can take.
pub type Division = Vec<(RevisionId, Weight)>;

/// One lane, and the revision that is to hold it.
pub struct Handover<'h> {
    pub lane: &'h mut VersionSlot,
    pub incoming: Option<&'h RevisionId>,
    pub role: Role,
    /// The weight of the rollout's step, while there are steps to go.
    pub step: Option<Weight>,
}

impl<'a> ServicePass<'a> {
    pub(super) fn advance(
        &mut self,
        handover: Handover<'_>,
        service: &Service,
        pass: &mut Pass<'a>,
    ) -> Division {
        let Handover {
            lane,
            incoming,
            role,
            step,
        } = handover;
        lane.retain(|id| self.memory.revisions.contains_key(id));
        let Some(incoming) = incoming else {
            lane.iter()
                .for_each(|id| self.want(id, self.replicas(id), role));
            return self.divide(lane, Weight::ALL, pass);
        };
        let mut outgoing: Vec<_> = lane.iter().filter(|id| *id != incoming).cloned().collect();
        let (capacity, full) = (
            self.capacity(incoming, pass),
            WARM * self.enough(incoming, pass),
        );
        let has_nothing_to_lose = capacity > 0
            && outgoing
                .iter()
                .all(|id| self.count(id, Instance::is_ready) == 0);
        if step.is_none() && (capacity >= full || has_nothing_to_lose) {
            *lane = vec![incoming.clone()];
            outgoing.clear();
        }
        if outgoing.is_empty() {
            self.want(incoming, self.replicas(incoming), role);
            let share = if role == Role::Default {
                Weight::ALL
            } else {
                self.warmed_share(incoming, pass.now)
            };
            return self.divide(slice::from_ref(incoming), share, pass);
        }

        let is_limited = self.size_handover(incoming, &outgoing, (role, step), service, pass);
        let is_gradual = is_limited || service.warmup.is_some() || lane.contains(incoming);
        let earned = if role == Role::Default {
            self.last_step_weight(service)
        } else {
            Weight::NONE
        };
        let share = match step {
            Some(weight) => self.step_share(incoming, weight, service, pass),
            None if is_gradual => Weight::ratio(capacity, full).max(earned),
            None => earned,
        };
        if step.is_none() && is_gradual && capacity > 0 && !lane.contains(incoming) {
            lane.push(incoming.clone());
        }
        if step.is_none() && self.count(incoming, Instance::is_ready) >= self.size(incoming) {
            self.wait(Condition::TakingOver {
                what: self.label(incoming),
            });
        }
        let mut division = self.divide(slice::from_ref(incoming), share, pass);
        let taken = division.first().map_or(Weight::NONE, |(_, share)| *share);
        division.extend(self.divide(&outgoing, Weight::ALL.minus(taken), pass));
        division
    }

    /// How many serving instances let a revision take over. Endpoints that are down do not count,
    /// since nothing here can bring them up.
    pub(super) fn enough(&self, id: &RevisionId, pass: &Pass<'a>) -> u32 {
        let down = self.count(id, |instance| {
            instance.container().is_none() && instance.finding().is_some()
        });
        self.replicas(id)
            .saturating_sub(if self.is_able(id, pass) { down } else { 0 })
    }

    /// Sizes both sides of a handover, and says whether `maxSurge` limits it.
    fn size_handover(
        &mut self,
        incoming: &RevisionId,
        outgoing: &[RevisionId],
        (role, step): (Role, Option<Weight>),
        service: &Service,
        pass: &Pass<'a>,
    ) -> bool {
        let replicas = self.replicas(incoming);
        let incoming_role = if role == Role::Default {
            Role::Candidate
        } else {
            role
        };
        let Strategy::Surge { max } = service.strategy else {
            self.want(incoming, replicas, incoming_role);
            return false;
        };
        // A revision that another version asks for runs anyway, and an endpoint takes no room.
        let takes_room =
            |id: &RevisionId| self.image_of(id).is_some() && !self.wanted.contains_key(id);
        let Some(surge) = max.filter(|max| {
            *max < replicas && takes_room(incoming) && outgoing.iter().all(takes_room)
        }) else {
            self.want(incoming, replicas, incoming_role);
            outgoing
                .iter()
                .for_each(|id| self.want(id, self.replicas(id), role));
            return false;
        };

        let goal = step.map_or(replicas, |weight| self.step_size(incoming, weight, service));
        let is_present =
            |instance: &Instance<'a>| instance.container().is_some() && !instance.has_exited();
        // The default's lane is sized last, so for any other lane `wanted` is not yet complete.
        let has_own_room = |id: &RevisionId| {
            self.wanted.contains_key(id)
                || (role != Role::Default && self.is_in_play(id) && !outgoing.contains(id))
        };
        let others = self
            .instances
            .keys()
            .filter(|id| *id != incoming && !has_own_room(id));
        let starts = pass
            .starts_of(&self.name)
            .into_iter()
            .filter(|(id, _, record)| *id != incoming && !has_own_room(id) && record.running);
        let taken = others.map(|id| self.count(id, is_present)).sum::<u32>()
            + starts.fold(0, |count, _| count + 1)
            + self.count(incoming, |instance| {
                is_present(instance) && instance.is_stopping
            });
        let room = (replicas + surge).saturating_sub(taken);
        self.want(
            incoming,
            goal.min(room.max(self.count(incoming, Instance::is_live))),
            incoming_role,
        );

        let still_needed = replicas.saturating_sub(self.capacity(incoming, pass) / WARM);
        let mut keep = still_needed.max((replicas + surge - goal).min(replicas));
        let mut sizes = Vec::new();
        for id in outgoing {
            let size = self.count(id, Instance::is_ready).min(keep);
            keep -= size;
            sizes.push(size);
        }
        // An instance that is ready takes room, even while Envoy has yet to show that it serves.
        let ready = self.count(incoming, Instance::is_ready) + sizes.iter().sum::<u32>();
        keep = keep.min((replicas + surge).saturating_sub(ready));
        for (id, size) in outgoing.iter().zip(sizes) {
            // The first makes good what the others lack.
            self.want(
                id,
                (size + std::mem::take(&mut keep)).min(self.replicas(id)),
                role,
            );
        }
        self.memory
            .standby
            .take_if(|standby| role == Role::Default && standby.revision != *incoming);
        true
    }

    /// `share` among those of `revisions` that can take it, by their number of instances.
    fn divide(&self, revisions: &[RevisionId], share: Weight, pass: &Pass<'a>) -> Division {
        let capacities = revisions
            .iter()
            .rev()
            .map(|id| (id, self.capacity(id, pass).min(WARM * self.size(id))));
        let able: Vec<_> = capacities.filter(|(_, capacity)| *capacity > 0).collect();
        let (mut left, mut whole) = (
            share,
            able.iter().map(|(_, capacity)| capacity).sum::<u32>(),
        );
        let parts = able.into_iter().map(|(id, capacity)| {
            let part = Weight::ratio(capacity, whole).of(left);
            (left, whole) = (left.minus(part), whole - capacity);
            (id.clone(), part)
        });
        parts.collect()
    }

    pub(super) fn want(&mut self, id: &RevisionId, size: u32, role: Role) {
        let want = self.wanted.entry(id.clone()).or_insert(Want { size, role });
        *want = Want {
            size: want.size.max(size),
            role: want.role.min(role),
        };
    }
}
