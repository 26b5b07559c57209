//! Tells systemd how the controller is doing. Without `NOTIFY_SOCKET` it does nothing.

use std::{convert::Infallible, env, sync::Arc, time::Duration};

use cutover_core::state::status::summary;
use sd_notify::NotifyState;
use tokio::time::sleep;

use crate::controller::{Metrics, Statuses};

/// Limits how often the status line is sent, since statuses can follow each other within
/// milliseconds.
const MIN_SUMMARY_INTERVAL: Duration = Duration::from_millis(250);

pub fn start(statuses: Statuses, metrics: Arc<Metrics>) {
    if env::var_os("NOTIFY_SOCKET").is_some() {
        tokio::spawn(report(statuses));
    }
    if let Some(limit) = sd_notify::watchdog_enabled() {
        tokio::spawn(async move {
            ping_watchdog(limit, &metrics, || notify(&[NotifyState::Watchdog])).await
        });
    }
}

pub fn stopping() {
    notify(&[NotifyState::Stopping]);
}

/// Sends the status line whenever it changes, and `READY=1` with the first one.
///
/// Ready means that the first pass is over and commands are answered. It does not mean converged,
/// because a bad image must not fail the unit of the controller that could repair it.
async fn report(mut statuses: Statuses) {
    let mut last_sent = None;
    loop {
        let line = statuses.borrow_and_update().as_deref().map(summary);
        if let Some(line) = line.filter(|line| last_sent.as_ref() != Some(line)) {
            if last_sent.is_none() {
                notify(&[NotifyState::Ready, NotifyState::Status(&line)]);
            } else {
                notify(&[NotifyState::Status(&line)]);
            }
            last_sent = Some(line);
            sleep(MIN_SUMMARY_INTERVAL).await;
        }
        if statuses.changed().await.is_err() {
            return;
        }
    }
}

/// Pings the watchdog, but only while the controller's loop is making iterations. This task would
/// keep running if the loop hung, and must not hide that from systemd.
async fn ping_watchdog(limit: Duration, metrics: &Metrics, mut ping: impl FnMut()) -> Infallible {
    let period = limit / 4;
    loop {
        sleep(period).await;
        if metrics
            .since_last_iteration()
            .is_some_and(|idle| idle <= period)
        {
            ping();
        }
    }
}

fn notify(states: &[NotifyState]) {
    if let Err(error) = sd_notify::notify(states) {
        tracing::debug!("cannot notify systemd: {error}");
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_watchdog_gets_no_ping_once_the_loop_hangs() {
        let (metrics, pings) = (Metrics::default(), Cell::new(0));
        let iterate_and_then_hang = async {
            for _ in 0..61 {
                metrics.record_iteration();
                sleep(Duration::from_secs(1)).await;
            }
            assert_eq!(pings.get(), 4);
            sleep(Duration::from_secs(600)).await;
        };
        tokio::select! {
            never = ping_watchdog(Duration::from_secs(60), &metrics, || pings.set(pings.get() + 1)) => match never {},
            () = iterate_and_then_hang => {}
        }
        assert!(pings.get() <= 5, "pinged {} times", pings.get());
    }
}
