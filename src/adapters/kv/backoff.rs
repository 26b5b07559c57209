//! Growing, random pauses, so that hosts which lost the store together do not return together.

use std::time::Duration;

use cutover_core::base::exponential_backoff;
use tokio::time::sleep;

pub struct Backoff {
    failures: u32,
    longest: Duration,
}

impl Default for Backoff {
    fn default() -> Self {
        Self::within(Self::LONGEST)
    }
}

impl Backoff {
    const FIRST: Duration = Duration::from_millis(200);
    pub(super) const LONGEST: Duration = Duration::from_secs(5);

    pub fn within(longest: Duration) -> Self {
        Self {
            failures: 0,
            longest,
        }
    }

    pub fn reset(&mut self) {
        self.failures = 0;
    }

    pub async fn wait(&mut self) {
        let limit = exponential_backoff(Self::FIRST, self.failures, self.longest);
        self.failures = self.failures.saturating_add(1);
        sleep(limit.mul_f64(0.25 + 0.75 * fastrand::f64())).await;
    }
}
