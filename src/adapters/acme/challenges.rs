//! The answers to HTTP-01 challenges, which Envoy fetches from the controller.

use std::{collections::HashMap, fs, io, path::Path, sync::Arc, time::Duration};

use axum::{
    Router,
    extract::State,
    http::{StatusCode, Uri},
};
use cutover_core::xds::CHALLENGE_PREFIX;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::{net::UnixListener, task::JoinHandle};

const PATIENCE: Duration = Duration::from_secs(30);

/// Where answers are kept. An authority may ask any host behind a name, so hosts that share a name
/// must share this.
pub trait Challenges: Send + Sync {
    /// Returns once [`Self::look_up`] gives `answer` wherever it is called.
    fn publish<'a>(&'a self, token: &'a str, answer: &'a str) -> BoxFuture<'a, anyhow::Result<()>>;

    fn look_up<'a>(&'a self, token: &'a str) -> BoxFuture<'a, Option<String>>;

    fn withdraw<'a>(&'a self, token: &'a str) -> BoxFuture<'a, ()>;
}

/// For a host on its own.
#[derive(Default)]
pub struct LocalChallenges(Mutex<HashMap<String, String>>);

impl LocalChallenges {
    fn with<T>(&self, change: impl FnOnce(&mut HashMap<String, String>) -> T) -> T {
        change(&mut self.0.lock())
    }
}

impl Challenges for LocalChallenges {
    fn publish<'a>(&'a self, token: &'a str, answer: &'a str) -> BoxFuture<'a, anyhow::Result<()>> {
        self.with(|answers| answers.insert(token.to_owned(), answer.to_owned()));
        Box::pin(async { Ok(()) })
    }

    fn look_up<'a>(&'a self, token: &'a str) -> BoxFuture<'a, Option<String>> {
        Box::pin(async move { self.with(|answers| answers.get(token).cloned()) })
    }

    fn withdraw<'a>(&'a self, token: &'a str) -> BoxFuture<'a, ()> {
        Box::pin(async move { drop(self.with(|answers| answers.remove(token))) })
    }
}

pub fn serve(socket: &Path, challenges: Arc<dyn Challenges>) -> io::Result<JoinHandle<()>> {
    let _ = fs::remove_file(socket);
    let listener = UnixListener::bind(socket)?;
    Ok(tokio::spawn(crate::adapters::os::serve::serve(
        listener,
        Router::new().fallback(answer).with_state(challenges),
        PATIENCE,
    )))
}

async fn answer(
    State(challenges): State<Arc<dyn Challenges>>,
    uri: Uri,
) -> Result<String, StatusCode> {
    let token = uri
        .path()
        .strip_prefix(CHALLENGE_PREFIX)
        .unwrap_or_default();
    challenges.look_up(token).await.ok_or(StatusCode::NOT_FOUND)
}
