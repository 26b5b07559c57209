//! Sorts our Envoy processes into the draining ones, the one that serves, and those that are still
//! starting.

use super::{handover::HandoverState, running::Envoy};

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Roles {
    /// The Envoys that have handed over and are draining, oldest first.
    pub predecessors: Vec<Envoy>,
    /// The Envoy that accepts connections.
    pub current: Option<Envoy>,
    /// The Envoys that have started, but have not taken over.
    pub successors: Vec<Envoy>,
}

impl Roles {
    /// `envoys` must be sorted by epoch. `handover_state` is given a base id and an epoch.
    pub fn assign(envoys: Vec<Envoy>, handover_state: impl Fn(u32, u32) -> HandoverState) -> Self {
        let mut roles = Self::default();
        let mut envoys = envoys.into_iter().peekable();
        while let Some(envoy) = envoys.next() {
            let (base_id, epoch) = (envoy.launch.base_id, envoy.launch.epoch);
            let superseded = match handover_state(base_id, epoch) {
                HandoverState::Active => false,
                HandoverState::Superseded => true,
                HandoverState::Unreachable => envoys.peek().is_some(),
            };
            // This Envoy is waiting for the previous one to hand over. It waits for ever if that
            // one died first.
            let waiting = epoch
                .checked_sub(1)
                .is_some_and(|last| handover_state(base_id, last) == HandoverState::Active);
            if roles.current.is_some() || (waiting && !superseded) {
                roles.successors.push(envoy);
            } else if superseded {
                roles.predecessors.push(envoy);
            } else {
                roles.current = Some(envoy);
            }
        }
        roles
    }
}

#[cfg(test)]
mod tests {
    use super::{super::command::tests::launch, HandoverState::*, *};

    /// The epoch of the current Envoy and the number of predecessors.
    fn assign(alive: &[u32], states: &[HandoverState]) -> (Option<u32>, usize) {
        let envoys = alive
            .iter()
            .map(|epoch| Envoy {
                pid: 1,
                launch: launch(*epoch),
            })
            .collect();
        let roles = Roles::assign(envoys, |_, epoch| states[epoch as usize]);
        (
            roles.current.map(|envoy| envoy.launch.epoch),
            roles.predecessors.len(),
        )
    }

    #[test]
    fn a_successor_is_current_only_once_it_has_taken_over() {
        assert_eq!(assign(&[0, 1], &[Active, Unreachable]), (Some(0), 0));
        assert_eq!(assign(&[0, 1], &[Active, Active]), (Some(0), 0));
        assert_eq!(assign(&[0, 1], &[Superseded, Active]), (Some(1), 1));
    }

    #[test]
    fn nothing_is_current_when_the_one_that_accepts_connections_has_died() {
        assert_eq!(assign(&[0], &[Superseded, Active]), (None, 1));
        assert_eq!(assign(&[1], &[Active, Active]), (None, 0));
    }

    #[test]
    fn the_newest_is_current_when_the_handover_files_are_lost() {
        assert_eq!(assign(&[0, 1], &[Unreachable, Unreachable]), (Some(1), 1));
    }
}
