//! What becomes of a step.

use std::time::Duration;

use humantime::format_duration;

use crate::{
    analysis::{Counts, Verdict},
    base::{RevisionId, Timestamp},
    manifest::Step,
    state::stored::{Hold, RolloutProgress, Tally},
};

#[derive(Debug, PartialEq)]
pub enum Ruling {
    TurnBack(String),
    /// With the verdict's numbers, as the end of a sentence.
    Advance(String),
    AwaitApproval,
    Paused,
    Hold {
        detail: String,
        until: Option<Timestamp>,
    },
}

/// `verdict` is `None` for a rollout without analysis whose revision is up.
pub fn rule(
    progress: &RolloutProgress,
    step: &Step,
    deadline: Duration,
    verdict: Option<&Verdict>,
    now: Timestamp,
) -> Ruling {
    if let Some(Verdict::Fail(numbers)) = verdict {
        return Ruling::TurnBack(numbers.clone());
    }
    if progress.paused_at.is_some() {
        return Ruling::Paused;
    }
    let Some(hold) = &progress.hold else {
        return Ruling::Hold {
            detail: format!("moving {} of the traffic", step.weight),
            until: None,
        };
    };
    let held = hold.since + step.hold;
    match verdict {
        _ if hold.awaits_approval => Ruling::AwaitApproval,
        Some(Verdict::TooLittleData(missing)) if now >= held + deadline => {
            Ruling::TurnBack(format!(
                "there was too little data by the deadline of {}: {missing}",
                format_duration(deadline)
            ))
        }
        Some(Verdict::TooLittleData(missing)) => Ruling::Hold {
            detail: format!("too little data: {missing}"),
            until: Some(held + deadline),
        },
        _ if now < held => Ruling::Hold {
            detail: format!("holding {} for {}", step.weight, format_duration(step.hold)),
            until: Some(held),
        },
        _ if step.approve => Ruling::AwaitApproval,
        Some(Verdict::Pass(numbers)) => Ruling::Advance(format!(": {numbers}")),
        _ => Ruling::Advance(String::new()),
    }
}

impl RolloutProgress {
    pub fn new(candidate: RevisionId) -> Self {
        Self {
            candidate,
            step: 0,
            hold: None,
            serving_before: Counts::default(),
            paused_at: None,
            restarts: 0,
        }
    }

    pub fn advance(&mut self) {
        if let Some(hold) = self.hold.take() {
            self.serving_before = self.serving_before.plus(&hold.serving.sum);
        }
        self.step += 1;
    }
}

impl Hold {
    pub fn new(since: Timestamp) -> Self {
        Self {
            since,
            candidate: Tally::default(),
            serving: Tally::default(),
            awaits_approval: false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::Weight;

    const STEP: Step = Step {
        weight: Weight::from_hundredths(500),
        hold: Duration::from_secs(10),
        approve: false,
    };

    fn holding() -> RolloutProgress {
        RolloutProgress {
            hold: Some(Hold::new(Timestamp(0))),
            ..RolloutProgress::new("v2-0".into())
        }
    }

    fn at(seconds: u64, progress: &RolloutProgress, step: &Step, verdict: Verdict) -> Ruling {
        rule(
            progress,
            step,
            Duration::from_secs(60),
            Some(&verdict),
            Timestamp(seconds * 1000),
        )
    }

    #[test]
    fn a_pass_waits_out_the_hold() {
        let pass = || Verdict::Pass("fine".into());
        assert!(matches!(
            at(9, &holding(), &STEP, pass()),
            Ruling::Hold {
                until: Some(Timestamp(10_000)),
                ..
            }
        ));
        assert_eq!(
            at(10, &holding(), &STEP, pass()),
            Ruling::Advance(": fine".into())
        );
        assert_eq!(
            at(
                10,
                &holding(),
                &Step {
                    approve: true,
                    ..STEP
                },
                pass()
            ),
            Ruling::AwaitApproval
        );
    }

    #[test]
    fn too_little_data_holds_until_the_deadline_and_then_fails() {
        let thin = || Verdict::TooLittleData("3 of 100 requests".into());
        assert!(matches!(
            at(69, &holding(), &STEP, thin()),
            Ruling::Hold { .. }
        ));
        assert!(
            matches!(at(70, &holding(), &STEP, thin()), Ruling::TurnBack(cause) if cause.contains("3 of 100"))
        );
    }

    #[test]
    fn a_failure_is_acted_on_while_paused_or_awaiting_approval() {
        let paused = RolloutProgress {
            paused_at: Some(Timestamp(0)),
            ..holding()
        };
        let awaiting = RolloutProgress {
            hold: Some(Hold {
                awaits_approval: true,
                ..Hold::new(Timestamp(0))
            }),
            ..holding()
        };
        for progress in [paused, awaiting] {
            assert_eq!(
                at(1, &progress, &STEP, Verdict::Fail("bad".into())),
                Ruling::TurnBack("bad".into())
            );
            assert!(!matches!(
                at(999, &progress, &STEP, Verdict::TooLittleData(String::new())),
                Ruling::TurnBack(_)
            ));
        }
    }
}
