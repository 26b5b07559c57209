//! What one seed lives through: a storm, the calm after it, and often two ordinary releases.

use std::time::Duration;

use super::{
    faults::FAULTS,
    source::STANDBY,
    world::{Outages, World},
};
use crate::{
    base::Weight,
    manifest::{Protocol, Service, Strategy, Version},
    plan::Command,
    state::{
        observed::{ContainerRole, ContainerState, ObservedContainer, ProbeState},
        status::{Phase, RolloutState},
    },
    xds::FileId,
};

pub const MOST_TICKS: usize = 1500;
/// A crash or a timeout from the storm can fail a release after the storm has ended.
const MOST_RETRIES: u8 = 2;

type Verdict = Result<(), String>;

impl World {
    pub fn live(&mut self) -> Verdict {
        if self.chance(80) {
            self.converge(0, |_| Ok(()))?;
        }
        self.storm()?;
        self.calm()?;
        if self.chance(60) {
            return Ok(());
        }
        let service = self
            .rng
            .choice(self.source.services.values())
            .unwrap()
            .clone();
        self.shift_traffic(&service)?;
        let service = self.source.services[&service.name].clone();
        self.replace(&service)
    }

    pub fn step(&mut self) -> Verdict {
        self.tick();
        self.ledger.violation.clone().map_or(Ok(()), Err)
    }

    /// Each storm has only a few kinds of fault, so that the harsh ones do not mask the rest.
    fn storm(&mut self) -> Verdict {
        let kinds: Vec<_> = FAULTS.into_iter().filter(|_| self.chance(20)).collect();
        self.crashes = [0, 0, 2, 8][self.rng.usize(..4)];
        let (edits, commands) = (self.rng.u8(5..30), [0, 8][self.rng.usize(..2)]);
        let mut before = self.source.clone();
        for _ in 0..self.rng.u8(10..70) {
            if self.chance(edits) {
                let mut next = self.source.clone();
                if self.chance(20) {
                    next = before;
                } else {
                    next.edit(true, &mut self.rng);
                }
                before = self.source.clone();
                self.set_source(next);
            }
            if self.chance(1) {
                self.reject_source();
            }
            if self.chance(commands) {
                self.random_command();
            }
            if let Some(kind) = self.rng.choice(&kinds).filter(|_| self.chance(12)) {
                let length = Duration::from_millis(self.rng.u64(..12_000));
                self.inflict(*kind, length);
            }
            self.step()?;
        }
        Ok(())
    }

    fn calm(&mut self) -> Verdict {
        self.note(format_args!("CALM"));
        (self.crashes, self.outages) = (0, Outages::default());
        // A container that has served and is sick for good is the controller's to replace.
        let conditions = &self.controller.observed.probes;
        self.sick.retain(|id| {
            self.ledger.created.contains(id)
                && matches!(conditions.get(id), Some(ProbeState::Failing { .. }))
        });
        self.ledger.unseen.set();
        let mut source = self.source.clone();
        source.mend();
        self.set_source(source);
        self.step()?;
        self.command(&Command::RetryAll);
        self.converge(MOST_RETRIES, |_| Ok(()))?;
        self.stay()
    }

    /// Runs until the host has converged and no standby is left, with someone to approve steps.
    pub fn converge(&mut self, mut retries: u8, check: impl Fn(&Self) -> Verdict) -> Verdict {
        for _ in 0..MOST_TICKS {
            self.step()?;
            check(self)?;
            // As in the controller's status, nothing has converged until it is on disk.
            if self.controller.plan.is_converged() && self.is_at_rest() && self.save() {
                self.ledger.has_forgotten = false;
                self.ledger.forgotten.clear();
                if self
                    .controller
                    .remembered
                    .services
                    .values()
                    .all(|memory| memory.standby.is_none())
                {
                    return self
                        .difference()
                        .map_or(Ok(()), |difference| Err(format!("9: {difference}")));
                }
                self.now = self.now + STANDBY;
            }
            for status in self.controller.plan.services.clone() {
                match status.rollout.map(|rollout| rollout.state) {
                    Some(RolloutState::Paused) => self.command(&Command::Resume(status.name)),
                    Some(RolloutState::AwaitingApproval) => {
                        self.command(&Command::Promote {
                            service: status.name,
                            full: false,
                        });
                    }
                    _ if status.phase == Phase::Failed && retries > 0 && self.is_at_rest() => {
                        retries -= 1;
                        self.command(&Command::RetryAll);
                        break;
                    }
                    _ => {}
                }
            }
        }
        let plan = &self.controller.plan;
        let messages: Vec<_> = plan
            .services
            .iter()
            .map(|status| (status.name.as_str(), &status.message))
            .collect();
        Err(format!(
            "9: it does not converge: {:?} {messages:?}",
            plan.conditions
        ))
    }

    fn stay(&mut self) -> Verdict {
        self.ledger.is_quiet = true;
        let containers = self.host.listing();
        for seconds in [0, 2, 100, 100_000] {
            self.now = self.now + Duration::from_secs(seconds);
            self.step()?;
            if !self.controller.plan.is_converged() || self.host.listing() != containers {
                return Err("9: it does not stay converged".to_owned());
            }
        }
        Ok(())
    }

    /// Invariant 7. Callers through `egress` have a table of their own, which is one more write.
    fn shift_traffic(&mut self, service: &Service) -> Verdict {
        let Some(other) = service
            .versions
            .keys()
            .find(|name| **name != service.default)
        else {
            return Ok(());
        };
        let is_switch = service.rollout.is_none() && self.rng.bool();
        let mut source = self.source.clone();
        source.change(&service.name, |service| {
            if is_switch {
                service.default = other.clone();
            } else {
                service
                    .canary
                    .insert(other.clone(), Weight::from_hundredths(1234));
            }
        });
        let is_called = source
            .services
            .values()
            .any(|caller| caller.egress.contains(&service.name));
        let containers = self.host.listing();
        self.ledger.writes.clear();
        self.set_source(source);
        self.converge(0, |_| Ok(()))?;
        // A write that Envoy is slow to confirm is repeated, which changes nothing.
        let mut writes = self.ledger.writes.clone();
        if self.lag > 0 {
            writes.sort();
            writes.dedup();
        }
        let is_right = match (service.protocol, writes.as_slice()) {
            (Protocol::Tcp, [FileId::Clusters])
            | (Protocol::None, [])
            | (Protocol::Http, [FileId::Routes(_)]) => true,
            (Protocol::Http, [FileId::Routes(public), FileId::Routes(egress)]) => {
                is_called && public != egress
            }
            (Protocol::Http, []) => service.maintenance.is_some(),
            _ => false,
        };
        if !is_right || self.host.listing() != containers {
            return Err(format!(
                "7: a shift of traffic wrote {writes:?}, or changed a container"
            ));
        }
        Ok(())
    }

    /// With no fault but crashes of the controller, which must cost no more containers than a clean run.
    fn replace(&mut self, service: &Service) -> Verdict {
        let Version::Container(container) = &service.versions[&service.default] else {
            return Ok(());
        };
        let replicas = container.replicas as usize;
        let (fewest, most) = match service.strategy {
            Strategy::Recreate => (0, 1),
            Strategy::Surge { max } => (
                replicas,
                replicas + max.map_or(replicas, |max| max as usize),
            ),
        };
        let mut source = self.source.clone();
        source.change(&service.name, |service| {
            if let Some(Version::Container(container)) = service.versions.get_mut(&service.default)
            {
                container.spec.image = "good:new".to_owned();
            }
        });
        self.set_source(source);
        self.crashes = [0, 5][self.rng.usize(..2)];
        let created = self.ledger.created.len();
        let is_routed = service.protocol != Protocol::None && service.maintenance.is_none();
        self.converge(0, |world| {
            let is_running = |seen: &&ObservedContainer| {
                (&seen.identity.service, &seen.identity.version)
                    == (&service.name, &service.default)
                    && seen.identity.role != ContainerRole::PreStart
                    && seen.state == ContainerState::Running
            };
            let running = world.host.containers.values().filter(is_running);
            let ready = running
                .clone()
                .filter(|seen| !is_routed || world.ledger.routed.contains(&seen.id))
                .count();
            match running.count() {
                running if ready >= fewest && running <= most => Ok(()),
                running => Err(format!(
                    "a replacement of {replicas} has {ready} ready and {running} running"
                )),
            }
        })?;
        match self.ledger.created.len() - created {
            created if created == replicas + usize::from(service.pre_start.is_some()) => Ok(()),
            created => Err(format!(
                "a replacement of {replicas} created {created} containers"
            )),
        }
    }
}
