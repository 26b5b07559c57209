//! Plays a written story, with no delay or fault but those that it names.

use std::time::Duration;

use super::{
    faults::Fault,
    source::{DRAIN, Source},
    story::MOST_TICKS,
    world::{Request, World},
};
use crate::base::InstanceId;

pub fn service(name: &str, keys: &[&str]) -> String {
    format!("---\nkind: Service\nname: {name}\n{}\n", keys.join("\n"))
}

pub fn web(keys: &[&str]) -> String {
    service(
        "web",
        &[&["listen: 8080\nhosts: [web.test]"], keys].concat(),
    )
}

pub fn host_with(manifest: &str) -> World {
    let mut world = World::new(0, None, true);
    world.lag = 0;
    world.apply(manifest);
    world.settle();
    world
}

impl World {
    pub fn apply(&mut self, manifest: &str) {
        self.set_source(Source::written(manifest));
    }

    pub fn suffer(&mut self, fault: Fault) {
        self.inflict(fault, DRAIN);
    }

    /// Of every service, where [`Fault::MemoryLost`] picks some.
    pub fn lose_memory(&mut self) {
        self.suffer(Fault::MemoryLost);
        self.saved.services.clear();
    }

    pub fn instance_of(&self, version: &str) -> InstanceId {
        let mut containers = self.host.containers.values();
        containers
            .find(|seen| seen.identity.version.as_str() == version)
            .unwrap()
            .id
            .clone()
    }

    /// One to each instance that Envoy can reach, which ends just within the drain timeout.
    pub fn send_slow_requests(&mut self) {
        let (began, ends) = (self.now, self.now + DRAIN * 9 / 10);
        let requests = self.ledger.routed.iter().map(|id| Request {
            instance: id.clone(),
            began,
            ends,
        });
        self.requests.extend(requests);
    }

    #[track_caller]
    pub fn run_until(&mut self, has_happened: impl Fn(&Self) -> bool) {
        for _ in 0..MOST_TICKS {
            let verdict = self.step();
            self.insist(verdict);
            if has_happened(self) {
                return;
            }
        }
        self.insist(Err("it never happens".to_owned()));
    }

    #[track_caller]
    pub fn run_for(&mut self, length: Duration) {
        let end = self.now + length;
        self.run_until(|world| world.now >= end);
    }

    /// Lets every job go on, and runs until the host has converged.
    #[track_caller]
    pub fn settle(&mut self) {
        self.stalled = |_| false;
        let verdict = self.converge(0, |_| Ok(()));
        self.insist(verdict);
    }

    #[track_caller]
    fn insist(&self, verdict: Result<(), String>) {
        if let Err(violation) = verdict {
            panic!(
                "{violation}\n{}",
                self.trace.as_deref().unwrap_or_default().join("\n")
            );
        }
    }
}
