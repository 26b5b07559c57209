//! Keeps a copy of a prefix up to date, through every kind of failure.

use std::sync::Arc;

use futures_util::{Stream, stream};
use tokio::{sync::watch, time::Instant};

use super::{Backend, Backoff, Listing, Store};

/// What is known of a prefix.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Seen {
    /// `None` until the store has answered once. A failure leaves it as it was.
    pub listing: Option<Arc<Listing>>,
    /// Why the listing may be out of date.
    pub trouble: Option<String>,
}

/// Where a backend puts what it learns.
pub(super) struct Mirror(watch::Sender<Seen>);

impl Mirror {
    pub fn replace(&self, listing: Listing) {
        let seen = Seen {
            listing: Some(Arc::new(listing)),
            trouble: None,
        };
        self.0
            .send_if_modified(|old| std::mem::replace(old, seen) != *old);
    }

    pub fn edit(&self, edit: impl FnOnce(&mut Listing)) {
        self.0
            .send_modify(|seen| edit(Arc::make_mut(seen.listing.get_or_insert_default())));
    }

    fn fail(&self, trouble: String) {
        self.0
            .send_if_modified(|seen| seen.trouble.replace(trouble) != seen.trouble);
    }
}

impl Store {
    /// Watches `prefix` until the last receiver is dropped. A receiver sees whole transactions in
    /// order, and may miss some in between.
    pub fn follow(&self, prefix: &str) -> watch::Receiver<Seen> {
        let (sender, receiver) = watch::channel(Seen::default());
        let (backend, prefix, mirror) = (self.backend.clone(), self.key(prefix), Mirror(sender));
        tokio::spawn(async move {
            tokio::select! {
                () = mirror.0.closed() => {}
                () = keep_up(&backend, &prefix, &mirror) => {}
            }
        });
        receiver
    }
}

/// Turns a watch into a stream, which yields the listing after each change, or the error while the
/// store is failing.
pub fn listings(
    receiver: watch::Receiver<Seen>,
) -> impl Stream<Item = Result<Arc<Listing>, String>> {
    stream::unfold(receiver, |mut receiver| async move {
        loop {
            receiver.changed().await.ok()?;
            let Seen { listing, trouble } = receiver.borrow_and_update().clone();
            match (trouble, listing) {
                (Some(trouble), _) => return Some((Err(trouble), receiver)),
                (None, Some(listing)) => return Some((Ok(listing), receiver)),
                (None, None) => {}
            }
        }
    })
}

/// Each round begins with a full listing, so it does not matter what was missed or compacted.
async fn keep_up(backend: &Backend, prefix: &str, mirror: &Mirror) {
    let mut backoff = Backoff::default();
    loop {
        let began = Instant::now();
        let ended = match backend {
            Backend::Etcd(etcd) => etcd.watch(prefix, mirror).await,
            Backend::Consul(consul) => consul.watch(prefix, mirror).await,
        };
        if began.elapsed() > 4 * Backoff::LONGEST {
            backoff.reset();
        }
        if let Err(error) = ended {
            mirror.fail(error.to_string());
        }
        backoff.wait().await;
    }
}
