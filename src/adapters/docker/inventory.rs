//! Keeps a fresh picture of our containers beside the loop, so that a pass needs no call to Docker.
//!
//! Events and listings only say which containers to inspect. Each container is inspected by one
//! caller at a time, so an older answer can never overwrite a newer one.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use bollard::{models::ContainerSummary, query_parameters::EventsOptionsBuilder};
use cutover_core::{
    base::{InstanceId, Timestamp},
    state::observed::ObservedContainer,
};
use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::{
    sync::{Mutex as Turn, Notify},
    task::JoinSet,
    time::{Instant, sleep, timeout},
};

use super::{
    Engine, Error, Result,
    engine::short_id,
    inspect::{FAN_OUT, listed_id},
};
use crate::adapters::os::{errors::causes, system};

const LISTING_INTERVAL: Duration = Duration::from_secs(3);
const LISTING_INTERVAL_IN_TROUBLE: Duration = Duration::from_millis(500);
const FIRST_RECONNECT: Duration = Duration::from_millis(50);
const EVENTS: [&str; 8] = [
    "create",
    "start",
    "die",
    "oom",
    "pause",
    "unpause",
    "destroy",
    "health_status",
];
const EVENTS_AT_ONCE: usize = 64;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct InventorySnapshot {
    /// The last known, in the order of their ids. `None` if Docker has never been listed.
    pub containers: Option<Arc<Vec<ObservedContainer>>>,
    /// Set while Docker does not answer.
    pub error: Option<String>,
}

/// The watch ends when the last clone is dropped.
#[derive(Clone)]
pub struct Inventory {
    watcher: Arc<Watcher>,
    _tasks: Arc<JoinSet<()>>,
}

impl Inventory {
    /// `wake` is notified whenever [`Self::snapshot`] has changed.
    pub fn watch(engine: Engine, wake: Arc<Notify>) -> Self {
        let watcher = Arc::new(Watcher {
            engine,
            wake,
            picture: Mutex::default(),
            turns: Mutex::default(),
            listing: Turn::default(),
            missed_events: AtomicBool::new(false),
            list_now: Notify::new(),
        });
        let mut tasks = JoinSet::new();
        tasks.spawn(watcher.clone().keep_following());
        tasks.spawn(watcher.clone().keep_listing());
        Self {
            watcher,
            _tasks: Arc::new(tasks),
        }
    }

    pub fn snapshot(&self) -> InventorySnapshot {
        self.watcher.picture.lock().snapshot()
    }

    /// Returns once [`Self::snapshot`] shows this container as of now, or shows trouble.
    pub async fn refresh(&self, id: &InstanceId) {
        // A failure has been recorded as trouble.
        let _ = self.watcher.inspect(id).await;
    }

    /// Returns once [`Self::snapshot`] shows all containers as of now, or shows trouble.
    pub async fn relist(&self) {
        self.watcher.relist().await;
    }
}

#[derive(Default)]
struct Picture {
    containers: BTreeMap<InstanceId, ObservedContainer>,
    /// `containers` as handed out, until they change.
    shared: Option<Arc<Vec<ObservedContainer>>>,
    is_complete: bool,
    listing_failure: Option<String>,
    /// Containers whose last inspection failed, and why.
    in_doubt: BTreeMap<InstanceId, String>,
}

impl Picture {
    fn trouble(&self) -> Option<&String> {
        self.listing_failure
            .as_ref()
            .or_else(|| self.in_doubt.values().next())
    }

    fn snapshot(&mut self) -> InventorySnapshot {
        let Self {
            containers,
            shared,
            is_complete,
            ..
        } = self;
        let share = || {
            shared
                .get_or_insert_with(|| Arc::new(containers.values().cloned().collect()))
                .clone()
        };
        InventorySnapshot {
            containers: is_complete.then(share),
            error: self.trouble().cloned(),
        }
    }

    /// Returns whether the containers that are shown have changed.
    fn record(&mut self, id: &InstanceId, container: Option<ObservedContainer>) -> bool {
        self.in_doubt.remove(id);
        if self.containers.get(id) == container.as_ref() {
            return false;
        }
        match container {
            Some(container) => self.containers.insert(id.clone(), container),
            None => self.containers.remove(id),
        };
        self.shared = None;
        self.is_complete
    }
}

struct Watcher {
    engine: Engine,
    wake: Arc<Notify>,
    picture: Mutex<Picture>,
    turns: Mutex<HashMap<InstanceId, Weak<Turn<()>>>>,
    listing: Turn<()>,
    /// A listing does not show that a container was restarted, so all must be inspected.
    missed_events: AtomicBool,
    list_now: Notify,
}

impl Watcher {
    async fn keep_listing(self: Arc<Self>) {
        loop {
            self.relist().await;
            let in_trouble = self.picture.lock().trouble().is_some();
            if !in_trouble {
                // Asked ahead of need, to keep it off the first start's path. A start asks again.
                let _ = timeout(LISTING_INTERVAL, self.engine.log_driver()).await;
            }
            let pause = if in_trouble {
                LISTING_INTERVAL_IN_TROUBLE
            } else {
                LISTING_INTERVAL
            };
            let _ = timeout(pause, self.list_now.notified()).await;
        }
    }

    async fn keep_following(self: Arc<Self>) {
        let mut pause = FIRST_RECONNECT;
        let mut since = system::now();
        loop {
            let began = Instant::now();
            if let Err(error) = self.follow(since).await {
                tracing::debug!("{}", causes(&error));
            }
            if began.elapsed() > LISTING_INTERVAL {
                pause = FIRST_RECONNECT;
            }
            sleep(pause).await;
            pause = (pause * 2).min(LISTING_INTERVAL);
            // The listing covers all before this moment, and Docker replays all after it.
            since = system::now();
            self.missed_events.store(true, Ordering::SeqCst);
            self.list_now.notify_one();
        }
    }

    /// Silence is normal on this stream; a hung engine shows in the listing.
    async fn follow(&self, since: Timestamp) -> Result<()> {
        let operation = "follow Docker's events";
        let mut filters = self.engine.owner_filter();
        filters.insert("type", vec!["container".to_owned()]);
        filters.insert("event", EVENTS.map(String::from).into());
        let since = format!("{}.{:03}000000", since.0 / 1000, since.0 % 1000);
        let options = EventsOptionsBuilder::new()
            .since(&since)
            .filters(&filters)
            .build();
        let events = self.engine.client(operation).await?.events(Some(options));
        let inspections = events.try_for_each_concurrent(EVENTS_AT_ONCE, |event| async move {
            if let Some(id) = event.actor.and_then(|actor| actor.id) {
                // A failure has been recorded as trouble.
                let _ = self.inspect(&short_id(&id)).await;
            }
            Ok(())
        });
        inspections
            .await
            .map_err(|error| Error::new(operation, error))
    }

    async fn relist(&self) {
        let _turn = self.listing.lock().await;
        let everything = self.missed_events.swap(false, Ordering::SeqCst);
        let outcome = self.catch_up(everything).await;
        if outcome.is_err() {
            self.missed_events.store(true, Ordering::SeqCst);
        }
        self.edit(|picture| {
            picture.listing_failure = outcome.as_ref().err().map(|error| causes(error));
            outcome.is_ok() && !std::mem::replace(&mut picture.is_complete, true)
        });
    }

    async fn catch_up(&self, everything: bool) -> Result<()> {
        let suspects = self.suspects(&self.engine.summaries().await?, everything);
        let inspect = |id| async move { self.inspect(&id).await };
        stream::iter(suspects)
            .map(Ok)
            .try_for_each_concurrent(FAN_OUT, inspect)
            .await
    }

    /// The containers on which the listing and the picture may differ.
    fn suspects(&self, listing: &[ContainerSummary], everything: bool) -> BTreeSet<InstanceId> {
        let picture = self.picture.lock();
        let mut suspects: BTreeSet<_> = picture.containers.keys().cloned().collect();
        for (id, summary) in listing
            .iter()
            .filter_map(|summary| Some((listed_id(summary)?, summary)))
        {
            match picture.containers.get(&id) {
                Some(seen) if !everything && self.engine.agrees(summary, seen) => {
                    suspects.remove(&id)
                }
                _ => suspects.insert(id),
            };
        }
        suspects.extend(picture.in_doubt.keys().cloned());
        suspects
    }

    async fn inspect(&self, id: &InstanceId) -> Result<()> {
        let _turn = self.turn(id).lock_owned().await;
        let answer = self.engine.see(id).await;
        self.edit(|picture| match &answer {
            Ok(container) => picture.record(id, container.clone()),
            Err(error) => {
                picture.in_doubt.insert(id.clone(), causes(error));
                false
            }
        });
        answer.map(drop)
    }

    fn turn(&self, id: &InstanceId) -> Arc<Turn<()>> {
        let mut turns = self.turns.lock();
        turns.retain(|_, turn| turn.strong_count() > 0);
        let turn = turns.get(id).and_then(Weak::upgrade).unwrap_or_default();
        turns.insert(id.clone(), Arc::downgrade(&turn));
        turn
    }

    /// `change` returns whether it changed the containers that are shown.
    fn edit(&self, change: impl FnOnce(&mut Picture) -> bool) {
        let mut picture = self.picture.lock();
        let trouble = picture.trouble().cloned();
        if change(&mut picture) || picture.trouble() != trouble.as_ref() {
            self.wake.notify_one();
        }
    }
}
