//! Saves memory and events on a thread of its own, so that no route change waits for the disk.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        mpsc::{self, Receiver, RecvTimeoutError, Sender},
    },
    thread,
    time::Duration,
};

use cutover_core::{
    base::ServiceName,
    state::{layout::Layout, stored::Update},
};
use tokio::sync::{Notify, watch};

use super::{Error, Event, events, save};
use crate::adapters::os::errors::causes;

const RETRY_AFTER: Duration = Duration::from_millis(500);
/// While the disk refuses them, the oldest events beyond these are dropped.
const MOST_UNSAVED_EVENTS: usize = 10_000;

pub struct Saver {
    batches: Sender<Batch>,
    sent: u64,
    progress: watch::Receiver<Progress>,
}

struct Batch {
    updates: Vec<Update>,
    events: Vec<Event>,
}

#[derive(Clone, Default)]
struct Progress {
    /// How many batches have been tried.
    tried: u64,
    /// Why some of them are not on disk.
    trouble: Option<String>,
}

impl Saver {
    /// `wake` is notified after each try.
    pub fn start(layout: Layout, wake: Arc<Notify>) -> Result<Self, Error> {
        let (batches, queue) = mpsc::channel();
        let (report, progress) = watch::channel(Progress::default());
        let root = layout.root().to_owned();
        let thread = thread::Builder::new().name("saver".to_owned());
        thread
            .spawn(move || keep_saving(&layout, &queue, &report, &wake))
            .map_err(Error::io("start saving to", &root))?;
        Ok(Self {
            batches,
            sent: 0,
            progress,
        })
    }

    pub fn save(&mut self, updates: Vec<Update>, events: Vec<Event>) {
        if (!updates.is_empty() || !events.is_empty())
            && self.batches.send(Batch { updates, events }).is_ok()
        {
            self.sent += 1;
        }
    }

    pub fn is_behind(&self) -> bool {
        self.progress.borrow().tried < self.sent
    }

    pub fn error(&self) -> Option<String> {
        self.progress.borrow().trouble.clone()
    }

    /// Ends once all that has been handed over so far is on disk, or could not be written.
    pub fn saved(&self) -> impl Future<Output = Result<(), String>> + Send + use<> {
        let (mut progress, sent) = (self.progress.clone(), self.sent);
        async move {
            let progress = progress.wait_for(|progress| progress.tried >= sent).await;
            progress
                .map_err(|_| "the state is no longer being saved".to_owned())?
                .trouble
                .clone()
                .map_or(Ok(()), Err)
        }
    }
}

fn keep_saving(
    layout: &Layout,
    queue: &Receiver<Batch>,
    report: &watch::Sender<Progress>,
    wake: &Notify,
) {
    // By service, so that only the latest of each is written. `None` is the host.
    let mut updates: BTreeMap<Option<ServiceName>, Update> = BTreeMap::new();
    let mut unsaved_events = Vec::new();
    let mut progress = Progress::default();
    loop {
        let first = match queue.recv_timeout(if progress.trouble.is_some() {
            RETRY_AFTER
        } else {
            Duration::MAX
        }) {
            Err(RecvTimeoutError::Disconnected) => return,
            received => received.ok(),
        };
        for batch in first.into_iter().chain(queue.try_iter()) {
            progress.tried += 1;
            unsaved_events.extend(batch.events);
            updates.extend(batch.updates.into_iter().map(|update| match &update {
                Update::Host(_) => (None, update),
                Update::Service(name, _) => (Some(name.clone()), update),
            }));
        }
        let mut error = None;
        updates.retain(|_, update| {
            save(layout, update)
                .map_err(|failure| error = Some(failure))
                .is_err()
        });
        if !unsaved_events.is_empty() {
            match events::append(layout, &unsaved_events) {
                Ok(()) => unsaved_events.clear(),
                Err(failure) => error = error.or(Some(failure)),
            }
            unsaved_events.drain(..unsaved_events.len().saturating_sub(MOST_UNSAVED_EVENTS));
        }
        progress.trouble = error.map(|error| causes(&error));
        report.send_replace(progress.clone());
        wake.notify_one();
    }
}
