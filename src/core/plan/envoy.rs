//! Keeps one current Envoy running.

use std::time::Duration;

use super::{Action, Condition, Job, definitions::Definitions, pass::Pass};
use crate::state::observed::EnvoyProcess;

pub fn supervise(pass: &mut Pass<'_>, definitions: &Definitions<'_>) {
    let takes_traffic =
        definitions.has_gateway() || definitions.all().any(|service| service.needs_envoy());
    let is_needed = takes_traffic || pass.observed.published.files().next().is_some();
    if !is_needed {
        return;
    }
    pass.plan.conditions.extend(pass.envoy_wait());
    match pass.observed.envoy.process {
        EnvoyProcess::Unknown | EnvoyProcess::External => {}
        // Listeners are written last. Until then, the files may be a mix of new ones and lost ones.
        EnvoyProcess::Absent if pass.observed.published.listeners.is_none() => {}
        EnvoyProcess::Absent => {
            if pass.ensure(Job::StartEnvoy).is_new {
                pass.step(None, Action::StartEnvoy, "start Envoy".to_owned(), None);
            }
        }
        EnvoyProcess::Running {
            predecessor: Some(predecessor),
            ..
        } => {
            let patience = definitions
                .all()
                .map(|service| service.drain_timeout)
                .max()
                .unwrap_or(Duration::ZERO);
            if !predecessor.busy || pass.has_come(predecessor.since + patience) {
                pass.ensure(Job::StopPredecessor);
            }
            pass.plan.conditions.push(Condition::EnvoyPredecessor);
        }
        EnvoyProcess::Running { outdated: true, .. } => {
            // The new Envoy takes over with whatever it can load, so the files must be known to be good.
            let published = &pass.observed.published;
            let is_confirmed = published
                .files()
                .all(|file| pass.is_confirmed(file.id(), file.config_version()));
            if !is_confirmed && pass.observed.envoy.admin_error.is_none() {
                return pass
                    .plan
                    .conditions
                    .push(Condition::EnvoyUpgrade { error: None });
            }
            let asked = pass.ensure(Job::ReplaceEnvoy);
            if asked.is_new {
                pass.step(
                    None,
                    Action::ReplaceEnvoy,
                    "replace Envoy by hot restart".to_owned(),
                    None,
                );
            }
            pass.plan.conditions.push(Condition::EnvoyUpgrade {
                error: asked.error.map(str::to_owned),
            });
        }
        EnvoyProcess::Running { .. } => {}
    }
}
