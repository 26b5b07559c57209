//! How much traffic a revision can take, and how much a step of a rollout gives it.

use crate::{
    base::{RevisionId, Weight},
    manifest::{Service, Strategy},
    plan::service::{
        inventory::Inventory,
        revisions::Revisions,
        warming::{FULL_WEIGHT, Warming},
    },
    state::stored::RolloutProgress,
};

/// Capacity is measured in endpoint weights, so one warmed-up instance has [`FULL_WEIGHT`].
#[derive(Clone, Copy)]
pub struct Capacity<'a> {
    pub service: &'a Service,
    pub revisions: &'a Revisions,
    pub inventory: &'a Inventory<'a>,
    pub warming: &'a Warming,
}

impl Capacity<'_> {
    pub(super) fn replicas(&self, id: &RevisionId) -> u32 {
        self.inventory.replicas(self.revisions, id)
    }

    /// The capacity that the revision has now.
    pub(super) fn current(&self, id: &RevisionId) -> u32 {
        self.warming.capacity(self.inventory, id)
    }

    /// The capacity that it needs to take all of its version's traffic.
    pub(super) fn required(&self, id: &RevisionId) -> u32 {
        FULL_WEIGHT * self.inventory.required_to_take_over(self.revisions, id)
    }

    /// How many instances a candidate runs at a step of `weight`. That is all of them, unless
    /// `maxSurge` limits it to as many as the weight needs.
    pub(super) fn replicas_at_step(&self, candidate: &RevisionId, weight: Weight) -> u32 {
        let replicas = self.replicas(candidate);
        let Strategy::Surge {
            max: Some(max_surge),
        } = self.service.strategy
        else {
            return replicas;
        };
        let needed = (replicas * weight.hundredths()).div_ceil(Weight::ALL.hundredths());
        needed.max(max_surge).min(replicas)
    }

    /// The candidate's weight at a step of `weight`. It gets less until it has the instances for the
    /// step, but never less than at the step before. Once the hold has begun, the weight stays.
    pub fn weight_at_step(&self, progress: &RolloutProgress, weight: Weight) -> Weight {
        let candidate = &progress.candidate;
        let for_step = FULL_WEIGHT * self.replicas_at_step(candidate, weight);
        let needed = for_step.min(self.required(candidate)).max(FULL_WEIGHT);
        let capacity = self.current(candidate);
        if capacity >= needed || progress.hold.is_some() {
            return weight;
        }
        let warmed = match self.service.warmup {
            Some(_) => Weight::ratio(capacity, needed).of(weight),
            None => Weight::NONE,
        };
        warmed.max(last_passed_weight(self.service, progress))
    }
}

/// The weight of the last step that the candidate has passed.
pub(super) fn last_passed_weight(service: &Service, progress: &RolloutProgress) -> Weight {
    let steps = service.rollout.iter().flat_map(|rollout| &rollout.steps);
    steps
        .take(progress.step)
        .last()
        .map_or(Weight::NONE, |step| step.weight)
}
