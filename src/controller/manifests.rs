//! The source, and what it last said.

use std::{
    path::{self, Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use cutover_core::{
    base::ServiceName,
    manifest::{HostFacts, Service},
    plan::Desired,
    state::{
        layout::Layout,
        stored::{HostState, StoredState},
    },
    yaml::Problem,
};

use super::fleet_source::{
    FleetSource, {self},
};
use crate::{
    adapters::{
        kv::StoreUrl,
        source::{Reading, Source, Watcher},
    },
    fleet::{Fleet, FleetSnapshot, FleetWatch},
};

/// A source that keeps changing under the watcher is caught up with by the next wake.
const MOST_READS_IN_A_ROW: usize = 4;

pub struct Manifests {
    path: PathBuf,
    source: Source,
    reading: Reading,
    desired: Desired,
    fed: Option<FleetSource>,
    fleet: Option<Fleet>,
}

impl Manifests {
    /// Reads nothing yet.
    pub fn new(path: &Path, stands_at: Option<&Path>, remove_after: Duration) -> Self {
        Self {
            path: path.to_owned(),
            source: Source::new(path, stands_at),
            reading: Reading::default(),
            desired: Desired {
                remove_after,
                ..Desired::default()
            },
            fed: None,
            fleet: None,
        }
    }

    /// The source of the last controller, as it read it. Nothing is removed.
    pub(super) async fn recall(layout: &Layout, memory: &HostState) -> Self {
        let path = memory.source.as_deref().unwrap_or(Path::new(""));
        let mut manifests = Self::new(path, None, Duration::MAX);
        manifests.read_as(memory.node.clone().unwrap_or_default());
        if let Some(url) = StoreUrl::of_source(path) {
            manifests.feed_from(fleet_source::look_up(url, layout, manifests.source.host()).await);
        }
        manifests
    }

    /// Until then, they are read for a sample host with no labels.
    pub fn read_as(&mut self, host: HostFacts) {
        self.source.read_as(host);
    }

    pub fn skip_named_files(&mut self) {
        self.source.skip_named_files();
    }

    /// Reads the fleet's release in place of the path.
    pub fn feed_from(&mut self, feed: FleetWatch) {
        self.source.give(Arc::default(), String::new());
        self.fed = Some(FleetSource {
            feed,
            supply: FleetSnapshot::default(),
            ports: Default::default(),
        });
    }

    /// Makes known the last good gateways and pipelines, for every later reading.
    pub fn hold(&mut self, remembered: &cutover_core::state::stored::StoredState) {
        self.source.objects_in_force = remembered.host.objects.definitions();
    }

    /// `in_force` are the last good definitions.
    pub fn read(&mut self, in_force: &[Arc<Service>]) {
        if let Some(fed) = &mut self.fed {
            fed.supply = fed.feed.supply();
            let Some(release) = &fed.supply.release else {
                return;
            };
            self.source
                .give(release.texts.clone(), format!("release {}", release.number));
        }
        self.reading = self.source.read(in_force);
        if let Some(fed) = &mut self.fed {
            let services = in_force.iter().chain(&self.reading.services);
            fed.ports = fleet_source::ports(
                services,
                self.source
                    .objects_in_force
                    .iter()
                    .chain(&self.reading.objects),
            );
        }
        self.desired.services = self
            .reading
            .services
            .iter()
            .map(|service| (service.name.clone(), service.clone()))
            .collect();
        self.desired.objects = self
            .reading
            .objects
            .iter()
            .map(|object| (object.name.clone(), object.clone()))
            .collect();
        self.desired.is_complete =
            self.reading.problems.is_empty() && self.reading.being_written.is_empty();
    }

    pub(super) fn read_and_follow(&mut self, in_force: &[Arc<Service>], watcher: &mut Watcher) {
        for _ in 0..MOST_READS_IN_A_ROW {
            self.read(in_force);
            if !watcher.follow(&self.source, &self.reading) {
                break;
            }
        }
    }

    /// To be called after each read: adds the part of the desired state that is stored.
    pub fn fill_in(&mut self, remembered: &StoredState) {
        super::backends::fill_in(&mut self.desired, remembered);
    }

    pub fn desired(&self) -> &Desired {
        &self.desired
    }

    /// None while a file is being written, since that file may be what resolves them.
    pub fn problems(&self) -> &[Problem] {
        if self.reading.being_written.is_empty() {
            &self.reading.problems
        } else {
            &[]
        }
    }

    pub fn is_disputed(&self, service: &ServiceName) -> bool {
        self.reading.disputed.contains(service)
    }

    pub fn being_written(&self) -> &[String] {
        &self.reading.being_written
    }

    /// Some documents are for other hosts.
    pub fn is_partial(&self) -> bool {
        self.reading.is_partial
    }

    pub fn source(&self) -> &Source {
        &self.source
    }

    /// Has lookups use the agent's connections, whose renewals soon notice an endpoint that is dead.
    pub fn share(&mut self, fleet: Fleet) {
        self.fleet = Some(fleet);
    }

    /// The fleet that the source names, if it names one.
    pub(super) fn fleet(&self) -> Option<Fleet> {
        self.fleet
            .clone()
            .or_else(|| Fleet::new(&StoreUrl::of_source(&self.path)?.ok()?).ok())
    }

    pub fn fed(&self) -> Option<&FleetSource> {
        self.fed.as_ref()
    }

    /// `None` if it cannot be stored as text. A store's URL stays as it is.
    pub(super) fn absolute_path(&self) -> Option<PathBuf> {
        if self.fed.is_some() {
            return Some(self.path.clone());
        }
        path::absolute(&self.path)
            .ok()
            .filter(|path| path.to_str().is_some())
    }
}
