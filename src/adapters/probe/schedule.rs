//! Decides when a target is probed next: rapidly while it starts, and then once in each interval.

use std::time::Duration;

use tokio::time::Instant;

const MIN_DELAY: Duration = Duration::from_millis(2);
/// Caps a configured duration, so that adding it to an instant cannot overflow.
const MAX_DELAY: Duration = Duration::from_secs(365 * 24 * 60 * 60);
/// The interval is divided into this many phases, and the targets are spread over them.
const PHASES: u32 = 32;
/// Waking the runtime costs more than a probe does, so this many targets share a phase before the
/// next phase is used.
const TARGETS_PER_PHASE: u32 = 32;

pub(super) struct Schedule {
    /// The instant from which intervals are counted. It is the same for all targets.
    epoch: Instant,
    first_seen: Instant,
    phase: u32,
}

impl Schedule {
    /// `index` is the number of targets that were added before this one. It includes those that
    /// have been removed since, because otherwise every replacement would get the same phase.
    pub(super) fn new(epoch: Instant, index: u32) -> Self {
        let phase = index / TARGETS_PER_PHASE % PHASES;
        Self {
            epoch,
            first_seen: Instant::now(),
            phase,
        }
    }

    /// The delay between probes of a starting target. It is a twentieth of the target's age, so
    /// that the delay adds little to a start, whether that is quick or slow.
    pub(super) fn while_starting(&self, interval: Duration) -> Duration {
        (self.first_seen.elapsed() / 20)
            .min(interval)
            .max(MIN_DELAY)
    }

    /// The delay until the target's phase comes round again.
    pub(super) fn steady(&self, interval: Duration) -> Duration {
        let interval = interval.clamp(MIN_DELAY, MAX_DELAY);
        let elapsed = self.epoch.elapsed() + interval / PHASES * self.phase;
        let into_interval = u64::try_from(elapsed.as_nanos() % interval.as_nanos()).unwrap_or(0);
        interval.saturating_sub(Duration::from_nanos(into_interval))
    }
}

/// Returns `start + wait`, with `wait` capped so that no configured value can overflow.
pub(super) fn deadline_after(start: Instant, wait: Duration) -> Instant {
    start + wait.min(MAX_DELAY)
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[tokio::test(start_paused = true)]
    async fn a_start_is_probed_ever_less_often_up_to_the_interval() {
        let schedule = Schedule::new(Instant::now(), 0);
        for (wait, delay) in [
            (Duration::ZERO, MIN_DELAY),
            (SECOND * 2, SECOND / 10),
            (SECOND * 60, SECOND),
        ] {
            advance(wait).await;
            assert_eq!(schedule.while_starting(SECOND), delay);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn any_run_of_targets_is_spread_evenly_and_a_few_share_a_phase() {
        let delay = |index| Schedule::new(Instant::now(), index).steady(SECOND);
        assert_eq!(delay(0), delay(9));
        let delays: Vec<_> = (5000..6000).map(delay).collect();
        assert!(
            delays
                .iter()
                .all(|one| delays.iter().filter(|other| *other == one).count() <= 32)
        );
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_probe_does_not_shift_the_next_one() {
        let schedule = Schedule::new(Instant::now(), 100);
        advance(schedule.steady(SECOND) + SECOND / 4).await;
        assert_eq!(schedule.steady(SECOND), SECOND * 3 / 4);
    }
}
