//! Envoy, as a reader of files.

use std::collections::BTreeSet;

use crate::{
    state::observed::{EnvoyProcess, Loaded},
    xds::{FileId, Listener, Published},
};

pub struct Envoy {
    pub process: EnvoyProcess,
    /// The rendered files.
    pub disk: Published,
    /// What it serves from.
    pub held: Published,
}

impl Envoy {
    pub fn new(process: EnvoyProcess, disk: Published) -> Self {
        let mut envoy = Self {
            process,
            disk,
            held: Published::default(),
        };
        envoy.load_all();
        envoy
    }

    pub fn is_up(&self) -> bool {
        self.process != EnvoyProcess::Absent
    }

    pub fn start(&mut self) {
        self.process = EnvoyProcess::Running {
            pid: 1,
            outdated: false,
            predecessor: None,
        };
        self.load_all();
    }

    pub fn load_all(&mut self) {
        for file in self.disk.clone().files() {
            self.load(file.id());
        }
    }

    pub fn load(&mut self, file: FileId) {
        match file {
            _ if !self.is_up() => {}
            FileId::Clusters => self.held.clusters.clone_from(&self.disk.clusters),
            FileId::Routes(table) => {
                if let Some((held, written)) = self
                    .held
                    .tables
                    .get_mut(&table)
                    .zip(self.disk.tables.get(&table))
                {
                    held.clone_from(written);
                }
            }
            FileId::Pipelines if self.held.pipelines.is_some() => {
                self.held.pipelines.clone_from(&self.disk.pipelines)
            }
            FileId::Pipelines => {}
            FileId::Secret(id) => {
                if let Some((held, written)) = self
                    .held
                    .secrets
                    .get_mut(&id)
                    .zip(self.disk.secrets.get(&id))
                {
                    held.clone_from(written);
                }
            }
            FileId::Listeners => self.load_listeners(),
        }
    }

    /// Any other file is read when a listener first needs it, and dropped with the last that does.
    fn load_listeners(&mut self) {
        self.held.listeners.clone_from(&self.disk.listeners);
        let mut used: BTreeSet<_> = self
            .held
            .all_listeners()
            .flat_map(Listener::files)
            .collect();
        let earlier = std::mem::take(&mut self.held);
        (self.held.clusters, self.held.listeners) =
            (earlier.clusters.clone(), earlier.listeners.clone());
        for file in earlier
            .files()
            .chain(self.disk.files())
            .filter(|file| used.remove(&file.id()))
        {
            self.held.record(file);
        }
    }

    /// What its admin interface would tell.
    pub fn loaded(&self) -> Option<Loaded> {
        self.is_up().then(|| Loaded {
            files: self
                .held
                .files()
                .map(|file| (file.id(), file.config_version()))
                .collect(),
            listening: self.held.all_listeners().map(Listener::name).collect(),
        })
    }
}
