//! Exponential backoff with jitter, so that hosts that lost the store at the same time do not all
//! reconnect at the same time.

use std::time::Duration;

use cutover_core::base::exponential_backoff;
use tokio::time::sleep;

pub struct Backoff {
    failures: u32,
    max: Duration,
}

impl Default for Backoff {
    fn default() -> Self {
        Self::with_max(Self::DEFAULT_MAX)
    }
}

impl Backoff {
    const INITIAL: Duration = Duration::from_millis(200);
    pub(super) const DEFAULT_MAX: Duration = Duration::from_secs(5);

    pub fn with_max(max: Duration) -> Self {
        Self { failures: 0, max }
    }

    pub fn reset(&mut self) {
        self.failures = 0;
    }

    /// Sleeps after a failure. Each call sleeps for longer, up to the maximum, until
    /// [`Self::reset`].
    pub async fn wait(&mut self) {
        let limit = exponential_backoff(Self::INITIAL, self.failures, self.max);
        self.failures = self.failures.saturating_add(1);
        sleep(limit.mul_f64(0.25 + 0.75 * fastrand::f64())).await;
    }
}
