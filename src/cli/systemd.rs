//! Tells systemd how the controller is doing. Without `NOTIFY_SOCKET` it does nothing.

use std::{convert::Infallible, env, sync::Arc, time::Duration};

use cutover_core::state::status::summary;
use sd_notify::NotifyState;
use tokio::time::sleep;

use crate::controller::{Metrics, Statuses};

/// Statuses can follow each other within milliseconds.
const SUMMARY_EVERY: Duration = Duration::from_millis(250);

pub fn start(statuses: Statuses, vitals: Arc<Metrics>) {
    if env::var_os("NOTIFY_SOCKET").is_some() {
        tokio::spawn(report(statuses));
    }
    if let Some(limit) = sd_notify::watchdog_enabled() {
        tokio::spawn(async move {
            feed_watchdog(limit, &vitals, || tell(&[NotifyState::Watchdog])).await
        });
    }
}

pub fn stopping() {
    tell(&[NotifyState::Stopping]);
}

/// Ready means that the first pass is over and commands are answered. It does not mean converged: a
/// bad image must not fail the unit that would repair it.
async fn report(mut statuses: Statuses) {
    let mut told = None;
    loop {
        let line = statuses.borrow_and_update().as_deref().map(summary);
        if let Some(line) = line.filter(|line| told.as_ref() != Some(line)) {
            let ready = told.is_none().then_some(NotifyState::Ready);
            tell(
                &ready
                    .into_iter()
                    .chain([NotifyState::Status(&line)])
                    .collect::<Vec<_>>(),
            );
            told = Some(line);
            sleep(SUMMARY_EVERY).await;
        }
        if statuses.changed().await.is_err() {
            return;
        }
    }
}

/// This task outlives a loop that hangs, so it speaks only for turns that the loop has really taken.
async fn feed_watchdog(limit: Duration, vitals: &Metrics, mut feed: impl FnMut()) -> Infallible {
    let period = limit / 4;
    loop {
        sleep(period).await;
        if vitals
            .since_last_iteration()
            .is_some_and(|idle| idle <= period)
        {
            feed();
        }
    }
}

fn tell(states: &[NotifyState]) {
    if let Err(error) = sd_notify::notify(states) {
        tracing::debug!("cannot notify systemd: {error}");
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_watchdog_starves_when_the_loop_stops_turning() {
        let (vitals, feeds) = (Metrics::default(), Cell::new(0));
        let turn_and_then_hang = async {
            for _ in 0..61 {
                vitals.record_iteration();
                sleep(Duration::from_secs(1)).await;
            }
            assert_eq!(feeds.get(), 4);
            sleep(Duration::from_secs(600)).await;
        };
        tokio::select! {
            never = feed_watchdog(Duration::from_secs(60), &vitals, || feeds.set(feeds.get() + 1)) => match never {},
            () = turn_and_then_hang => {}
        }
        assert!(feeds.get() <= 5, "fed {} times", feeds.get());
    }
}
