//! Stage: keeps one up-to-date Envoy running, for as long as anything on the host needs one.

use std::time::Duration;

use super::{
    Action, Condition, Job, Step,
    effects::{Effects, JobRequest},
    input::Input,
    specs::Objects,
};
use crate::state::observed::{EnvoyProcess, ObservedPredecessor};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EnvoyPlan {
    /// No Envoy runs, and one is about to be started, so its files have to be written.
    pub is_about_to_start: bool,
}

pub fn supervise(input: &Input<'_>, objects: &Objects, effects: &mut Effects<'_>) -> EnvoyPlan {
    let services = || {
        input
            .desired
            .services
            .values()
            .chain(input.stored_definitions())
    };
    let is_needed = objects.has_gateway()
        || services().any(|service| service.needs_envoy())
        || input.published.files().next().is_some();
    if !is_needed {
        return EnvoyPlan {
            is_about_to_start: false,
        };
    }
    let process = input.observed.envoy.process;
    let unavailable = input.envoy_condition();
    let is_about_to_start =
        process == EnvoyProcess::Absent && unavailable == Some(Condition::EnvoyStarting);
    if let Some(condition) = unavailable {
        effects.report_host(condition);
    }
    match process {
        // The listeners are written last. Until they are, the other files may be a mix of new ones
        // and of ones whose record was lost, and Envoy must not start from that.
        EnvoyProcess::Absent if input.published.listeners.is_none() => {}
        EnvoyProcess::Absent => {
            let step = Step::new(Action::StartEnvoy, "start Envoy".to_owned());
            effects.run_job(JobRequest::until_observed(Job::StartEnvoy).with_step(step));
        }
        EnvoyProcess::Running {
            predecessor: Some(predecessor),
            ..
        } => {
            let drain_timeout = services().map(|service| service.drain_timeout).max();
            stop_predecessor(predecessor, drain_timeout.unwrap_or_default(), effects);
        }
        EnvoyProcess::Running { outdated: true, .. } => hot_restart(input, effects),
        EnvoyProcess::Running { .. } | EnvoyProcess::Unknown | EnvoyProcess::External => {}
    }
    EnvoyPlan { is_about_to_start }
}

/// Stops the Envoy that a hot restart replaced, once it is idle or has had `drain_timeout` to drain.
fn stop_predecessor(old: ObservedPredecessor, drain_timeout: Duration, effects: &mut Effects<'_>) {
    if !old.busy || effects.wait_until(old.since + drain_timeout).is_elapsed() {
        effects.run_job(JobRequest::until_observed(Job::StopPredecessor));
    }
    effects.report_host(Condition::EnvoyPredecessor);
}

fn hot_restart(input: &Input<'_>, effects: &mut Effects<'_>) {
    // The new Envoy takes over even if it cannot load a file. So wait until the old one has shown
    // that the files are good, unless it cannot be asked.
    let mut files = input.published.files();
    let is_confirmed = files.all(|file| input.is_confirmed(file.id(), file.config_version()));
    let mut error = None;
    if is_confirmed || input.observed.envoy.admin_error.is_some() {
        let step = Step::new(
            Action::ReplaceEnvoy,
            "replace Envoy by hot restart".to_owned(),
        );
        let request = JobRequest::until_observed(Job::ReplaceEnvoy).with_step(step);
        error = effects.run_job(request).error_message();
    }
    effects.report_host(Condition::EnvoyUpgrade { error });
}
