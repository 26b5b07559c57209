//! The one way in which a revision fails. Every stage that finds a failure calls [`fail_revision`].

use std::time::Duration;

use super::Release;
use crate::{
    base::RevisionId,
    manifest::Strategy,
    plan::{
        Condition, NoticeKind,
        effects::ServiceEffects,
        service::{input::ServiceInput, revisions::Revisions},
    },
    state::{status::Role, stored::Failure},
};

pub enum FailureCause {
    /// The `preStart` hook failed. The text continues the sentence "the hook ...".
    Hook(String),
    /// The revision did not get all its instances ready within `health.startTimeout`.
    NeverHealthy { within: Duration, detail: String },
    /// Its instances are ready, but no probe through Envoy reached them within `health.startTimeout`.
    Unreachable(String),
    /// A step of its rollout failed. `step` is counted from 1.
    RolloutStep {
        step: usize,
        steps: usize,
        verdict: String,
    },
}

/// Reports the failure. Returns `Some` if it aborts the release, which then goes into the state
/// `Aborted`.
///
/// A failure that does not abort the release harms nothing: the revision gets no traffic, and it
/// still takes over if it recovers.
#[must_use]
pub fn fail_revision(
    input: &ServiceInput<'_>,
    revisions: &Revisions,
    release: &Release,
    id: &RevisionId,
    cause: FailureCause,
    effects: &mut ServiceEffects<'_, '_>,
) -> Option<Failure> {
    let subject = revisions.label(id);
    let aborts = aborts_on_failed_start(input, revisions, release, id);
    let (condition, aborts) = match cause {
        FailureCause::RolloutStep {
            step,
            steps,
            verdict,
        } => {
            let cause = format!("at step {step} of {steps}, {verdict}");
            return abort(input, revisions, release, id, &cause, effects);
        }
        FailureCause::Hook(cause) => (Condition::HookFailed { subject, cause }, aborts),
        FailureCause::NeverHealthy { within, detail } => (
            Condition::NeverHealthy {
                subject,
                within,
                detail,
            },
            aborts,
        ),
        // The probe through Envoy is repeated, and the release goes on if it ever passes.
        FailureCause::Unreachable(error) => (
            Condition::Verifying {
                subject,
                error: Some(error),
                timed_out: true,
            },
            false,
        ),
    };
    if aborts {
        return abort(
            input,
            revisions,
            release,
            id,
            &condition.to_string(),
            effects,
        );
    }
    effects.report(condition);
    None
}

/// A new default that cannot start is aborted if it has a rollout, or if it keeps the old revision
/// from running, as it does under `strategy: recreate`.
fn aborts_on_failed_start(
    input: &ServiceInput<'_>,
    revisions: &Revisions,
    release: &Release,
    id: &RevisionId,
) -> bool {
    let Some(service) = input.definition() else {
        return false;
    };
    release.targets.role(id) == Role::Candidate
        && revisions.desired_id(&service.default) == Some(id)
        && release.record.state.pin().is_none()
        && (service.rollout.is_some() || service.strategy == Strategy::Recreate)
}

fn abort(
    input: &ServiceInput<'_>,
    revisions: &Revisions,
    release: &Release,
    id: &RevisionId,
    cause: &str,
    effects: &mut ServiceEffects<'_, '_>,
) -> Option<Failure> {
    let desired = revisions.desired_default(input)?.clone();
    let message = abort_message(id.as_str(), cause);
    effects.notice(NoticeKind::RolloutFailed, Some(id), message.clone());
    // The traffic returns to the stable revision in the next pass.
    let stable = release
        .record
        .stable()
        .map(|stable| revisions.label(stable));
    effects.report(Condition::TakingOver {
        subject: stable.unwrap_or_default(),
    });
    Some(Failure { desired, message })
}

pub fn abort_message(revision: &str, cause: &str) -> String {
    format!("{revision} was rolled back: {cause}")
}
