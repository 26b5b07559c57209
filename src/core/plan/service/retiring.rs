//! Draining and stopping the instances that are not kept.

use std::{collections::BTreeMap, time::Duration};

use humantime::format_duration;

use super::{Instance, ServicePass};
use crate::{
    base::{InstanceId, RevisionId},
    manifest::{Container, Protocol, Service},
    plan::{Action, Condition, Job, pass::Pass},
};

impl<'a> ServicePass<'a> {
    pub(super) fn retire_instances(&mut self, pass: &mut Pass<'a>) {
        let mut draining = BTreeMap::new();
        let surplus = self.instances.iter().map(|(id, instances)| {
            (
                id.clone(),
                instances
                    .iter()
                    .filter(|instance| !self.kept.contains(&instance.id))
                    .cloned()
                    .collect::<Vec<_>>(),
            )
        });
        for (id, instances) in surplus
            .filter(|(_, instances)| !instances.is_empty())
            .collect::<Vec<_>>()
        {
            let mut has_begun = false;
            for instance in &instances {
                let is_member = self.member_address(&instance.id).is_some();
                let earlier = self.memory.draining.get(&instance.id).copied();
                if !instance.is_live() && instance.container().is_some() {
                    // An ended instance of a revision in play waits until its crash is on record.
                    if instance.is_stopping || !self.is_in_play(&id) {
                        self.stop(&id, instance, pass);
                    } else {
                        self.wait(Condition::Stopping {
                            what: self.label(&id),
                            error: None,
                        });
                    }
                } else if (instance.container().is_some()
                    || instance.is_stopping
                    || is_member
                    || earlier.is_some())
                    && !self.retire(&id, instance, pass)
                {
                    // The time counts from when Envoy has confirmed that it sends nothing new.
                    let is_routed = self.routed.contains(&id);
                    let earlier = earlier.filter(|_| !(is_routed && is_member));
                    let is_unrouted = self.routes_are_in_force && !is_routed;
                    let gets_nothing_new = is_unrouted || self.has_left_envoy(&instance.id, pass);
                    let since = earlier.or(gets_nothing_new.then_some(pass.now));
                    let leaves_pool = self.clusters.endpoint(&instance.id).is_none();
                    has_begun |= earlier.is_none() && is_member && (is_unrouted || leaves_pool);
                    draining.extend(since.map(|since| (instance.id.clone(), since)));
                }
            }
            if has_begun {
                let timeout = format_duration(self.drain_timeout());
                self.step(
                    pass,
                    Action::Drain,
                    format!(
                        "drain {}: wait up to {timeout} for its requests to end",
                        self.label(&id)
                    ),
                );
            }
        }
        self.memory.draining = draining;

        let present = self
            .all_instances()
            .map(|instance| &instance.id)
            .chain(self.hooks.iter().map(|hook| &hook.id));
        self.memory.stopping = present
            .filter(|id| self.memory.stopping.contains(id))
            .cloned()
            .collect();
        // A start that nothing asks for any more will still bring a container.
        if let Some((id, ..)) = pass
            .starts_of(&self.name)
            .iter()
            .find(|(.., record)| record.running)
            && self.waits.is_empty()
        {
            self.wait(Condition::Starting {
                what: self.label(id),
                ready: self.count(id, Instance::is_ready),
                wanted: self.size(id),
                detail: None,
            });
        }
    }

    /// Stops the instance if Envoy is done with it, and says whether it did.
    fn retire(&mut self, id: &RevisionId, instance: &Instance<'a>, pass: &mut Pass<'a>) -> bool {
        let is_worker = self
            .memory
            .revisions
            .get(id)
            .is_some_and(|revision| revision.protocol == Protocol::None);
        let has_left_envoy = self.has_left_envoy(&instance.id, pass);
        let may_stop = instance.container().is_none() || pass.observed.docker_error.is_none();
        if may_stop && (is_worker || (has_left_envoy && self.is_drained(&instance.id, pass))) {
            if instance.container().is_some() {
                self.stop(id, instance, pass);
            }
            self.forget_server(id, instance);
            return true;
        }
        pass.plan.awaits_drain |= !is_worker;
        let in_flight = pass.in_flight(&instance.id).filter(|count| *count > 0);
        self.wait(Condition::Draining {
            what: self.label(id),
            in_flight,
        });
        false
    }

    /// Envoy has confirmed clusters that lack the instance.
    fn has_left_envoy(&self, instance: &InstanceId, pass: &Pass<'a>) -> bool {
        self.published.endpoint(instance).is_none()
            && self.clusters.endpoint(instance).is_none()
            && !pass.routes_are_unknown()
            && self.clusters_confirmed
            && pass.envoy_wait().is_none()
    }

    /// Nothing is in flight on the instance, or its time is up.
    pub(super) fn is_drained(&self, instance: &InstanceId, pass: &mut Pass<'a>) -> bool {
        let Some(since) = self.memory.draining.get(instance) else {
            return false;
        };
        pass.in_flight(instance) == Some(0) || pass.has_come(*since + self.drain_timeout())
    }

    fn stop(&mut self, id: &RevisionId, instance: &Instance<'a>, pass: &mut Pass<'a>) {
        let what = self.label(id);
        self.memory.stopping.insert(instance.id.clone());
        let asked = pass.ensure(Job::Remove {
            instance: instance.id.clone(),
            stop_timeout: self.stop_timeout(id),
        });
        if asked.is_new {
            let verb = if instance.has_exited() {
                "remove an ended"
            } else {
                "stop and remove an"
            };
            self.step(pass, Action::Stop, format!("{verb} instance of {what}"));
        }
        self.wait(Condition::Stopping {
            what,
            error: asked.error.map(str::to_owned),
        });
    }

    fn drain_timeout(&self) -> Duration {
        self.choice
            .definition
            .as_ref()
            .map_or(Service::DRAIN_TIMEOUT, |service| service.drain_timeout)
    }

    pub(super) fn stop_timeout(&self, id: &RevisionId) -> Duration {
        let container = self
            .memory
            .revisions
            .get(id)
            .and_then(|revision| revision.container());
        container.map_or(Container::STOP_TIMEOUT, |container| container.stop_timeout)
    }
}
