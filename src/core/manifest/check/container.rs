//! One version: its own keys over those of `container`.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    time::Duration,
};

use super::{Checker, FileUse, Reference, protocol::TRAFFIC, value};
use crate::{
    base::VersionName,
    manifest::{
        Container, ContainerSpec, DEFAULT_SOCKET, Listens, Logging, Protocol, Pull, Ulimit,
        Version, Volume, VolumeSource,
        written::{
            normalise, {self},
        },
    },
    yaml::{Field, ListOr, ScalarOr, finding::Span, text::quote},
};

pub fn command(field: &Field<written::Command>) -> Option<Vec<String>> {
    Some(match field.get()? {
        ScalarOr::Scalar(line) => line.0.clone(),
        ScalarOr::Other(words) => words.iter().filter_map(|word| value!(word)).collect(),
    })
}

#[derive(Clone, Copy)]
struct Layers<'a> {
    own: &'a written::Container,
    shared: &'a written::Container,
}

/// The field that is in force for a version.
macro_rules! pick {
    ($layers:ident.$key:ident) => {
        $layers.own.$key.or(&$layers.shared.$key)
    };
}

/// The values of a list that is in force for a version.
macro_rules! list {
    ($layers:ident.$key:ident) => {
        pick!($layers.$key)
            .items()
            .into_iter()
            .map(|(item, _)| item.0.clone())
            .collect()
    };
}

/// The entries of both layers, the version's own last.
macro_rules! merged {
    ($layers:ident.$key:ident) => {
        $layers
            .shared
            .$key
            .entries()
            .chain($layers.own.$key.entries())
            .map(|(key, value, _)| (key.0.clone(), value.0.clone()))
            .collect()
    };
}

impl Checker<'_> {
    pub(super) fn version(
        &mut self,
        name: &VersionName,
        own: &Field<written::Container>,
        shared: &Field<written::Container>,
    ) -> Version {
        let unset = written::Container::default();
        let layers = Layers {
            own: own.get().unwrap_or(&unset),
            shared: shared.get().unwrap_or(&unset),
        };
        if layers.own.discover.is_set() {
            return self.discovered(name, layers.own);
        }
        if layers.own.endpoints.is_set() {
            return self.endpoints(layers.own);
        }
        if !pick!(layers.image).is_set() && !own.is_wrong() && !shared.is_wrong() {
            let message = format!("version {} has no `image`", quote(name.as_str()));
            self.findings.add(
                own.at(),
                message,
                "give it one, or `endpoints` for servers that something else runs",
            );
        }
        let is_worker = self.protocol == Protocol::None;
        let replicas = value!(pick!(layers.replicas)).unwrap_or(1);
        if replicas == 0 && !is_worker {
            let hint = "only a worker can have none; to stop serving, use `maintenance`";
            self.findings.add(
                pick!(layers.replicas).at(),
                "a service that takes traffic needs a replica",
                hint,
            );
        }
        self.refer(name, layers);
        Version::Container(Box::new(Container {
            spec: self.spec(layers),
            replicas,
            pull: self.pull(layers),
            from_env_file: Default::default(),
            stop_timeout: value!(pick!(layers.stop_timeout)).unwrap_or(if is_worker {
                Container::WORKER_STOP_TIMEOUT
            } else {
                Container::STOP_TIMEOUT
            }),
        }))
    }

    fn endpoints(&mut self, own: &written::Container) -> Version {
        self.only_for(TRAFFIC, "endpoints", own.endpoints.place());
        if let Some(at) = own.container_keys().into_iter().flatten().min() {
            let hint = "a version is either a container or a list of `endpoints`";
            self.findings.add(
                at,
                "a version with `endpoints` takes no container keys",
                hint,
            );
        }
        if own.endpoints.is_empty_list() {
            self.findings.add(
                own.endpoints.at(),
                "`endpoints` is empty",
                "list at least one, like `127.0.0.1:3000`",
            );
        }
        let endpoints: BTreeSet<_> = own
            .endpoints
            .items()
            .into_iter()
            .map(|(address, _)| address.0.clone())
            .collect();
        self.at_most(1000, endpoints.len(), "endpoints", own.endpoints.at());
        Version::Endpoints(endpoints)
    }

    fn spec(&mut self, layers: Layers) -> ContainerSpec {
        let network = value!(pick!(layers.network));
        let aliases: BTreeSet<_> = list!(layers.aliases);
        let is_built_in = matches!(
            network.as_deref(),
            None | Some("host" | "none" | "bridge" | "default")
        );
        if !aliases.is_empty() && is_built_in && !pick!(layers.network).is_wrong() {
            let hint = "add one, like `network: backend`; it is created if missing";
            self.findings.add(
                pick!(layers.aliases).at(),
                "`aliases` needs a `network` of your own",
                hint,
            );
        }
        let listens = self.listens(layers, network.as_deref());
        let resources = pick!(layers.resources).get();
        ContainerSpec {
            image: value!(pick!(layers.image)).unwrap_or_default(),
            entrypoint: command(pick!(layers.entrypoint)),
            command: command(pick!(layers.command)),
            env: merged!(layers.env),
            secrets: BTreeMap::new(),
            volumes: self.volumes(layers, &listens),
            user: value!(pick!(layers.user)),
            working_dir: value!(pick!(layers.working_dir)),
            network,
            aliases,
            labels: merged!(layers.labels),
            nano_cpus: resources.and_then(|resources| value!(resources.cpus)),
            memory_bytes: resources.and_then(|resources| value!(resources.memory)),
            ulimits: pick!(layers.ulimits)
                .entries()
                .filter_map(|(name, limit, at)| Some((name.0.clone(), self.ulimit(limit, at)?)))
                .collect(),
            read_only: value!(pick!(layers.read_only)).unwrap_or_default(),
            cap_add: list!(layers.cap_add),
            cap_drop: list!(layers.cap_drop),
            init: value!(pick!(layers.init)).unwrap_or_default(),
            logging: pick!(layers.logging).get().and_then(logging),
            stop_signal: value!(pick!(layers.stop_signal)),
            listens,
        }
    }

    fn pull(&mut self, layers: Layers) -> Pull {
        let (pull, interval) = (pick!(layers.pull), pick!(layers.pull_interval));
        // A version may opt out of a shared `pull: always` without unsetting the shared interval.
        let is_inherited = !layers.own.pull_interval.is_set() && layers.own.pull.is_set();
        if interval.is_set()
            && !is_inherited
            && !pull.is_wrong()
            && pull.get() != Some(&written::Pull::Always)
        {
            self.findings.add(
                interval.at(),
                "`pullInterval` has no meaning without `pull: always`",
                "add that, or remove this",
            );
        }
        match pull.get() {
            None | Some(written::Pull::Missing) => Pull::Missing,
            Some(written::Pull::Always) => {
                Pull::Always(value!(interval).unwrap_or(Duration::from_secs(60)))
            }
            Some(written::Pull::Never) => Pull::Never,
        }
    }

    /// `socket` and `port` are one setting, so a version's own replaces either shared one.
    fn listens(&mut self, layers: Layers, network: Option<&str>) -> Listens {
        let layer = if layers.own.socket.is_set() || layers.own.port.is_set() {
            layers.own
        } else {
            layers.shared
        };
        self.only_for(TRAFFIC, "socket", layer.socket.place());
        self.only_for(TRAFFIC, "port", layer.port.place());
        if let Some(at) = layer.port.place() {
            if layer.socket.is_set() {
                self.findings.add(
                    at,
                    "`socket` and `port` are both set",
                    "keep the one on which the application listens",
                );
            } else if let Some(network @ ("host" | "none")) = network {
                let hint =
                    "an instance there has no address of its own; use a socket, or another network";
                self.findings.add(
                    at,
                    format!("`port` cannot be used with `network: {network}`"),
                    hint,
                );
            }
        }
        match (value!(layer.port), value!(layer.socket)) {
            (Some(port), _) => Listens::Port(port),
            (None, Some(socket)) if socket != Path::new(DEFAULT_SOCKET) => Listens::Socket(socket),
            (None, _) => Listens::DefaultSocket,
        }
    }

    fn volumes(&mut self, layers: Layers, listens: &Listens) -> BTreeMap<String, Volume> {
        let mut volumes = BTreeMap::new();
        for (written::Mount((target, volume)), at) in pick!(layers.volumes).items() {
            let mut volume = volume.clone();
            if let VolumeSource::Bind(path) = &mut volume.source {
                *path = normalise(&self.path(path, at));
            }
            if matches!(listens, Listens::Socket(socket) if [Some(&**socket), socket.parent()].contains(&Some(Path::new(target))))
            {
                self.findings.add(
                    at,
                    "this volume would hide the `socket`",
                    "cutover mounts the socket's folder itself",
                );
            }
            if volumes.insert(target.clone(), volume).is_some() {
                self.findings.add(
                    at,
                    format!("two volumes are mounted at {}", quote(target)),
                    "remove one",
                );
            }
        }
        self.at_most(256, volumes.len(), "volumes", pick!(layers.volumes).at());
        volumes
    }

    fn ulimit(
        &mut self,
        limit: &ScalarOr<written::UlimitValue, written::Ulimit>,
        at: Span,
    ) -> Option<Ulimit> {
        let (soft, hard) = match limit {
            ScalarOr::Scalar(both) => (Some(both), Some(both)),
            ScalarOr::Other(each) => (
                self.need(&each.soft, at, "soft: 1024"),
                self.need(&each.hard, at, "hard: 4096"),
            ),
        };
        let (soft, hard) = (soft?.0, hard?.0);
        // As unsigned numbers, -1 is the largest, just as the kernel reads it.
        if soft.cast_unsigned() > hard.cast_unsigned() {
            self.findings
                .add(at, "the soft limit is above the hard one", "raise `hard`");
        }
        Some(Ulimit { soft, hard })
    }

    /// Notes the files that the version needs.
    fn refer(&mut self, version: &VersionName, layers: Layers) {
        let env_files = pick!(layers.env_file).items().into_iter();
        let mut files: Vec<_> = env_files
            .map(|(path, at)| (FileUse::Env, path, at))
            .collect();
        match pick!(layers.secrets).get() {
            Some(ListOr::Other(named)) => {
                files.extend(
                    named
                        .valid()
                        .map(|(name, path, at)| (FileUse::Secret(name.0.clone()), path, at)),
                );
            }
            Some(ListOr::List(paths)) => {
                let mut names = BTreeSet::new();
                for (path, at) in paths.iter().filter_map(Field::located) {
                    match written::secret_name(
                        path.0
                            .file_name()
                            .unwrap_or_default()
                            .to_string_lossy()
                            .into(),
                    ) {
                        Ok(name) if names.insert(name.clone()) => {
                            files.push((FileUse::Secret(name), path, at))
                        }
                        Ok(name) => self.findings.add(
                            at,
                            format!("two secrets are named {}", quote(&name)),
                            "name them, as in `{NAME: PATH}`",
                        ),
                        Err(refusal) => self.findings.push(refusal.at(at)),
                    }
                }
            }
            None => {}
        }
        self.at_most(
            256,
            files.len(),
            "env files and secrets",
            files.last().map(|(_, _, at)| *at).unwrap_or_default(),
        );
        for (usage, path, at) in files {
            let path = self.folder.join(&path.0).components().collect();
            self.references.push(Reference {
                version: version.clone(),
                path,
                usage,
                at,
            });
        }
    }
}

fn logging(logging: &written::Logging) -> Option<Logging> {
    let options: BTreeMap<_, _> = logging
        .options
        .entries()
        .map(|(key, value, _)| (key.0.clone(), value.0.clone()))
        .collect();
    let driver =
        value!(logging.driver).or_else(|| (!options.is_empty()).then(|| "json-file".into()))?;
    Some(Logging { driver, options })
}
