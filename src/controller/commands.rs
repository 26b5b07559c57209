//! What the controller does when it is called on its control socket.

use std::sync::Arc;

use cutover_core::{
    plan::apply_command,
    state::stored::{HostState, Update},
};

use super::{
    Controller,
    control::{Call, Request},
};
use crate::adapters::os::system;

impl Controller {
    /// Whoever asks gets an answer that takes in the source and the files as they are now. It
    /// leaves nothing for another pass to do.
    pub(super) fn answer(&mut self, call: Call) {
        self.read_source();
        self.repair_files();
        self.settle();
        let command = match &call.request {
            Request::Follow => return call.report(self.statuses()),
            &Request::SetDrained(drained) => return self.set_drained(drained, call),
            Request::Steer(command) => command,
        };
        match apply_command(
            command,
            &self.remembered,
            &self.manifests.desired().services,
            system::now(),
        ) {
            Ok(steered) => {
                steered.notices.iter().for_each(|notice| {
                    self.journal
                        .notice(notice, &self.remembered, self.manifests.desired())
                });
                if steered.notices.is_empty() && !steered.updates.is_empty() {
                    self.journal.host_event("steered", steered.message.clone());
                }
                self.remember(steered.updates);
                self.settle();
                call.confirm(steered.message, self.saver.saved());
            }
            Err(refusal) => call.refuse(refusal),
        }
    }

    /// Only the status changes: the host goes on answering whoever still calls.
    fn set_drained(&mut self, drained: bool, call: Call) {
        let (kind, message) = match drained {
            true => ("drained", "the host is out of service"),
            false => ("undrained", "the host is in service"),
        };
        if self.remembered.host.drained != drained {
            self.journal.host_event(kind, message.to_owned());
            let host = HostState {
                drained,
                ..HostState::clone(&self.remembered.host)
            };
            self.remember(vec![Update::Host(Arc::new(host))]);
            self.settle();
        }
        call.confirm(message.to_owned(), self.saver.saved());
    }
}
