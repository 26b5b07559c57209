//! The last check before a route moves: that Envoy itself can reach the revision.

use super::{Instance, ServicePass};
use crate::{
    base::Timestamp,
    plan::{Action, Condition, Job, pass::Pass},
    xds::FileId,
};

impl<'a> ServicePass<'a> {
    /// Sends a request through Envoy to each pool that no route has named yet.
    pub(super) fn reach_pools(&mut self, pass: &mut Pass<'a>) {
        for (id, pool) in &self.published.clone().revisions {
            let is_wanted = self.size(id) > 0 && self.count(id, Instance::is_ready) > 0;
            let ready = self
                .instances_of(id)
                .iter()
                .filter(|instance| instance.is_ready());
            let mut members = ready.filter_map(|instance| pool.endpoints.get(&instance.id));
            let is_loaded = members.any(|member| pass.is_confirmed(FileId::Clusters, member.since));
            let Some(revision) = self.memory.revisions.get_mut(id).filter(|_| is_wanted) else {
                continue;
            };
            revision.run.reached |= self.routed.contains(id);
            if revision.run.reached || !is_loaded {
                continue;
            }
            let (protocol, health, within) = (
                revision.protocol,
                revision.health.clone(),
                revision.health.start_timeout,
            );
            let job = Job::ProbeViaEnvoy {
                service: self.name.clone(),
                revision: id.clone(),
                protocol,
                health,
            };
            let asked = pass.ask(job, Timestamp::default(), None);
            revision.run.reached = asked.outcome.is_some();
            let what = self.label(id);
            if asked.is_new {
                self.step(
                    pass,
                    Action::Verify,
                    format!("confirm that a request through Envoy reaches {what}"),
                );
            }
            let timed_out = asked.error.is_some()
                && pass.envoy_wait().is_none()
                && pass.has_come(pool.since.timestamp() + within);
            self.wait(Condition::Reach {
                what,
                error: asked.error.map(str::to_owned),
                timed_out,
            });
        }
    }
}
