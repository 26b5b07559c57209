//! Which of our Envoys does what.

use super::{handover::Standing, running::Envoy};

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Roles {
    /// Draining, oldest first.
    pub predecessors: Vec<Envoy>,
    /// The one that accepts connections.
    pub current: Option<Envoy>,
    /// Started, but has not taken over.
    pub successors: Vec<Envoy>,
}

impl Roles {
    /// `envoys` are in order of epoch, and `standing` takes a base id and an epoch.
    pub fn assign(envoys: Vec<Envoy>, standing: impl Fn(u32, u32) -> Standing) -> Self {
        let mut roles = Self::default();
        let mut envoys = envoys.into_iter().peekable();
        while let Some(envoy) = envoys.next() {
            let (base_id, epoch) = (envoy.launch.base_id, envoy.launch.epoch);
            let superseded = match standing(base_id, epoch) {
                Standing::InCharge => false,
                Standing::Superseded => true,
                Standing::Unreachable => envoys.peek().is_some(),
            };
            // It stays so for ever if the previous one died before handing over.
            let waiting = epoch
                .checked_sub(1)
                .is_some_and(|last| standing(base_id, last) == Standing::InCharge);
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
    use super::{super::command::tests::launch, Standing::*, *};

    /// The epoch of the current Envoy and the number of predecessors.
    fn assign(alive: &[u32], standings: &[Standing]) -> (Option<u32>, usize) {
        let envoys = alive
            .iter()
            .map(|epoch| Envoy {
                pid: 1,
                launch: launch(*epoch),
            })
            .collect();
        let roles = Roles::assign(envoys, |_, epoch| standings[epoch as usize]);
        (
            roles.current.map(|envoy| envoy.launch.epoch),
            roles.predecessors.len(),
        )
    }

    #[test]
    fn a_successor_is_current_only_once_it_has_taken_over() {
        assert_eq!(assign(&[0, 1], &[InCharge, Unreachable]), (Some(0), 0));
        assert_eq!(assign(&[0, 1], &[InCharge, InCharge]), (Some(0), 0));
        assert_eq!(assign(&[0, 1], &[Superseded, InCharge]), (Some(1), 1));
    }

    #[test]
    fn nothing_is_current_when_the_one_that_accepts_connections_has_died() {
        assert_eq!(assign(&[0], &[Superseded, InCharge]), (None, 1));
        assert_eq!(assign(&[1], &[InCharge, InCharge]), (None, 0));
    }

    #[test]
    fn the_newest_is_current_when_the_handover_files_are_lost() {
        assert_eq!(assign(&[0, 1], &[Unreachable, Unreachable]), (Some(1), 1));
    }
}
