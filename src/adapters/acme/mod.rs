//! Gets certificates from ACME authorities, and renews them.

mod challenges;
mod issue;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use cutover_core::{
    base::{digest, exponential_backoff},
    state::{
        layout::Layout,
        observed::{CertificateOrder, OrderState},
        status::printable,
    },
};
use tokio::{
    sync::{Notify, watch},
    task::JoinHandle,
    time::{sleep, timeout},
};

pub use self::challenges::{Challenges, LocalChallenges};
use crate::adapters::{os::system, store};

/// After this, each pause is twice the last. Let's Encrypt allows five failed challenges an hour.
const FIRST_PAUSE: Duration = Duration::from_secs(120);
/// For a failure that no authority counts, such as not reaching it.
const FIRST_SHORT_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(6 * 3600);
const PATIENCE: Duration = Duration::from_secs(300);
/// The clock can be set, and the machine suspended.
const LOOK_AT_CLOCK_EVERY: Duration = Duration::from_secs(60);

pub type States = Arc<BTreeMap<String, OrderState>>;

/// One task for each order.
pub struct CertificateManager {
    desk: Desk,
    tasks: BTreeMap<String, (CertificateOrder, Task)>,
    /// Runs while there is any order.
    answering: Option<Task>,
}

/// What the tasks share.
#[derive(Clone)]
struct Desk {
    layout: Layout,
    challenges: Arc<dyn Challenges>,
    states: watch::Sender<States>,
    wake: Arc<Notify>,
}

struct Task(JoinHandle<()>);

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl CertificateManager {
    /// `wake` is notified whenever [`Self::states`] has changed.
    pub fn new(
        layout: Layout,
        states: States,
        challenges: Arc<dyn Challenges>,
        wake: Arc<Notify>,
    ) -> Self {
        let desk = Desk {
            layout,
            challenges,
            states: watch::channel(states).0,
            wake,
        };
        Self {
            desk,
            tasks: BTreeMap::new(),
            answering: None,
        }
    }

    pub fn states(&self) -> States {
        self.desk.states.borrow().clone()
    }

    /// Works on these orders, and no others.
    pub fn follow(&mut self, orders: Vec<CertificateOrder>) {
        self.tasks.retain(|_, (order, _)| orders.contains(order));
        if orders.is_empty() {
            self.answering = None;
        } else if self
            .answering
            .as_ref()
            .is_none_or(|task| task.0.is_finished())
        {
            let served = challenges::serve(
                &self.desk.layout.acme_socket(),
                self.desk.challenges.clone(),
            );
            let served = served
                .inspect_err(|error| tracing::warn!("cannot answer ACME's challenges: {error}"));
            self.answering = served.ok().map(Task);
        }
        for order in orders.into_iter().filter(|_| self.answering.is_some()) {
            let start = || {
                (
                    order.clone(),
                    Task(tokio::spawn(self.desk.clone().keep(order.clone()))),
                )
            };
            self.tasks.entry(order.key()).or_insert_with(start);
        }
    }
}

impl Desk {
    async fn keep(self, order: CertificateOrder) {
        let key = order.key();
        let hosts = Vec::from_iter(order.acme.hosts.iter().map(String::as_str)).join(", ");
        let mut state = self.states.borrow().get(&key).cloned().unwrap_or_default();
        // An edit may have mended what failed.
        let settings = digest(
            serde_json::to_vec(&(&order.acme, &order.ca)).unwrap_or_default(),
            16,
        );
        if state.error.is_some() && state.tried != settings {
            (state.failures, state.next_try) = (0, system::now());
        }
        let mut uncounted = 0;
        loop {
            while let left @ 1.. = state.next_try.since(system::now()).as_millis() {
                sleep(
                    LOOK_AT_CLOCK_EVERY
                        .min(Duration::from_millis(left.try_into().unwrap_or(u64::MAX))),
                )
                .await;
            }
            let mut was_challenged = false;
            let issuing =
                issue::issue(&order, &self.layout, &*self.challenges, &mut was_challenged);
            let issued = timeout(PATIENCE, issuing)
                .await
                .unwrap_or_else(|_| Err(anyhow::anyhow!("it took too long")));
            match issued {
                Ok((certificate, renew_at)) => {
                    tracing::info!(
                        "got a certificate for {hosts}, good until {}",
                        system::rfc3339(certificate.expires)
                    );
                    let next_try = renew_at.max(system::now() + FIRST_SHORT_PAUSE);
                    state = OrderState {
                        certificate: Some(certificate),
                        next_try,
                        ..OrderState::default()
                    };
                    uncounted = 0;
                }
                Err(error) => {
                    let pause = pause(
                        &mut state.failures,
                        &mut uncounted,
                        was_challenged,
                        fastrand::u32(..),
                    );
                    let trouble = format!(
                        "{error:#}; trying again in {}",
                        humantime::format_duration(pause)
                    );
                    tracing::warn!(
                        "cannot get a certificate for {hosts}: {}",
                        printable(&trouble)
                    );
                    (state.error, state.next_try) = (Some(trouble), system::now() + pause);
                    state.tried.clone_from(&settings);
                }
            }
            if let Err(error) = store::save_order(&self.layout, &key, &state) {
                tracing::warn!("{}", crate::adapters::os::errors::causes(&error));
            }
            self.states.send_modify(|states| {
                drop(Arc::make_mut(states).insert(key.clone(), state.clone()))
            });
            self.wake.notify_one();
        }
    }
}

/// Counts a failure among those of its kind, so that an outage does not lengthen the pause after a
/// challenge. `jitter` is any random number. It spreads out the hosts that failed together.
fn pause(challenges: &mut u32, others: &mut u32, was_challenged: bool, jitter: u32) -> Duration {
    let (first, failures) = if was_challenged {
        (FIRST_PAUSE, challenges)
    } else {
        (FIRST_SHORT_PAUSE, others)
    };
    let pause = exponential_backoff(first, *failures, LONGEST_PAUSE);
    *failures = failures.saturating_add(1);
    Duration::from_secs((pause + pause * (jitter % 64) / 256).as_secs())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn challenges_fail_at_most_five_times_in_the_first_hour_and_tries_never_end() {
        let mut failures = 0;
        let sixth_try: Duration = (0..5).map(|_| pause(&mut failures, &mut 0, true, 0)).sum();
        assert!(sixth_try > Duration::from_secs(3600));
        failures = u32::MAX;
        assert!(pause(&mut failures, &mut 0, true, u32::MAX) < 2 * LONGEST_PAUSE);
    }

    #[test]
    fn an_outage_does_not_lengthen_the_pause_after_a_challenge() {
        let (mut challenges, mut others) = (0, 0);
        let pauses = [false, false, false, true]
            .map(|it| pause(&mut challenges, &mut others, it, 0).as_secs());
        assert_eq!(pauses, [2, 4, 8, 120]);
    }
}
