//! Following a rollout of `web`.

use serde_json::Value;

use crate::{Host, Service, get, throughout, until, web};

/// `web` with one version and these keys under `rollout`.
pub fn rolling(version: &str, keys: &str) -> Service {
    web(version).with(format!("rollout: {{{keys}}}"))
}

impl Host {
    #[track_caller]
    pub fn rollout(&self) -> Value {
        self.service("web")["rollout"].clone()
    }

    #[track_caller]
    pub fn await_step(&self, step: u64, state: &str) {
        until(&format!("the rollout is {state} at step {step}"), || {
            let rollout = self.rollout();
            rollout["step"] == step && rollout["state"] == state
        });
    }

    #[track_caller]
    pub fn await_weight(&self, version: &str, percent: u64) {
        until(&format!("{version} has {percent}%"), || {
            self.service("web")["traffic"][version] == percent
        });
    }

    /// Asserts that a restart, and the same file written again, do not bring another version back.
    #[track_caller]
    pub fn assert_stays_on(&self, version: &str) {
        self.await_weight(version, 100);
        self.restart();
        self.write(self.read_file(self.source));
        throughout(3, &format!("{version} alone serves"), || {
            self.responses(20, &get("/"))
                .iter()
                .all(|response| response.version() == version)
        });
    }
}
