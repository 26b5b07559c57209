//! Choosing the instances to keep, and starting those that are missing.

use std::{collections::BTreeSet, time::Duration};

use super::{Instance, ServicePass, Want, instances::State};
use crate::{
    base::{InstanceId, RevisionId},
    manifest::{Service, Strategy},
    plan::{Action, Condition, Job, Start, changes::replacement_causes, pass::Pass},
    state::{
        observed::{ContainerRole, ContainerState, Identity},
        status::Role,
        stored::{PreStart, Revision},
    },
    xds::Listener,
};

/// How long an instance may refuse connections, as when it makes its socket anew.
const REFUSAL_GRACE: Duration = Duration::from_secs(1);
/// How long it may answer badly before a fresh one is tried beside it.
const SICKNESS_GRACE: Duration = Duration::from_secs(10);

impl<'a> ServicePass<'a> {
    pub(super) fn start_missing(&mut self, service: &Service, pass: &mut Pass<'a>) {
        for (id, want) in self.wanted.clone() {
            let Some(revision) = self.memory.revisions.get(&id).cloned() else {
                continue;
            };
            let stuck = self.abandon_stuck(&id, &revision, pass);
            let placed = self.keep_instances(&id, &revision, want.size, &stuck, service, pass);
            let unfinished = self.resume_kept(&id, service, pass);
            if revision.pre_start == PreStart::Done {
                let error = self
                    .start(&id, want.size.saturating_sub(placed), service, pass)
                    .or(unfinished);
                let want = Want {
                    size: self.must_be_ready(&id, want.size, pass),
                    ..want
                };
                self.watch_readiness(&id, want, error, service, pass);
            }
        }
    }

    /// A replacement that never comes up is tried afresh. A new revision is left to take its time.
    /// What is given up drains like any other instance: it may have served an earlier controller.
    fn abandon_stuck(
        &mut self,
        id: &RevisionId,
        revision: &Revision,
        pass: &mut Pass<'a>,
    ) -> Vec<InstanceId> {
        let mut stuck = Vec::new();
        if self.count(id, Instance::is_ready) >= revision.run.peak_ready
            || revision.is_adopted()
            || pass.routes_are_unknown()
        {
            return stuck;
        }
        for instance in self.instances_of(id).to_vec() {
            if let (
                State::Starting {
                    finding: Some(finding),
                },
                Some(seen),
            ) = (instance.state, instance.container())
                && instance.is_live()
                && self.member_address(&instance.id).is_none()
                && pass.has_come(seen.since + revision.health.start_timeout.max(SICKNESS_GRACE))
            {
                if !self.memory.draining.contains_key(&instance.id) {
                    self.record_loss(id, seen, format!("never passed: {finding}"), pass.now);
                }
                stuck.push(instance.id);
            }
        }
        stuck
    }

    /// Fills `self.kept`, and gives the number of places that need no new instance.
    fn keep_instances(
        &mut self,
        id: &RevisionId,
        revision: &Revision,
        size: u32,
        stuck: &[InstanceId],
        service: &Service,
        pass: &mut Pass<'a>,
    ) -> u32 {
        let is_recreate = service.strategy == Strategy::Recreate;
        let (mut placed, mut spare) = (Vec::new(), Vec::new());
        for instance in self
            .instances_of(id)
            .iter()
            .filter(|instance| instance.is_live())
        {
            let is_outside = self.member_address(&instance.id).is_none();
            match instance.state {
                _ if stuck.contains(&instance.id) => {}
                State::Ready { .. } => placed.push(((0, is_outside), instance.id.clone())),
                State::Failing { since, refused, .. } if revision.container().is_some() => {
                    let grace = match (is_recreate || revision.run.peak_ready == 0, refused) {
                        (true, _) => revision.health.start_timeout,
                        (false, true) => REFUSAL_GRACE,
                        (false, false) => SICKNESS_GRACE,
                    };
                    if !pass.has_come(since + grace) {
                        placed.push(((2, is_outside), instance.id.clone()));
                    } else if !is_recreate {
                        spare.push(instance.id.clone());
                    }
                }
                _ => placed.push(((1, is_outside), instance.id.clone())),
            }
        }
        placed.sort_by_key(|(rank, _)| *rank);
        placed.truncate(size as usize);
        // A sick instance is better than none, until a fresh one is ready.
        spare.truncate(size.saturating_sub(self.count(id, Instance::is_ready)) as usize);
        let count = u32::try_from(placed.len()).unwrap_or(size);
        self.kept
            .extend(placed.into_iter().map(|(_, id)| id).chain(spare));
        count
    }

    /// Finishes a start that was cut short, and undoes a pause. Gives the error of such a start.
    fn resume_kept(
        &self,
        id: &RevisionId,
        service: &Service,
        pass: &mut Pass<'a>,
    ) -> Option<&'a str> {
        let mut error = None;
        let kept = self
            .instances_of(id)
            .iter()
            .filter(|instance| self.kept.contains(&instance.id));
        for seen in kept.filter_map(Instance::container) {
            if seen.state == ContainerState::Paused
                && pass.ensure(Job::Unpause(seen.id.clone())).is_new
            {
                self.step(
                    pass,
                    Action::Unpause,
                    format!("unpause an instance of {}", self.label(id)),
                );
            }
            if seen.state == ContainerState::Created
                && let Some(job) = self.start_job(id, seen.identity.role, service, pass)
            {
                error = error.or(pass.ensure(job).error);
            }
        }
        error
    }

    /// Gives the error of a start that has failed.
    fn start(
        &self,
        id: &RevisionId,
        missing: u32,
        service: &Service,
        pass: &mut Pass<'a>,
    ) -> Option<&'a str> {
        if missing == 0 || !self.has_backed_off(id, pass) {
            return None;
        }
        let taken: BTreeSet<u32> = self
            .instances_of(id)
            .iter()
            .filter_map(Instance::slot)
            .collect();
        let under_way = pass
            .starts_of(&self.name)
            .into_iter()
            .filter_map(|(revision, job, _)| match job {
                ContainerRole::Instance { slot } if revision == id && !taken.contains(&slot) => {
                    Some(slot)
                }
                _ => None,
            });
        let under_way: Vec<u32> = under_way.collect();
        let free = (0..u32::MAX).filter(|slot| !taken.contains(slot) && !under_way.contains(slot));
        let mut error = None;
        for slot in under_way.iter().copied().chain(free).take(missing as usize) {
            let asked =
                pass.ensure(self.start_job(id, ContainerRole::Instance { slot }, service, pass)?);
            if asked.is_new {
                self.step(pass, Action::Start, self.describe_start(id));
            }
            error = error.or(asked.error);
        }
        error
    }

    /// `None` while something must happen first.
    pub(super) fn start_job(
        &self,
        id: &RevisionId,
        job: ContainerRole,
        service: &Service,
        pass: &Pass<'a>,
    ) -> Option<Job> {
        let revision = self.memory.revisions.get(id)?;
        let has_egress = !revision.egress.is_empty();
        let egress = Listener::Egress {
            service: self.name.clone(),
            version: revision.version.clone(),
        };
        let awaits_dependency =
            self.choice.follows.is_some() && !self.all_instances().any(Instance::is_ready);
        if awaits_dependency
            || self.choice.succeeds.is_some()
            || (has_egress && !pass.is_listening(&egress))
            || (service.strategy == Strategy::Recreate && self.would_run_twice(id, job, pass))
        {
            return None;
        }
        let identity = Identity {
            service: self.name.clone(),
            version: revision.version.clone(),
            revision: id.clone(),
            protocol: revision.protocol,
            role: job,
        };
        let hook = service
            .pre_start
            .clone()
            .filter(|_| job == ContainerRole::PreStart);
        let (container, image_id) = (revision.container()?.clone(), revision.image_id()?.clone());
        Some(Job::Start(Box::new(Start {
            identity,
            container,
            image_id,
            hook,
            has_egress,
        })))
    }

    fn would_run_twice(&self, id: &RevisionId, job: ContainerRole, pass: &Pass<'a>) -> bool {
        let containers = self
            .all_instances()
            .filter_map(Instance::container)
            .chain(self.hooks.iter().copied());
        let present =
            containers.filter(|seen| !matches!(seen.state, ContainerState::Exited { .. }));
        let starts = pass
            .starts_of(&self.name)
            .into_iter()
            .filter(|(.., record)| record.running);
        let planned = pass.plan.jobs.iter().filter_map(|job| match job {
            Job::Start(start) if start.identity.service == self.name => {
                Some((&start.identity.revision, start.identity.role))
            }
            _ => None,
        });
        let mut others = (present.map(|seen| (&seen.identity.revision, seen.identity.role)))
            .chain(planned)
            .chain(starts.map(|(revision, job, _)| (revision, job)));
        others.any(|other| other != (id, job))
    }

    fn describe_start(&self, id: &RevisionId) -> String {
        let revision = self.memory.revisions.get(id);
        let image = revision
            .and_then(Revision::container)
            .map_or("", |container| &container.spec.image);
        let text = format!(
            "start an instance of {} from {image}, and wait until it is healthy",
            self.label(id)
        );
        let mut holders = self
            .memory
            .active_revisions()
            .filter(|other| *other != id)
            .filter_map(|other| self.memory.revisions.get(other));
        let causes = revision.and_then(|new| {
            Some(replacement_causes(
                holders.find(|old| old.version == new.version)?,
                new,
            ))
        });
        match causes.filter(|causes| !causes.is_empty() && self.memory.stable() != Some(id)) {
            Some(causes) => format!("{text}; replacement forced by {}", causes.join(", ")),
            None => text,
        }
    }

    /// Says what a revision that is short of ready instances waits for, or that it has failed.
    fn watch_readiness(
        &mut self,
        id: &RevisionId,
        want: Want,
        error: Option<&str>,
        service: &Service,
        pass: &mut Pass<'a>,
    ) {
        let ready = self.count(id, Instance::is_ready).min(want.size);
        let unready = self
            .instances_of(id)
            .iter()
            .find(|instance| instance.is_live() && instance.finding().is_some())
            .cloned();
        let is_trying = error.is_some() || !self.instances_of(id).is_empty();
        // Time in which Docker does not answer is not held against a container.
        let is_fair = pass.observed.docker_error.is_none() || self.image_of(id).is_none();
        let (what, wanted, within) = (self.label(id), want.size, service.health.start_timeout);
        let is_asked_for = self.memory.is_desired(id);
        let Some(run) = self
            .memory
            .revisions
            .get_mut(id)
            .map(|revision| &mut revision.run)
        else {
            return;
        };
        if ready > run.peak_ready || ready == wanted || !is_fair {
            run.starting_since = None;
        }
        run.peak_ready = run.peak_ready.max(ready).min(wanted);
        if ready == wanted || (want.role == Role::Standby && !is_asked_for) {
            return;
        }
        let crash = run
            .crash
            .as_ref()
            .map(|crash| format!("the last instance {}", crash.description));
        let details: Vec<_> = error
            .into_iter()
            .chain(unready.as_ref().and_then(Instance::finding))
            .chain(crash.as_deref())
            .collect();
        let detail = Some(details.join("; ")).filter(|detail| !detail.is_empty());
        if ready < run.peak_ready {
            return self.wait(Condition::Repairing {
                what,
                ready,
                wanted,
                detail,
            });
        }
        if is_trying && is_fair {
            run.starting_since.get_or_insert(pass.now);
        }
        if let (Some(since), Some(detail)) = (run.starting_since, &detail)
            && pass.has_come(since + within)
            && let Some(output) =
                match unready.filter(|instance| instance.container().is_some() && crash.is_none()) {
                    Some(instance) => self.last_lines(id, &instance.id, pass),
                    None => Some(String::new()),
                }
        {
            return self.give_up(
                id,
                Condition::NeverHealthy {
                    what,
                    within,
                    detail: format!("{detail}{output}"),
                },
                service,
                pass,
            );
        }
        let dependency = self
            .choice
            .follows
            .clone()
            .filter(|_| !is_trying)
            .map(Condition::Dependency);
        let awaited = self
            .choice
            .succeeds
            .clone()
            .map(Condition::Predecessor)
            .or(dependency);
        self.wait(awaited.unwrap_or(Condition::Starting {
            what,
            ready,
            wanted,
            detail,
        }));
    }
}
