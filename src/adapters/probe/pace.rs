//! When a target is probed next.

use std::time::Duration;

use tokio::time::Instant;

const SHORTEST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_WAIT: Duration = Duration::from_secs(365 * 24 * 60 * 60);
/// Targets are spread over this many points of the interval.
const PHASES: u32 = 32;
/// A wake-up costs more than a probe, so this many share a point before the next is used.
const TOGETHER: u32 = 32;

pub(super) struct Pace {
    /// The same for all targets.
    epoch: Instant,
    first_seen: Instant,
    phase: u32,
}

impl Pace {
    /// `earlier` counts the targets that have gone too, or every replacement would get the same phase.
    pub(super) fn new(epoch: Instant, earlier: u32) -> Self {
        let phase = earlier / TOGETHER % PHASES;
        Self {
            epoch,
            first_seen: Instant::now(),
            phase,
        }
    }

    /// A twentieth of the target's age, so that waiting adds little to any start.
    pub(super) fn while_starting(&self, interval: Duration) -> Duration {
        (self.first_seen.elapsed() / 20)
            .min(interval)
            .max(SHORTEST_PAUSE)
    }

    /// The time until the target's next turn.
    pub(super) fn steady(&self, interval: Duration) -> Duration {
        let interval = interval.clamp(SHORTEST_PAUSE, LONGEST_WAIT);
        let elapsed = self.epoch.elapsed() + interval / PHASES * self.phase;
        let into_turn = u64::try_from(elapsed.as_nanos() % interval.as_nanos()).unwrap_or(0);
        interval.saturating_sub(Duration::from_nanos(into_turn))
    }
}

/// An addition that no setting can overflow.
pub(super) fn after(start: Instant, wait: Duration) -> Instant {
    start + wait.min(LONGEST_WAIT)
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[tokio::test(start_paused = true)]
    async fn a_start_is_probed_ever_less_often_up_to_the_interval() {
        let pace = Pace::new(Instant::now(), 0);
        for (wait, pause) in [
            (Duration::ZERO, SHORTEST_PAUSE),
            (SECOND * 2, SECOND / 10),
            (SECOND * 60, SECOND),
        ] {
            advance(wait).await;
            assert_eq!(pace.while_starting(SECOND), pause);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn any_run_of_targets_is_spread_evenly_and_a_few_share_a_turn() {
        let turn = |earlier| Pace::new(Instant::now(), earlier).steady(SECOND);
        assert_eq!(turn(0), turn(9));
        let turns: Vec<_> = (5000..6000).map(turn).collect();
        assert!(
            turns
                .iter()
                .all(|one| turns.iter().filter(|other| *other == one).count() <= 32)
        );
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_probe_does_not_shift_the_next_turn() {
        let pace = Pace::new(Instant::now(), 100);
        advance(pace.steady(SECOND) + SECOND / 4).await;
        assert_eq!(pace.steady(SECOND), SECOND * 3 / 4);
    }
}
