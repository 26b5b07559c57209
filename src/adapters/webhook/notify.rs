//! Delivers notices in the background, in order for each target.

use std::{collections::VecDeque, time::Duration};

use cutover_core::manifest::{Notify, NotifyFormat};
use reqwest::Method;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::{sync::watch, time};
use tracing::warn;

use super::client::{Client, Endpoint};

/// For each target. Beyond it the oldest notice gives way, as the newest say how things stand.
pub(super) const MAX_WAITING: usize = 100;
pub(super) const ATTEMPTS: u32 = 10;
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(10);
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// What a target with the JSON format receives.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Notice {
    pub time: String,
    pub service: String,
    pub kind: String,
    pub revision: String,
    pub message: String,
}

/// Clones share their queues.
#[derive(Clone, Debug)]
pub struct Notifier {
    client: Client,
    /// A queue is here for exactly as long as a task is working through it.
    queues: watch::Sender<Vec<Queue>>,
    first_pause: Duration,
}

#[derive(Debug)]
struct Queue {
    target: Notify,
    waiting: VecDeque<Notice>,
}

impl Notifier {
    pub fn new(client: Client) -> Self {
        Self::with_first_pause(client, FIRST_PAUSE)
    }

    pub(super) fn with_first_pause(client: Client, first_pause: Duration) -> Self {
        Self {
            client,
            queues: watch::Sender::default(),
            first_pause,
        }
    }

    /// Returns at once. It must be called within a tokio runtime.
    pub fn send(&self, targets: &[Notify], notice: Notice) {
        for target in targets {
            let mut is_new = false;
            self.queues.send_modify(|queues| {
                match queues.iter_mut().find(|queue| queue.target == *target) {
                    Some(queue) => queue.push(notice.clone()),
                    None => {
                        queues.push(Queue {
                            target: target.clone(),
                            waiting: [notice.clone()].into(),
                        });
                        is_new = true;
                    }
                }
            });
            if is_new {
                tokio::spawn(self.clone().work_through(target.clone()));
            }
        }
    }

    /// Waits until every notice is delivered or given up, for at most `deadline`.
    pub async fn flush(&self, deadline: Duration) {
        let mut queues = self.queues.subscribe();
        if time::timeout(deadline, queues.wait_for(Vec::is_empty))
            .await
            .is_err()
        {
            warn!(
                targets = self.queues.borrow().len(),
                "some notices are still undelivered"
            );
        }
    }

    async fn work_through(self, target: Notify) {
        while let Some(notice) = self.take_next(&target) {
            if let Err(reason) = self.deliver(&target, &notice).await {
                warn!(service = notice.service, kind = notice.kind, %reason, "gave up on a notice");
            }
        }
    }

    /// Removes the target's queue once it is empty, under the same lock that `send` takes.
    fn take_next(&self, target: &Notify) -> Option<Notice> {
        let mut next = None;
        self.queues.send_modify(|queues| {
            next = queues
                .iter_mut()
                .find(|queue| queue.target == *target)
                .and_then(|queue| queue.waiting.pop_front());
            if next.is_none() {
                queues.retain(|queue| queue.target != *target);
            }
        });
        next
    }

    async fn deliver(&self, target: &Notify, notice: &Notice) -> Result<(), String> {
        let endpoint =
            Endpoint::new(&target.url, &target.headers).map_err(|failure| failure.to_string())?;
        let body = notice.body(target.format);
        let mut attempt = 1;
        loop {
            let answer = self
                .client
                .call(Method::POST, &endpoint, ATTEMPT_TIMEOUT, |post| {
                    post.json(&body)
                })
                .await;
            let (reason, retry_after) = match answer {
                Ok(answer) => match answer.status.as_u16() {
                    200..300 => return Ok(()),
                    408 | 429 | 500.. => (endpoint.describe(&answer), answer.retry_after),
                    _ => return Err(endpoint.describe(&answer)),
                },
                Err(failure) => (failure.to_string(), None),
            };
            if attempt == ATTEMPTS {
                return Err(reason);
            }
            let jittered = cutover_core::base::exponential_backoff(
                self.first_pause,
                attempt - 1,
                LONGEST_PAUSE,
            )
            .mul_f64(0.5 + fastrand::f64() / 2.0);
            time::sleep(
                jittered
                    .max(retry_after.unwrap_or_default())
                    .min(LONGEST_PAUSE),
            )
            .await;
            attempt += 1;
        }
    }
}

impl Queue {
    fn push(&mut self, notice: Notice) {
        if self.waiting.len() >= MAX_WAITING
            && let Some(oldest) = self.waiting.pop_front()
        {
            let host = Endpoint::new(&self.target.url, &self.target.headers)
                .map(|endpoint| endpoint.host())
                .ok();
            warn!(
                service = oldest.service,
                kind = oldest.kind,
                host,
                "dropped a notice, as too many are waiting"
            );
        }
        self.waiting.push_back(notice);
    }
}

impl Notice {
    fn body(&self, format: NotifyFormat) -> Value {
        match format {
            NotifyFormat::Json => json!(self),
            NotifyFormat::Slack => {
                let text = format!(
                    "{} ({}, revision {}): {}",
                    self.service, self.kind, self.revision, self.message
                );
                // Slack's mentions and links are written in angle brackets. The options stop it from
                // finding more of them, or any formatting, in the plain text.
                let text = text
                    .replace('&', "&amp;")
                    .replace('<', "&lt;")
                    .replace('>', "&gt;");
                json!({"text": text, "mrkdwn": false, "parse": "none", "link_names": false, "unfurl_links": false})
            }
        }
    }
}
