//! ACME's answers, shared so that an authority may ask any host behind a name.

use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::{sync::Semaphore, time::timeout};

use super::{
    Error, Fleet,
    format::{decode, encode},
    keys,
};
use crate::adapters::{
    acme::{Challenges, LocalChallenges},
    kv::Write,
};

/// The answer of a host that dies goes after this long.
const LIFETIME: Duration = Duration::from_secs(600);
const PATIENCE: Duration = Duration::from_secs(5);
/// Anyone can ask for a token, and must not be able to load the store through this host.
const LOOKUPS_AT_ONCE: usize = 2;
const LONGEST_TOKEN: usize = 128;

pub struct SharedChallenges {
    fleet: Fleet,
    own: LocalChallenges,
    lookups: Semaphore,
}

impl SharedChallenges {
    pub fn new(fleet: Fleet) -> Self {
        Self {
            fleet,
            own: LocalChallenges::default(),
            lookups: Semaphore::new(LOOKUPS_AT_ONCE),
        }
    }

    async fn share(&self, token: &str, answer: &str) -> Result<(), Error> {
        let Some(key) = key(token) else { return Ok(()) };
        let lease = self.fleet.store.grant(LIFETIME).await?;
        Ok(self
            .fleet
            .store
            .write(&[Write::Hold(key, encode(&answer), lease)])
            .await?)
    }

    async fn fetch(&self, token: &str) -> Option<String> {
        let (key, _turn) = (key(token)?, self.lookups.acquire().await.ok()?);
        decode(&key, &self.fleet.store.get(&key).await.ok()??.value).ok()
    }
}

/// `None` for what cannot be a token, which is base64url.
fn key(token: &str) -> Option<String> {
    let is_plain = token
        .bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
    (is_plain && (1..=LONGEST_TOKEN).contains(&token.len()))
        .then(|| format!("{}{token}", keys::CHALLENGES))
}

impl Challenges for SharedChallenges {
    /// With the store down it goes ahead all the same: this may be the only host behind the name.
    fn publish<'a>(&'a self, token: &'a str, answer: &'a str) -> BoxFuture<'a, anyhow::Result<()>> {
        Box::pin(async move {
            if !matches!(
                timeout(PATIENCE, self.share(token, answer)).await,
                Ok(Ok(()))
            ) {
                tracing::warn!(
                    "the store did not take an ACME challenge, so only this host can answer it"
                );
            }
            self.own.publish(token, answer).await
        })
    }

    fn look_up<'a>(&'a self, token: &'a str) -> BoxFuture<'a, Option<String>> {
        Box::pin(async move {
            match self.own.look_up(token).await {
                None => timeout(PATIENCE, self.fetch(token)).await.ok().flatten(),
                found => found,
            }
        })
    }

    fn withdraw<'a>(&'a self, token: &'a str) -> BoxFuture<'a, ()> {
        Box::pin(async move {
            self.own.withdraw(token).await;
            let deletion = Vec::from_iter(key(token).map(Write::Delete));
            let _ = timeout(PATIENCE, self.fleet.store.write(&deletion)).await;
        })
    }
}
