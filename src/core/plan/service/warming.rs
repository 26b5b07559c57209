//! Stage: with `warmup`, raises the weight of a new instance in steps from 1 to [`FULL_WEIGHT`].

use std::{collections::BTreeMap, time::Duration};

use super::{
    input::ServiceInput, inventory::Inventory, release::ReleaseRecord, revisions::Revisions,
};
use crate::{
    base::{InstanceId, RevisionId, Timestamp, Weight},
    plan::{Condition, effects::ServiceEffects},
};

/// The endpoint weight of an instance that is not warming up.
pub const FULL_WEIGHT: u32 = 10;

pub struct Warming {
    /// When each instance that is warming up began to.
    pub since: BTreeMap<InstanceId, Timestamp>,
    warmup: Option<Duration>,
    now: Timestamp,
}

impl Warming {
    /// The instance's weight among the endpoints of its cluster.
    pub fn endpoint_weight(&self, instance: &InstanceId) -> u32 {
        match (self.since.get(instance), self.warmup) {
            (Some(since), Some(warmup)) => weight_after(self.now.since(*since), warmup),
            _ => FULL_WEIGHT,
        }
    }

    /// How much traffic a revision can take: the sum of the weights of its instances that can serve.
    pub fn capacity(&self, inventory: &Inventory<'_>, id: &RevisionId) -> u32 {
        let serving = inventory
            .of(id)
            .iter()
            .filter(|instance| instance.can_serve);
        serving
            .map(|instance| self.endpoint_weight(&instance.id))
            .sum()
    }

    /// The part of its version's weight that a revision can take. It is 100% as soon as any of its
    /// instances has warmed up.
    pub fn warmed_fraction(&self, inventory: &Inventory<'_>, id: &RevisionId) -> Weight {
        let ready = inventory
            .of(id)
            .iter()
            .filter(|instance| instance.is_ready());
        let warmest = ready
            .map(|instance| self.endpoint_weight(&instance.id))
            .max();
        Weight::ratio(warmest.unwrap_or(FULL_WEIGHT), FULL_WEIGHT)
    }
}

/// Starts the warm-up of each instance that joins others which already serve. A first deploy has
/// nothing else to send traffic to, and a rollback must be quick, so neither warms up.
pub fn track_warming(
    input: &ServiceInput<'_>,
    revisions: &Revisions,
    release: &ReleaseRecord,
    inventory: &Inventory<'_>,
    stored: BTreeMap<InstanceId, Timestamp>,
    effects: &mut ServiceEffects<'_, '_>,
) -> Warming {
    let now = input.host.now;
    let warmup = input.definition().and_then(|service| service.warmup);
    if input.active().is_none() {
        return Warming {
            since: stored,
            warmup,
            now,
        };
    }
    let mut warming = Warming {
        since: BTreeMap::new(),
        warmup,
        now,
    };
    let Some(warmup) = warmup.filter(|_| !release.is_rolled_back(input)) else {
        return warming;
    };
    let others_serve = input
        .published
        .routed
        .iter()
        .any(|id| inventory.can_serve(id));
    for id in &release.revisions_in_use(input, revisions) {
        for instance in inventory
            .of(id)
            .iter()
            .filter(|instance| instance.is_ready())
        {
            let is_in_envoy = input.published.has_endpoint(&instance.id);
            let since = match stored.get(&instance.id) {
                Some(since) => *since,
                None if others_serve && !is_in_envoy => now,
                None => continue,
            };
            let weight = weight_after(now.since(since), warmup);
            if weight < FULL_WEIGHT || !is_in_envoy {
                // The extra millisecond makes up for the rounding in the division.
                let next_step =
                    since + warmup * weight / (FULL_WEIGHT - 1) + Duration::from_millis(1);
                effects.wait_until(next_step);
                warming.since.insert(instance.id.clone(), since);
                effects.report(Condition::Warming {
                    subject: revisions.label(id),
                });
            }
        }
    }
    warming
}

fn weight_after(elapsed: Duration, warmup: Duration) -> u32 {
    let steps = elapsed.as_millis() * u128::from(FULL_WEIGHT - 1) / warmup.as_millis().max(1);
    u32::try_from(steps + 1).map_or(FULL_WEIGHT, |weight| weight.min(FULL_WEIGHT))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::service::testing::*;

    const WARMUP: &str = "warmup: 9s";

    /// The next pass begins the warm-up of a second instance.
    fn scaling_up() -> (TestHost, InstanceId) {
        let mut host = serving(WARMUP);
        host.edit(&manifest("v1", 2, WARMUP));
        run_until(&mut host, |next| !next.warming.since.is_empty());
        let instance = host.containers_of("v1").remove(1);
        (host, instance)
    }

    fn warms_up(mut host: TestHost) -> bool {
        converge(&mut host)
            .iter()
            .any(|pass| !pass.warming.since.is_empty())
    }

    #[test]
    fn an_instance_that_joins_others_begins_at_the_lowest_weight() {
        let (host, instance) = scaling_up();
        let next = next_pass(&host);
        assert_eq!(next.warming.endpoint_weight(&instance), 1);
        assert_eq!(next.warming.since, [(instance, host.model.now)].into());
        assert_eq!(
            next.effects.conditions,
            [Condition::Warming {
                subject: "v1".to_owned()
            }]
        );
    }

    #[test]
    fn the_weight_rises_evenly_with_a_wake_up_for_each_step() {
        let (mut host, instance) = scaling_up();
        host.run_pass();
        host.advance_time(seconds(4));
        let next = next_pass(&host);
        assert_eq!(next.warming.endpoint_weight(&instance), 5);
        assert_eq!(
            next.effects.wake_at,
            Some(host.model.now + Duration::from_millis(1001))
        );
    }

    #[test]
    fn the_warm_up_ends_at_the_full_weight() {
        let (mut host, instance) = scaling_up();
        host.run_pass();
        host.advance_time(seconds(9));
        let next = next_pass(&host);
        assert_eq!(next.warming.endpoint_weight(&instance), FULL_WEIGHT);
        assert_eq!(next.warming.since, BTreeMap::new());
    }

    #[test]
    fn a_release_warms_up_but_a_first_deploy_and_a_rollback_do_not() {
        assert!(warms_up(releasing(1, WARMUP)));
        assert!(!warms_up(TestHost::new(&manifest("v1", 2, WARMUP))));
        assert!(!warms_up(pinned(WARMUP)));
    }
}
