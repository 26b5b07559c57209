//! What the fleet's state asks of the rollouts on one host. It goes by state and not by events, so a
//! host that was down when a command was given still obeys it.

use std::collections::BTreeSet;

use cutover_core::{
    base::ServiceName,
    plan::Command,
    state::status::{Phase, RolloutState, ServiceStatus, Status},
};

use super::FleetSnapshot;
use crate::fleet::{Stage, head::Pace};

#[derive(Default)]
pub struct Steering {
    /// The release on which the host has converged. A rollout after that has a local cause, such as
    /// a changed secret, and is none of the fleet's business.
    settled: Option<String>,
    /// The release of the last status, and the services that had failed in it.
    failed_under: Option<String>,
    failed: BTreeSet<ServiceName>,
}

impl Steering {
    /// Ask again after each command.
    pub fn next(&mut self, supply: &FleetSnapshot, status: &Status) -> Option<Command> {
        if let Some(service) = self.inherited_failure(status) {
            return Some(Command::Retry(service));
        }
        let (release, head) = supply.release.as_ref().zip(supply.head.as_ref())?;
        if status.fleet.as_ref()?.release_id.as_ref() != Some(&release.id) {
            return None;
        }
        self.settled.take_if(|id| *id != release.id);
        if status.converged {
            self.settled = Some(release.id.clone());
        }
        let stage = match &head.latest.stage {
            stage if head.latest.id == release.id => stage,
            // The way back to the last good release has no steps.
            _ => &Stage::Finished { hurried: true },
        };
        let mut services = status.services.iter().filter(|_| self.settled.is_none());
        services.find_map(|service| command(stage, supply.wave, service))
    }

    /// A host remembers a failure for as long as it is asked for the same revision. A new release is
    /// an order to try again, since the cause may have lain elsewhere. Each is given once.
    fn inherited_failure(&mut self, status: &Status) -> Option<ServiceName> {
        let release = &status.fleet.as_ref()?.release_id;
        // One that still has its old definition would repeat what the new release is meant to mend.
        let failed = (status.services.iter()).filter(|service| {
            service.phase == Phase::Failed && service.desired.is_some() && !service.stale
        });
        let failed: BTreeSet<_> = failed.map(|service| service.name.clone()).collect();
        if *release != self.failed_under {
            self.failed.retain(|service| failed.contains(service));
            if let Some(service) = self.failed.pop_first() {
                return Some(service);
            }
        }
        (self.failed_under, self.failed) = (release.clone(), failed);
        None
    }
}

fn command(stage: &Stage, wave: Option<u32>, status: &ServiceStatus) -> Option<Command> {
    use RolloutState::{AwaitingApproval, Failed, Holding, Paused};
    let (service, rollout) = (status.name.clone(), status.rollout.as_ref()?);
    match (stage, rollout.state) {
        (_, Failed)
        | (Stage::Failed { .. } | Stage::Superseded | Stage::Finished { hurried: false }, _) => {
            None
        }
        (Stage::Finished { hurried: true }, _) => Some(Command::Promote {
            service,
            full: true,
        }),
        (Stage::Rolling(rolling), Paused) => {
            (rolling.pace == Pace::Resumed).then_some(Command::Resume(service))
        }
        (Stage::Rolling(rolling), _) if rolling.pace == Pace::Paused => {
            Some(Command::Pause(service))
        }
        (Stage::Rolling(rolling), state) => {
            let promotion = rolling
                .promoted
                .get(&service)
                .filter(|promotion| rollout.step <= promotion.step)?;
            let is_cut_short = state == Holding && wave.is_some_and(|wave| wave <= promotion.wave);
            (state == AwaitingApproval || is_cut_short).then_some(Command::Promote {
                service,
                full: false,
            })
        }
    }
}
