//! Walks a new default through the steps of `rollout`, and turns it back if it is worse.

use std::{collections::BTreeMap, time::Duration};

use humantime::format_duration;

use super::{Instance, ServicePass, warming::WARM};
use crate::{
    analysis::{Counts, Evidence, Verdict, crashes, judge},
    base::{RevisionId, Timestamp, Weight},
    manifest::{Analysis, Protocol, Rollout, Service, Step, Strategy},
    plan::{Action, CheckSubject, Condition, Job, NoticeKind, Ruling, pass::Pass, rule},
    state::{
        observed::JobOutput,
        status::{Role, RolloutState, RolloutStatus},
        stored::{Failure, Hold, RolloutProgress},
    },
};

const JUDGE_EVERY: Duration = Duration::from_millis(250);
const COUNT_MIRRORS_EVERY: Duration = Duration::from_secs(1);
/// Above this weight, the serving revision has too little traffic in the step to compare with.
const LOPSIDED: Weight = Weight::from_hundredths(9_000);

impl<'a> ServicePass<'a> {
    /// The weight of the step that `incoming` is at, or `None` if it may take over.
    pub(super) fn rollout_step(
        &mut self,
        incoming: Option<&RevisionId>,
        service: &Service,
        pass: &mut Pass<'a>,
    ) -> Option<Weight> {
        let memory = &self.memory;
        let is_return = self.is_pinned()
            || memory
                .standby
                .as_ref()
                .is_some_and(|standby| Some(&standby.revision) == incoming);
        let replaces = memory
            .stable()
            .is_some_and(|stable| Some(stable) != incoming);
        let steps = service
            .rollout
            .as_ref()
            .map(|rollout| rollout.steps.as_slice())
            .unwrap_or_default();
        let has_steps = !steps.is_empty() && service.protocol != Protocol::None;
        let Some(candidate) = incoming.filter(|_| has_steps && replaces && !is_return) else {
            self.memory.rollout = None;
            return None;
        };
        if self
            .memory
            .rollout
            .as_ref()
            .is_none_or(|progress| progress.candidate != *candidate)
        {
            self.memory.rollout = Some(RolloutProgress::new(candidate.clone()));
            let weights: Vec<_> = steps.iter().map(|step| step.weight.to_string()).collect();
            let message = format!("rolling out {candidate} by way of {}", weights.join(", "));
            self.notice(pass, NoticeKind::RolloutStarted, Some(candidate), message);
        }
        steps
            .get(self.memory.rollout.as_ref()?.step)
            .map(|step| step.weight)
    }

    /// How many instances the candidate needs for `weight`, where `maxSurge` limits them.
    pub(super) fn step_size(
        &self,
        candidate: &RevisionId,
        weight: Weight,
        service: &Service,
    ) -> u32 {
        let replicas = self.replicas(candidate);
        match service.strategy {
            Strategy::Surge { max: Some(max) } => (replicas * weight.hundredths())
                .div_ceil(Weight::ALL.hundredths())
                .max(max)
                .min(replicas),
            _ => replicas,
        }
    }

    /// The step's weight once the candidate has the instances for it, and less until then.
    pub(super) fn step_share(
        &self,
        candidate: &RevisionId,
        weight: Weight,
        service: &Service,
        pass: &Pass<'a>,
    ) -> Weight {
        let needed = WARM
            * self
                .step_size(candidate, weight, service)
                .min(self.enough(candidate, pass))
                .max(1);
        let capacity = self.capacity(candidate, pass);
        if capacity >= needed
            || self
                .memory
                .rollout
                .as_ref()
                .is_some_and(|progress| progress.hold.is_some())
        {
            return weight;
        }
        let warmed = service
            .warmup
            .map_or(Weight::NONE, |_| Weight::ratio(capacity, needed).of(weight));
        warmed.max(self.last_step_weight(service))
    }

    /// The weight of the last step that the candidate has passed.
    pub(super) fn last_step_weight(&self, service: &Service) -> Weight {
        let passed = self
            .memory
            .rollout
            .as_ref()
            .map_or(0, |progress| progress.step);
        let steps = service
            .rollout
            .iter()
            .flat_map(|rollout| rollout.steps.iter().take(passed));
        steps.last().map_or(Weight::NONE, |step| step.weight)
    }

    /// A crash counts against a candidate that has had traffic, unless all fell together.
    pub(super) fn count_restart(&mut self, id: &RevisionId, service: &Service) {
        let has_had_traffic =
            self.routed.contains(id) || self.last_step_weight(service) > Weight::NONE;
        let stable_runs = self
            .memory
            .stable()
            .is_some_and(|stable| self.count(stable, Instance::is_ready) > 0);
        if let Some(progress) = self
            .memory
            .rollout
            .as_mut()
            .filter(|progress| progress.candidate == *id)
            && (has_had_traffic || progress.hold.is_some())
            && stable_runs
        {
            progress.restarts += 1;
        }
    }

    /// A release that has failed is turned back and remembered, if it is a rollout or keeps the old
    /// revision from running. Otherwise it harms nothing, and is left to heal.
    pub(super) fn give_up(
        &mut self,
        id: &RevisionId,
        reason: Condition,
        service: &Service,
        pass: &mut Pass<'a>,
    ) {
        let is_candidate = self
            .wanted
            .get(id)
            .is_some_and(|want| want.role == Role::Candidate);
        let is_asked = self
            .memory
            .desired_default()
            .is_some_and(|ask| ask.revision.as_ref() == Some(id));
        let must_turn_back = service.rollout.is_some() || service.strategy == Strategy::Recreate;
        if is_candidate && is_asked && must_turn_back && self.memory.pin.is_none() {
            self.turn_back(id, &reason.to_string(), pass);
        } else {
            self.wait(reason);
        }
    }

    fn turn_back(&mut self, id: &RevisionId, cause: &str, pass: &mut Pass<'a>) {
        let Some(ask) = self.memory.desired_default().cloned() else {
            return;
        };
        let message = format!("{id} was turned back: {cause}");
        self.notice(pass, NoticeKind::RolloutFailed, Some(id), message.clone());
        self.wait(Condition::TakingOver {
            what: self
                .memory
                .stable()
                .map(|id| self.label(id))
                .unwrap_or_default(),
        });
        self.memory.failure = Some(Failure {
            desired: ask,
            message,
        });
        self.memory.rollout = None;
    }

    pub(super) fn read_counts(&mut self, service: &Service, pass: &mut Pass<'a>) {
        let is_judged = service
            .rollout
            .as_ref()
            .is_some_and(|rollout| rollout.analysis.is_some());
        let hold = self
            .memory
            .rollout
            .as_ref()
            .filter(|_| is_judged)
            .and_then(|progress| progress.hold.as_ref());
        let (since, every) = match hold {
            Some(hold) => (hold.since, JUDGE_EVERY),
            None if self.traffic.mirrors.is_empty() => return,
            None => (Timestamp::default(), COUNT_MIRRORS_EVERY),
        };
        let job = Job::ReadStats {
            service: self.name.clone(),
            revisions: self.wanted.keys().cloned().collect(),
        };
        if let Some(JobOutput::Counts(counts)) = pass.ask(job, since, Some(every)).outcome {
            self.counts = Some(counts);
        }
    }

    pub(super) fn judge_rollout(&mut self, service: &Service, pass: &mut Pass<'a>) {
        let (Some(rollout), Some(mut progress)) = (&service.rollout, self.memory.rollout.clone())
        else {
            return;
        };
        let Some(step) = rollout.steps.get(progress.step) else {
            return;
        };
        let (id, number, steps) = (
            progress.candidate.clone(),
            progress.step + 1,
            rollout.steps.len(),
        );
        let what = self.label(&id);
        let has_weight = self.is_able(&id, pass)
            && self.step_share(&id, step.weight, service, pass) == step.weight;
        if progress.hold.is_none() && has_weight && self.routes_are_in_force {
            progress.hold = Some(Hold::new(pass.now));
            self.counts = None;
            self.step(pass, Action::Hold, describe(step, number, rollout, &what));
        }
        let weighed = match &rollout.analysis {
            Some(analysis) => Some(self.weigh(analysis, &mut progress, step, service, pass)),
            None => crashes(progress.restarts),
        };
        let verdict = match weighed {
            None | Some(Verdict::Pass(_))
                if progress.hold.is_some() && !self.is_able(&id, pass) =>
            {
                Some(Verdict::TooLittleData(
                    "it has no ready instance".to_owned(),
                ))
            }
            verdict => verdict,
        };
        let (state, wait) = match rule(
            &progress,
            step,
            rollout.deadline,
            verdict.as_ref(),
            pass.now,
        ) {
            Ruling::TurnBack(cause) => {
                return self.turn_back(&id, &format!("at step {number} of {steps}, {cause}"), pass);
            }
            Ruling::Advance(numbers) => {
                self.notice(
                    pass,
                    NoticeKind::StepPassed,
                    Some(&id),
                    format!("{id} passed step {number} of {steps}{numbers}"),
                );
                progress.advance();
                (RolloutState::Holding, Condition::TakingOver { what })
            }
            Ruling::AwaitApproval => {
                let wait = Condition::Approval {
                    what,
                    step: number,
                    steps,
                };
                if let Some(hold) = progress.hold.as_mut().filter(|hold| !hold.awaits_approval) {
                    hold.awaits_approval = true;
                    self.notice(
                        pass,
                        NoticeKind::ApprovalAwaited,
                        Some(&id),
                        wait.to_string(),
                    );
                }
                (RolloutState::AwaitingApproval, wait)
            }
            Ruling::Paused => (
                RolloutState::Paused,
                Condition::Paused {
                    what,
                    step: number,
                    steps,
                },
            ),
            Ruling::Hold { detail, until } => {
                until.into_iter().for_each(|until| _ = pass.has_come(until));
                let state = if progress.hold.is_some() {
                    RolloutState::Holding
                } else {
                    RolloutState::Starting
                };
                (
                    state,
                    Condition::Step {
                        what,
                        step: number,
                        steps,
                        detail,
                    },
                )
            }
        };
        let (verdict, message) = match verdict {
            Some(Verdict::Pass(numbers)) => (Some("pass"), numbers),
            Some(Verdict::Fail(numbers)) => (Some("fail"), numbers),
            Some(Verdict::TooLittleData(missing)) => (Some("tooLittleData"), missing),
            None => (None, wait.to_string()),
        };
        let verdict = verdict.map(str::to_owned);
        self.rollout = Some(RolloutStatus {
            revision: Some(id),
            step: number,
            steps,
            state,
            verdict,
            message,
        });
        self.memory.rollout = Some(progress);
        self.wait(wait);
    }

    fn weigh(
        &self,
        analysis: &Analysis,
        progress: &mut RolloutProgress,
        step: &Step,
        service: &Service,
        pass: &mut Pass<'a>,
    ) -> Verdict {
        let mut checks = BTreeMap::new();
        let (mut candidate, mut serving) = (Counts::default(), Counts::default());
        if let (Some(hold), Some(stable)) = (&mut progress.hold, self.memory.stable()) {
            for (tally, id) in [
                (&mut hold.candidate, &progress.candidate),
                (&mut hold.serving, stable),
            ] {
                self.counts
                    .and_then(|counts| counts.get(id))
                    .into_iter()
                    .for_each(|reading| tally.take(reading));
            }
            (candidate, serving) = (hold.candidate.sum.clone(), hold.serving.sum.clone());
            if step.weight > LOPSIDED {
                serving = serving.plus(&progress.serving_before);
            }
            for check in &analysis.checks {
                let subject = CheckSubject {
                    service: self.name.clone(),
                    version: service.default.clone(),
                    revision: progress.candidate.clone(),
                    serving: stable.clone(),
                    step: progress.step + 1,
                    weight: step.weight,
                };
                let job = Job::Check(Box::new(check.clone()), Box::new(subject));
                if let Some(JobOutput::Check(result)) =
                    pass.ask(job, hold.since, Some(check.interval)).outcome
                {
                    checks.insert(check.name.clone(), result.clone());
                }
            }
        }
        match judge(
            analysis,
            &Evidence {
                candidate,
                serving,
                restarts: progress.restarts,
                checks: &checks,
            },
        ) {
            Verdict::Pass(_) if self.counts.is_none() => {
                Verdict::TooLittleData("Envoy's counters have not been read".to_owned())
            }
            verdict => verdict,
        }
    }
}

fn describe(step: &Step, number: usize, rollout: &Rollout, what: &str) -> String {
    let (steps, hold) = (rollout.steps.len(), format_duration(step.hold));
    let mut text = format!(
        "step {number} of {steps}: hold {what} at {} for {hold}",
        step.weight
    );
    if let Some(analysis) = &rollout.analysis {
        text += &format!(", judge it on at least {} requests", analysis.min_requests);
    }
    if step.approve {
        text += ", and wait for approval";
    }
    text
}
