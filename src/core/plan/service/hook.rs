//! `hooks.preStart`. Its container outlives the controller, and its result is stored before the
//! container is removed, so a restart neither repeats it nor loses how it ended.

use humantime::format_duration;

use super::{ServicePass, crashes::exit_account};
use crate::{
    base::RevisionId,
    manifest::{Hook, Service},
    plan::{Action, Condition, Job, pass::Pass},
    state::{
        observed::{ContainerRole, ContainerState, FleetHook, HookClaim, ObservedContainer},
        stored::PreStart,
    },
};

impl<'a> ServicePass<'a> {
    pub(super) fn run_hooks(&mut self, service: &Service, pass: &mut Pass<'a>) {
        for seen in self.hooks.clone() {
            if !self.memory.stopping.contains(&seen.id) {
                self.watch_hook(seen, service, pass);
            }
        }
        let mut is_first = true;
        for id in self
            .wanted
            .keys()
            .filter(|id| self.size(id) > 0)
            .cloned()
            .collect::<Vec<_>>()
        {
            if !self.is_our_turn(&id, service, pass) {
                continue;
            }
            match self
                .memory
                .revisions
                .get(&id)
                .map(|revision| revision.pre_start.clone())
            {
                Some(PreStart::Failed(account)) => {
                    self.give_up(
                        &id,
                        Condition::HookFailed {
                            what: self.label(&id),
                            account,
                        },
                        service,
                        pass,
                    );
                }
                Some(PreStart::Due) if service.pre_start.is_none() => {
                    self.set_pre_start(&id, PreStart::Done)
                }
                Some(PreStart::Due) => {
                    if self.may_start_hook(&id, pass) && std::mem::take(&mut is_first) {
                        self.start_hook(&id, service, pass);
                    }
                    self.wait(Condition::Hook {
                        what: self.label(&id),
                    });
                }
                Some(PreStart::Done) | None => {}
            }
        }
    }

    /// False while a hook with `scope: fleet` is left to another host. That host's result becomes ours.
    fn is_our_turn(&mut self, id: &RevisionId, service: &Service, pass: &Pass<'a>) -> bool {
        let is_due = self
            .memory
            .revisions
            .get(id)
            .is_some_and(|revision| revision.pre_start == PreStart::Due);
        let is_shared = is_due
            && service
                .pre_start
                .as_ref()
                .is_some_and(|hook| hook.is_for_fleet);
        let has_begun = self
            .hooks
            .iter()
            .any(|hook| hook.identity.revision == *id && hook.state != ContainerState::Created);
        let Some(turns) = pass
            .observed
            .hook_claims
            .as_ref()
            .filter(|_| is_shared && !has_begun)
        else {
            return true;
        };
        let host = match turns.get(id) {
            Some(HookClaim::Ours) => return true,
            Some(HookClaim::Ended(result)) => {
                self.set_pre_start(
                    id,
                    result
                        .clone()
                        .map_or_else(PreStart::Failed, |()| PreStart::Done),
                );
                return true;
            }
            Some(HookClaim::Theirs(host)) => Some(host.clone()),
            None => None,
        };
        self.wait(Condition::FleetHook {
            what: self.label(id),
            host,
        });
        false
    }

    /// Tells the fleet which hooks this host needs or is running, and how the others ended.
    fn list_fleet_hooks(&self, pass: &mut Pass<'a>) {
        let hook = self
            .choice
            .definition
            .as_ref()
            .and_then(|service| service.pre_start.as_ref());
        if !hook.is_some_and(|hook| hook.is_for_fleet) {
            return;
        }
        pass.plan
            .fleet_hooks
            .extend(self.memory.revisions.iter().filter_map(|(id, revision)| {
                let is_running = self.hooks.iter().any(|hook| hook.identity.revision == *id);
                let result = match &revision.pre_start {
                    PreStart::Due if self.size(id) > 0 || is_running => None,
                    PreStart::Due => return None,
                    PreStart::Done => Some(Ok(())),
                    PreStart::Failed(account) => Some(Err(account.clone())),
                };
                let (service, version, image_id) = (
                    self.name.clone(),
                    revision.version.clone(),
                    revision.image_id()?.clone(),
                );
                Some(FleetHook {
                    service,
                    version,
                    revision: id.clone(),
                    image_id,
                    result,
                })
            }));
    }

    /// One hook runs at a time, as two migrations at once could each undo the other.
    fn may_start_hook(&self, id: &RevisionId, pass: &Pass<'a>) -> bool {
        let is_own = |hook: &&ObservedContainer| {
            hook.identity.revision == *id
                && hook.state == ContainerState::Created
                && !self.memory.stopping.contains(&hook.id)
        };
        let starts = pass.starts_of(&self.name);
        self.hooks.iter().all(is_own)
            && !starts.iter().any(|(other, job, record)| {
                *other != id && *job == ContainerRole::PreStart && record.running
            })
    }

    fn start_hook(&mut self, id: &RevisionId, service: &Service, pass: &mut Pass<'a>) {
        let Some(job) = self.start_job(id, ContainerRole::PreStart, service, pass) else {
            return;
        };
        let asked = pass.ensure(job);
        if asked.is_new {
            self.step(
                pass,
                Action::Hook,
                format!("run the preStart hook of {}", self.label(id)),
            );
        }
        // Docker refused to start it, so trying again runs nothing twice.
        let Some((error, revision)) = asked.error.zip(self.memory.revisions.get_mut(id)) else {
            return;
        };
        let since = *revision.run.starting_since.get_or_insert(pass.now);
        if pass.observed.docker_error.is_none()
            && pass.has_come(since + service.health.start_timeout)
        {
            self.give_up(
                id,
                Condition::HookFailed {
                    what: self.label(id),
                    account: format!("cannot start: {error}"),
                },
                service,
                pass,
            );
        } else {
            self.wait(Condition::Starting {
                what: format!("the preStart hook of {}", self.label(id)),
                ready: 0,
                wanted: 1,
                detail: Some(error.to_owned()),
            });
        }
    }

    /// A hook whose revision is no longer asked for still runs to its end, as half a migration is
    /// worse than a whole one.
    fn watch_hook(&mut self, seen: &'a ObservedContainer, service: &Service, pass: &mut Pass<'a>) {
        let id = &seen.identity.revision;
        let timeout = service
            .pre_start
            .as_ref()
            .map_or(Hook::TIMEOUT, |hook| hook.timeout);
        let is_due = self
            .memory
            .revisions
            .get(id)
            .is_some_and(|revision| revision.pre_start == PreStart::Due);
        let starts = pass.starts_of(&self.name);
        let is_starting = starts.iter().any(|(other, job, record)| {
            (*other, *job) == (id, ContainerRole::PreStart) && record.running
        });
        let failure = match seen.state {
            ContainerState::Created
                if is_due && self.size(id) > 0 && service.pre_start.is_some() =>
            {
                return;
            }
            ContainerState::Created if is_starting => {
                return self.wait(Condition::Hook {
                    what: self.label(id),
                });
            }
            ContainerState::Created => return self.memory.stopping.extend([seen.id.clone()]),
            ContainerState::Exited { code: 0, .. } => None,
            ContainerState::Exited {
                code,
                out_of_memory,
            } => Some(exit_account(code, out_of_memory)),
            _ if pass.has_come(seen.since + timeout) => {
                Some(format!("timed out after {}", format_duration(timeout)))
            }
            _ => {
                return self.wait(Condition::Hook {
                    what: self.label(id),
                });
            }
        };
        let result = match failure {
            None => PreStart::Done,
            Some(failure) => match self.last_lines(id, &seen.id, pass) {
                Some(output) => PreStart::Failed(failure + &output),
                None => {
                    return self.wait(Condition::Hook {
                        what: self.label(id),
                    });
                }
            },
        };
        self.set_pre_start(id, result);
        self.memory.stopping.insert(seen.id.clone());
    }

    fn set_pre_start(&mut self, id: &RevisionId, result: PreStart) {
        if let Some(revision) = self.memory.revisions.get_mut(id) {
            revision.pre_start = result;
            revision.run.starting_since = None;
        }
    }

    /// A changed hook deserves another try.
    pub(super) fn retry_failed_hooks(&mut self) {
        for (id, revision) in &mut self.memory.revisions {
            if matches!(revision.pre_start, PreStart::Failed(_)) {
                revision.pre_start = PreStart::Due;
                self.memory
                    .failure
                    .take_if(|failure| failure.desired.revision.as_ref() == Some(id));
            }
        }
    }

    pub(super) fn retire_hooks(&mut self, pass: &mut Pass<'a>) {
        self.list_fleet_hooks(pass);
        for seen in self.hooks.clone() {
            if self.choice.is_leaving {
                self.memory.stopping.insert(seen.id.clone());
            }
            if self.memory.stopping.contains(&seen.id) {
                let stop_timeout = self.stop_timeout(&seen.identity.revision);
                let asked = pass.ensure(Job::Remove {
                    instance: seen.id.clone(),
                    stop_timeout,
                });
                let what = format!(
                    "the preStart hook of {}",
                    self.label(&seen.identity.revision)
                );
                self.wait(Condition::Stopping {
                    what,
                    error: asked.error.map(str::to_owned),
                });
            }
        }
    }
}
