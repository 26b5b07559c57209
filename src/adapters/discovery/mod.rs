//! Looks up the servers of versions with `discover`, and keeps the answers fresh beside the loop.

mod dns;
mod list;
mod stores;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    sync::Arc,
};

use cutover_core::{
    manifest::{Discover, Endpoint},
    state::observed::{Lookup, Lookups},
};
use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use tokio::sync::{Notify, watch};

use crate::{
    adapters::{os::errors::causes, source::FollowedFiles},
    fleet::Fleet,
};

/// As many as `endpoints` may list.
const MOST_SERVERS: usize = 1000;
const LARGEST_FILE: usize = 1 << 20;

type Answer = Result<BTreeSet<Endpoint>, String>;

/// Dropping it ends all lookups.
pub struct Discovery {
    /// The fleet that the manifests come from, if they come from one.
    home: Option<Fleet>,
    wake: Arc<Notify>,
    file_changed: Arc<Notify>,
    /// Made on first need, since it costs an inotify instance.
    watcher: Option<FollowedFiles>,
    /// Each has `None` until its first answer.
    files: BTreeMap<PathBuf, Option<Lookup>>,
    /// Dropping a receiver ends its task.
    tasks: BTreeMap<Discover, watch::Receiver<Option<Lookup>>>,
}

impl Discovery {
    /// `wake` is notified when [`Self::lookups`] has changed, and `file_changed` when it is time
    /// for [`Self::read_files`].
    pub fn new(home: Option<Fleet>, wake: Arc<Notify>, file_changed: Arc<Notify>) -> Self {
        Self {
            home,
            wake,
            file_changed,
            watcher: None,
            files: BTreeMap::new(),
            tasks: BTreeMap::new(),
        }
    }

    /// Looks these up from now on, and forgets all others.
    pub fn follow(&mut self, sources: &BTreeSet<Discover>) {
        self.tasks.retain(|source, _| sources.contains(source));
        let mut files = BTreeMap::new();
        for source in sources
            .iter()
            .filter(|source| !self.tasks.contains_key(source))
            .collect::<Vec<_>>()
        {
            let answers = match source {
                Discover::File(path) => {
                    files.insert(path.clone(), self.files.get(path).cloned().flatten());
                    continue;
                }
                Discover::Dns { host, port } => Ok(dns::answers(host.clone(), *port).boxed()),
                Discover::Consul(name) => {
                    stores::consul(name, self.home.as_ref().map(Fleet::store))
                }
                Discover::Etcd(prefix) => {
                    stores::etcd(prefix, self.home.as_ref().map(Fleet::store))
                }
                Discover::Fleet { service, version } => {
                    stores::fleet(service.clone(), version.clone(), self.home.as_ref())
                }
            };
            let answers = answers.unwrap_or_else(|error| stream::iter([Err(error)]).boxed());
            self.tasks
                .insert(source.clone(), keep_latest(answers, self.wake.clone()));
        }
        if !files.keys().eq(self.files.keys()) {
            self.files = files;
            self.read_files();
            self.wake.notify_one();
        }
    }

    /// Blocks. Files are read by the loop itself, so that `cutover wait` takes in an edit that was
    /// made just before it.
    pub fn read_files(&mut self) {
        if self.files.is_empty() {
            return self.watcher = None;
        }
        let changed = self.file_changed.clone();
        let watcher = self
            .watcher
            .take()
            .map_or_else(|| FollowedFiles::new(move || changed.notify_one()), Ok);
        match watcher {
            Ok(watcher) => {
                let paths = self.files.keys().cloned().collect();
                for (path, bytes) in self.watcher.insert(watcher).read(&paths, LARGEST_FILE) {
                    self.files.insert(
                        path,
                        Some(bounded(bytes.and_then(|bytes| list::parse(&bytes)))),
                    );
                }
            }
            Err(error) => self
                .files
                .values_mut()
                .for_each(|lookup| *lookup = Some(Err(causes(&error)))),
        }
    }

    pub fn lookups(&self) -> Lookups {
        let files = self
            .files
            .iter()
            .map(|(path, lookup)| (Discover::File(path.clone()), lookup.clone()));
        let others = self
            .tasks
            .iter()
            .map(|(source, lookup)| (source.clone(), lookup.borrow().clone()));
        files
            .chain(others)
            .filter_map(|(source, lookup)| Some((source, lookup?)))
            .collect()
    }

    /// Ends once each lookup has answered or failed.
    pub async fn first_answers(&mut self) {
        for lookup in self.tasks.values_mut() {
            let _ = lookup.wait_for(Option::is_some).await;
        }
    }
}

fn keep_latest(
    mut answers: BoxStream<'static, Answer>,
    wake: Arc<Notify>,
) -> watch::Receiver<Option<Lookup>> {
    let (latest, receiver) = watch::channel(None);
    tokio::spawn(async move {
        loop {
            let lookup = tokio::select! {
                Some(answer) = answers.next() => Some(bounded(answer)),
                () = latest.closed() => return,
            };
            if latest.send_replace(lookup.clone()) != lookup {
                wake.notify_one();
            }
        }
    });
    receiver
}

fn bounded(answer: Answer) -> Lookup {
    match answer? {
        servers if servers.len() > MOST_SERVERS => Err(format!(
            "it lists {} servers, and the limit is {MOST_SERVERS}",
            servers.len()
        )),
        servers => Ok(Arc::new(servers)),
    }
}
