//! `warmup`: a new instance's weight rises in steps.

use std::{collections::BTreeMap, time::Duration};

use super::{Instance, ServicePass};
use crate::{
    base::{InstanceId, RevisionId, Timestamp, Weight},
    manifest::Service,
    plan::{Condition, pass::Pass},
};

/// The weight of an instance that has warmed up. A new one begins at 1.
pub const WARM: u32 = 10;

impl<'a> ServicePass<'a> {
    /// Starts the clock of each instance that joins others that already serve.
    pub(super) fn track_warming(&mut self, service: &Service, pass: &mut Pass<'a>) {
        let Some(warmup) = service.warmup.filter(|_| !self.is_pinned()) else {
            return self.memory.warming.clear();
        };
        let has_company = self.routed.iter().any(|id| self.is_able(id, pass));
        let mut warming = BTreeMap::new();
        let mut waits = Vec::new();
        for (id, instances) in self.instances.iter().filter(|(id, _)| self.is_in_play(id)) {
            for instance in instances.iter().filter(|instance| instance.is_ready()) {
                let is_member = self.member_address(&instance.id).is_some();
                let known = self.memory.warming.get(&instance.id).copied();
                let Some(since) = known.or((has_company && !is_member).then_some(pass.now)) else {
                    continue;
                };
                let warmth = warmth(since, warmup, pass.now);
                if warmth < WARM || !is_member {
                    pass.has_come(since + warmup * warmth / (WARM - 1) + Duration::from_millis(1));
                    warming.insert(instance.id.clone(), since);
                    waits.push(Condition::Warming {
                        what: self.label(id),
                    });
                }
            }
        }
        self.memory.warming = warming;
        waits.into_iter().for_each(|wait| self.wait(wait));
    }

    pub(super) fn warmth(&self, id: &InstanceId, now: Timestamp) -> u32 {
        let warmup = self
            .choice
            .definition
            .as_ref()
            .and_then(|service| service.warmup);
        self.memory
            .warming
            .get(id)
            .zip(warmup)
            .map_or(WARM, |(since, warmup)| warmth(*since, warmup, now))
    }

    /// The summed warmth of the instances that serve.
    pub(super) fn capacity(&self, id: &RevisionId, pass: &Pass<'a>) -> u32 {
        self.serving(id, pass)
            .iter()
            .map(|instance| self.warmth(&instance.id, pass.now))
            .sum()
    }

    /// How much of its share a revision can take: all of it, once any of its instances is warm.
    pub(super) fn warmed_share(&self, id: &RevisionId, now: Timestamp) -> Weight {
        let ready = self
            .instances_of(id)
            .iter()
            .filter(|instance| Instance::is_ready(instance));
        let warmest = ready
            .map(|instance| self.warmth(&instance.id, now))
            .max()
            .unwrap_or(WARM);
        Weight::ratio(warmest, WARM)
    }
}

fn warmth(since: Timestamp, warmup: Duration, now: Timestamp) -> u32 {
    let steps = now.since(since).as_millis() * u128::from(WARM - 1) / warmup.as_millis().max(1);
    u32::try_from(steps + 1).map_or(WARM, |steps| steps.min(WARM))
}
