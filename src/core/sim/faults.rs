//! What people and bad luck do to the host.

use std::time::Duration;

use super::{source::Source, world::World};
use crate::{
    base::InstanceId,
    plan::{Command, apply_command, changed_fields},
    state::observed::{ContainerState, EnvoyProcess},
    xds::Published,
};

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    DockerDown,
    /// The list of containers goes stale, but for what the controller's own jobs show it.
    EventsLost,
    DiskFull,
    AdminSilent,
    FilesRejected,
    FilesMissed,
    PortsTaken,
    EnvoyKilled,
    EnvoyOutdated,
    /// What is remembered of some services.
    MemoryLost,
    /// The records of what was written for Envoy.
    RecordsLost,
    Reboot,
    /// Sick instances get well.
    Recovery,
    Instance(Harm),
}

#[derive(Clone, Copy, Debug)]
pub enum Harm {
    Killed,
    Paused,
    Removed,
    Sick,
}

pub const FAULTS: [Fault; 17] = [
    Fault::DockerDown,
    Fault::EventsLost,
    Fault::DiskFull,
    Fault::AdminSilent,
    Fault::FilesRejected,
    Fault::FilesMissed,
    Fault::PortsTaken,
    Fault::EnvoyKilled,
    Fault::EnvoyOutdated,
    Fault::MemoryLost,
    Fault::RecordsLost,
    Fault::Reboot,
    Fault::Recovery,
    Fault::Instance(Harm::Killed),
    Fault::Instance(Harm::Paused),
    Fault::Instance(Harm::Removed),
    Fault::Instance(Harm::Sick),
];

impl World {
    pub fn set_source(&mut self, source: Source) {
        if self.trace.is_some() {
            for (name, new) in &source.services {
                match self
                    .source
                    .services
                    .get(name)
                    .map(|old| changed_fields(old, new))
                {
                    Some(changes) if changes.is_empty() => {}
                    changes => self.note(format_args!("EDIT {name}: {changes:?}")),
                }
            }
            self.note(format_args!("the source has {:?}", source.services.keys()));
        }
        let is_edit =
            source.services != self.source.services || self.source.objects != source.objects;
        self.tally.edits += u64::from(is_edit);
        self.ledger.is_quiet &= !is_edit;
        self.source = source;
        self.desired = self.source.desired();
        self.ledger.source_changed(&self.source);
        self.doubt_promises();
    }

    /// Hides some services, as when their file has a mistake in it.
    pub fn reject_source(&mut self) {
        self.tally.faults += 1;
        self.desired.is_complete = false;
        self.desired.services.retain(|_, _| self.rng.bool());
        let left = self.desired.services.clone();
        self.note(format_args!(
            "the source is rejected, but for {:?}",
            left.keys()
        ));
    }

    pub fn command(&mut self, command: &Command) {
        let Ok(steered) = apply_command(
            command,
            &self.controller.remembered,
            &self.desired.services,
            self.now,
        ) else {
            return;
        };
        self.note(format_args!("COMMAND {command:?}"));
        self.tally.commands += 1;
        self.ledger.is_quiet = false;
        self.ledger.migrated.clear();
        if *command == Command::RollbackAll {
            self.ledger.promised.clear();
        }
        steered
            .updates
            .into_iter()
            .for_each(|update| self.controller.remembered.apply(update));
    }

    pub fn random_command(&mut self) {
        let service = self
            .rng
            .choice(self.source.services.keys())
            .unwrap()
            .clone();
        let command = match self.rng.u8(..9) {
            0 => Command::Promote {
                service,
                full: self.rng.bool(),
            },
            1 => Command::Abort(service),
            2 => Command::Retry(service),
            3 => Command::Pause(service),
            4 => Command::Resume(service),
            5 | 6 => Command::Rollback {
                service,
                to: self.rng.bool().then(|| "v1".to_owned()),
            },
            7 => Command::RollbackAll,
            _ => Command::RetryAll,
        };
        self.command(&command);
    }

    /// An instance has come to harm, which no controller could have kept from its requests.
    pub fn disturb(&mut self) {
        self.ledger.is_quiet = false;
        self.ledger.promised.clear();
        self.ledger.unseen.set();
    }

    /// An outage lasts for `length`.
    pub fn inflict(&mut self, fault: Fault, length: Duration) {
        let until = self.now + length;
        self.tally.faults += 1;
        // The rest only hide the host from the controller, or stand in the way of a change.
        self.ledger.is_quiet &= !matches!(
            fault,
            Fault::MemoryLost | Fault::RecordsLost | Fault::EnvoyKilled
        );
        self.ledger.unseen.set();
        self.note(format_args!("FAULT {fault:?}, for {length:?} if it lasts"));
        match fault {
            Fault::DockerDown => self.outages.docker = until,
            Fault::EventsLost => self.outages.events = until,
            Fault::DiskFull => self.outages.disk = until,
            Fault::AdminSilent => self.outages.admin = until,
            Fault::FilesRejected => self.outages.rejection = until,
            Fault::FilesMissed => self.outages.deafness = until,
            Fault::PortsTaken => self.outages.ports = until,
            Fault::EnvoyKilled => self.kill_envoy(),
            Fault::EnvoyOutdated => {
                if let EnvoyProcess::Running { outdated, .. } = &mut self.host.envoy.process {
                    *outdated = true;
                }
            }
            Fault::MemoryLost => {
                self.crash();
                self.saved.services.retain(|_, _| self.rng.bool());
                self.ledger.migrated.clear();
                self.ledger.has_forgotten = true;
                self.doubt_promises();
            }
            Fault::RecordsLost => {
                self.crash();
                self.records = Published::default();
                self.ledger.records_lost = self.now;
                self.doubt_promises();
            }
            Fault::Reboot => {
                self.crash();
                self.kill_envoy();
                self.disturb();
                let running = self.host.listing().into_iter();
                running
                    .filter(|seen| {
                        matches!(seen.state, ContainerState::Running | ContainerState::Paused)
                    })
                    .for_each(|seen| self.end(&seen.id, 255));
            }
            Fault::Recovery => {
                self.sick.clear();
            }
            Fault::Instance(harm) => {
                let known = self
                    .host
                    .containers
                    .keys()
                    .chain(&self.ledger.routed)
                    .cloned()
                    .collect::<Vec<_>>();
                self.rng
                    .choice(known)
                    .into_iter()
                    .for_each(|instance| self.harm(&instance, harm));
            }
        }
    }

    pub fn harm(&mut self, instance: &InstanceId, harm: Harm) {
        self.note(format_args!("{instance} is {harm:?}"));
        self.disturb();
        let runs = self
            .host
            .containers
            .get(instance)
            .is_some_and(|seen| seen.state == ContainerState::Running);
        match harm {
            Harm::Killed if runs => self.end(instance, 137),
            Harm::Killed => {}
            Harm::Paused => {
                self.host
                    .change(instance, ContainerState::Running, ContainerState::Paused)
            }
            Harm::Removed => {
                // With a hook's container goes the only proof that it succeeded.
                if let Some(seen) = self.host.containers.remove(instance) {
                    self.ledger.migrated.remove(&seen.identity.revision);
                }
            }
            Harm::Sick => drop(self.sick.insert(instance.clone())),
        }
    }

    fn kill_envoy(&mut self) {
        self.host.envoy.process = EnvoyProcess::Absent;
        self.host.envoy.held = Published::default();
        self.requests.clear();
        self.ledger.routed.clear();
        self.doubt_promises();
    }
}
