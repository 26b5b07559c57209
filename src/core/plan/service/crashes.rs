//! Containers that ended by themselves: their account, and how long to wait before the next try.

use std::time::Duration;

use super::{Instance, ServicePass, instances::State};
use crate::{
    base::{InstanceId, RevisionId, Timestamp, exponential_backoff},
    manifest::Service,
    plan::{Job, NoticeKind, last_words::last_words, pass::Pass},
    state::{
        observed::{JobOutput, ObservedContainer},
        stored::Crash,
    },
};

const FIRST_BACKOFF: Duration = Duration::from_millis(500);
const LONGEST_BACKOFF: Duration = Duration::from_secs(30);
/// An instance that ran this long was not in a crash loop.
const STEADY_AFTER: Duration = Duration::from_secs(30);
/// After this many losses in a row, nothing waits for the service to come up.
const HOPELESS_STREAK: u32 = 4;

pub(super) fn exit_account(code: i64, out_of_memory: bool) -> String {
    format!(
        "exited with code {code}{}",
        if out_of_memory { ", out of memory" } else { "" }
    )
}

impl<'a> ServicePass<'a> {
    /// Records each ended instance once, with its last words, and marks it for removal.
    pub(super) fn note_crashes(&mut self, service: &Service, pass: &mut Pass<'a>) {
        let mut ended = Vec::new();
        for (id, instances) in &self.instances {
            for instance in instances.iter().filter(|instance| !instance.is_stopping) {
                if let (
                    State::Exited {
                        code,
                        out_of_memory,
                    },
                    Some(seen),
                ) = (instance.state, instance.container())
                    && self.is_in_play(id)
                {
                    ended.push((id.clone(), seen, exit_account(code, out_of_memory)));
                }
            }
        }
        for (id, seen, exit) in ended {
            let Some(output) = self.last_lines(&id, &seen.id, pass) else {
                continue;
            };
            let account = exit + &output;
            self.notice(
                pass,
                NoticeKind::Crashed,
                Some(&id),
                format!("an instance of {} {account}", self.label(&id)),
            );
            self.count_restart(&id, service);
            self.record_loss(&id, seen, account, pass.now);
            self.memory.stopping.insert(seen.id.clone());
            let instances = self.instances.get_mut(&id).into_iter().flatten();
            instances
                .filter(|instance| instance.id == seen.id)
                .for_each(|lost| lost.is_stopping = true);
        }
    }

    pub(super) fn record_loss(
        &mut self,
        id: &RevisionId,
        seen: &ObservedContainer,
        account: String,
        now: Timestamp,
    ) {
        let Some(revision) = self.memory.revisions.get_mut(id) else {
            return;
        };
        let streak = match &revision.run.crash {
            Some(_) if now.since(seen.since) > STEADY_AFTER => 1,
            // Replicas that fall together, as in a reboot, are one loss.
            Some(last) if seen.since < last.at => last.streak,
            Some(last) => last.streak.saturating_add(1),
            None => 1,
        };
        revision.run.crash = Some(Crash {
            instance: seen.id.clone(),
            at: now,
            streak,
            description: account,
        });
    }

    /// A container's last log lines, as the end of a sentence. `None` while they are being read.
    pub(super) fn last_lines(
        &self,
        id: &RevisionId,
        instance: &InstanceId,
        pass: &mut Pass<'a>,
    ) -> Option<String> {
        let asked = pass.ask(Job::ReadLog(instance.clone()), Timestamp::default(), None);
        let lines = match (asked.outcome, asked.error) {
            (Some(JobOutput::Lines(lines)), _) if !lines.is_empty() => lines,
            (None, None) => return None,
            _ => return Some(String::new()),
        };
        // Without its record, the revision's secrets are not known, and so cannot be taken out.
        let container = self
            .memory
            .revisions
            .get(id)
            .and_then(|revision| revision.container());
        Some(
            container
                .map(|container| last_words(lines, container))
                .unwrap_or_default(),
        )
    }

    /// Whether a crash loop's pause is over. The first loss is made good at once.
    pub(super) fn has_backed_off(&self, id: &RevisionId, pass: &mut Pass<'a>) -> bool {
        // The streak is not known until each ended instance has been recorded.
        if self.count(id, |instance| {
            instance.has_exited() && !instance.is_stopping
        }) > 0
        {
            return false;
        }
        let Some(crash) = self
            .memory
            .revisions
            .get(id)
            .and_then(|revision| revision.run.crash.as_ref())
        else {
            return true;
        };
        let Some(doublings) = crash.streak.checked_sub(2) else {
            return true;
        };
        let pause = exponential_backoff(FIRST_BACKOFF, doublings, LONGEST_BACKOFF);
        // A container's id is as good as a random number, and keeps the planner pure.
        let jitter = crash.instance.as_str().bytes().map(u32::from).sum::<u32>() % 32;
        pass.has_come(crash.at + pause * (96 + jitter) / 128)
    }

    /// Whether the default has been failing for longer than a start may take.
    pub(super) fn has_been_down_long(&self, pass: &Pass<'a>) -> bool {
        let Some((id, revision)) = self
            .memory
            .stable()
            .and_then(|id| self.memory.revisions.get_key_value(id))
        else {
            return false;
        };
        let is_overdue = |instance: &Instance<'a>| {
            let since = match instance.state {
                State::Failing { since, .. } => Some(since),
                State::Starting { .. } => instance.container().map(|seen| seen.since),
                State::Unknown | State::Ready { .. } | State::Exited { .. } => None,
            };
            since.is_some_and(|since| pass.now.since(since) > revision.health.start_timeout)
        };
        revision
            .run
            .crash
            .as_ref()
            .is_some_and(|crash| crash.streak >= HOPELESS_STREAK)
            || self.count(id, is_overdue) > 0
    }
}
