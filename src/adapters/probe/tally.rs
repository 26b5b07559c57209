//! Turns a run of passes and misses into a condition.

use cutover_core::{
    base::{Address, Timestamp},
    manifest::Health,
    state::observed::ProbeState,
};

pub(super) struct Tally {
    condition: Option<ProbeState>,
    /// Where Envoy already sent traffic when the target was first seen.
    serving: Option<Address>,
    passes: u32,
    misses: u32,
}

impl Tally {
    pub(super) fn new(serving: Option<Address>) -> Self {
        Self {
            condition: None,
            serving,
            passes: 0,
            misses: 0,
        }
    }

    pub(super) fn condition(&self) -> Option<&ProbeState> {
        self.condition.as_ref()
    }

    /// Where traffic is taken to go, if the target is not known to be failing.
    pub(super) fn trusted_address(&self) -> Option<&Address> {
        match &self.condition {
            Some(ProbeState::Ready { address }) => Some(address),
            Some(_) => None,
            None => self.serving.as_ref(),
        }
    }

    pub(super) fn pass(&mut self, address: Address, health: &Health) {
        (self.passes, self.misses) = (self.passes.saturating_add(1), 0);
        if self.passes >= health.successes || self.trusted_address().is_some() {
            self.condition = Some(ProbeState::Ready { address });
        } else {
            self.condition
                .get_or_insert(ProbeState::Starting { finding: None });
        }
    }

    pub(super) fn miss(&mut self, finding: String, refused: bool, health: &Health, now: Timestamp) {
        (self.passes, self.misses) = (0, self.misses.saturating_add(1));
        self.condition = Some(match (&self.condition, self.trusted_address()) {
            (Some(ProbeState::Failing { address, since, .. }), _) => ProbeState::Failing {
                address: address.clone(),
                finding,
                since: *since,
                refused,
            },
            (_, Some(_)) if !refused && self.misses < health.failures => return,
            (_, Some(address)) => ProbeState::Failing {
                address: address.clone(),
                finding,
                since: now,
                refused,
            },
            (_, None) => ProbeState::Starting {
                finding: Some(if refused { finding + " yet" } else { finding }),
            },
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Plays `+` (a pass), `-` (a miss) and `x` (a refusal), and gives each condition's initial.
    fn play(is_serving: bool, probes: &str) -> String {
        let (address, health) = (Address::Unix("/a".into()), Health::default());
        let mut tally = Tally::new(is_serving.then(|| address.clone()));
        let step = |probe| {
            match probe {
                '+' => tally.pass(address.clone(), &health),
                _ => tally.miss("no".to_owned(), probe == 'x', &health, Timestamp(0)),
            }
            match tally.condition() {
                None => '.',
                Some(ProbeState::Starting { .. }) => 'S',
                Some(ProbeState::Ready { .. }) => 'R',
                Some(ProbeState::Failing { .. }) => 'F',
            }
        };
        probes.chars().map(step).collect()
    }

    #[test]
    fn only_runs_without_a_break_change_the_condition() {
        assert_eq!(play(false, "x++-+++--+---++-+++"), "SSSSSSRRRRRRFFFFFFR");
    }

    #[test]
    fn a_refusal_fails_a_ready_target_at_once() {
        assert_eq!(play(false, "+++x"), "SSRF");
    }

    #[test]
    fn a_serving_target_is_never_starting() {
        assert_eq!(
            ["--+", "---+", "x"].map(|probes| play(true, probes)),
            ["..R", "..FF", "F"]
        );
    }
}
