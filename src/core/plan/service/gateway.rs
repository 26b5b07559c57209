//! What a gateway needs to know of a service.

use super::{Instance, ServicePass};
use crate::{plan::pass::Pass, state::status::Phase, xds::RouteAction};

impl<'a> ServicePass<'a> {
    /// Whether a new route would get the service's own answer, or else the best there will be.
    pub fn can_be_led_to(&self, is_tcp: bool, pass: &Pass<'a>) -> bool {
        match self.in_force() {
            _ if self.is_frozen => false,
            _ if is_tcp => self.has_tcp_split(pass),
            None => true,
            Some(service) => {
                let is_empty =
                    self.waits.is_empty() && !self.all_instances().any(Instance::is_ready);
                is_empty || self.answer(&service, false, pass) != RouteAction::Unavailable
            }
        }
    }

    /// Nothing has gone wrong with it so far.
    pub fn is_coming_up(&self, pass: &Pass<'a>) -> bool {
        self.waits.iter().all(|wait| wait.phase() < Phase::Degraded)
            && !self.has_been_down_long(pass)
    }
}
