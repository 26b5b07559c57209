//! One look at the host that changes nothing, for the commands that need no running controller.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use cutover_core::{
    base::{Address, ImageId},
    manifest::{Endpoint, Health, Pull, Version},
    plan::{Desired, Probe, ProbeTarget, plan},
    state::{
        layout::Layout,
        observed::{EnvoyProcess, JobKey, JobOutput, Observed},
        status::Status,
        stored::StoredState,
    },
};
use futures_util::{StreamExt, stream};
use tokio::{sync::Notify, time::timeout};

use super::{
    Manifests,
    report::{
        Circumstances, {self},
    },
};
use crate::adapters::{
    discovery::Discovery,
    docker::Engine,
    envoy::{Admin, EnvoySnapshot},
    os::{errors::causes, system},
    probe::Prober,
    store,
};

const PROBE_PATIENCE: Duration = Duration::from_secs(5);
/// For a host that seems not to need Docker at all.
const DOCKER_PATIENCE: Duration = Duration::from_secs(2);

pub struct Observation {
    pub observed: Observed,
    pub remembered: StoredState,
    layout: Layout,
    engine: Engine,
    sight: EnvoySnapshot,
}

impl Observation {
    /// Reads the state directory, and nothing else yet.
    pub fn open(layout: &Layout) -> Result<Self, store::Error> {
        let stored = store::load(layout)?;
        Ok(Self {
            observed: Observed {
                published: stored.published,
                certificates: Arc::new(store::load_orders(layout)?),
                ..Observed::default()
            },
            remembered: stored.state,
            layout: layout.clone(),
            engine: Engine::new(layout),
            sight: EnvoySnapshot::default(),
        })
    }

    pub async fn look(&mut self, manifests: &Manifests) {
        let (layout, desired) = (self.layout.clone(), manifests.desired());
        (_, self.sight) = tokio::join!(self.list_containers(desired), look_at_envoy(&layout));
        self.observed.envoy = self.sight.observed.clone();
        self.look_up(manifests).await;
        self.probe(desired).await;
    }

    /// Makes, once, each lookup that the plan asks for, and those of the versions that it would add.
    async fn look_up(&mut self, manifests: &Manifests) {
        let desired = manifests.desired();
        let mut sources = plan(desired, &self.observed, &self.remembered, system::now()).lookups;
        let versions = desired
            .services
            .values()
            .flat_map(|service| service.versions.values());
        sources.extend(versions.filter_map(|version| match version {
            Version::Discovered(source) => Some(source.clone()),
            Version::Container(_) | Version::Endpoints(_) => None,
        }));
        let mut discovery = Discovery::new(manifests.fleet(), Arc::default(), Arc::default());
        discovery.follow(&sources);
        let _ = timeout(PROBE_PATIENCE, discovery.first_answers()).await;
        self.observed.lookups = discovery.lookups();
        for source in sources {
            self.observed
                .lookups
                .entry(source)
                .or_insert_with(|| Err("it is slow to answer".to_owned()));
        }
    }

    pub async fn list_containers(&mut self, desired: &Desired) {
        let patience = if self.needs_docker(desired) {
            Duration::MAX
        } else {
            DOCKER_PATIENCE
        };
        match timeout(patience, self.engine.list()).await {
            Ok(Ok(containers)) => self.observed.containers = Some(Arc::new(containers)),
            Ok(Err(error)) => self.observed.docker_error = Some(causes(&error)),
            Err(_) => self.observed.docker_error = Some("Docker is slow to answer".to_owned()),
        }
    }

    pub fn needs_docker(&self, desired: &Desired) -> bool {
        let mut serving = self.remembered.services.values().flat_map(|memory| {
            memory
                .active_revisions()
                .filter_map(|id| memory.revisions.get(id))
        });
        !desired.images().is_empty() || serving.any(|revision| revision.image_id().is_some())
    }

    /// Fails if Docker is needed and did not answer.
    pub fn require_docker(&self, desired: &Desired) -> anyhow::Result<()> {
        let trouble = self
            .observed
            .docker_error
            .clone()
            .filter(|_| self.needs_docker(desired));
        trouble.map_or(Ok(()), |trouble| Err(anyhow::anyhow!(trouble)))
    }

    /// Probes, once, each instance that Envoy sends traffic to, by the address that Envoy uses.
    async fn probe(&mut self, desired: &Desired) {
        let as_endpoint = |probe: Probe| {
            let endpoint = match probe.serving.clone()? {
                Address::Unix(path) => Endpoint::Unix(path),
                Address::Tcp(address) => Endpoint::Tcp {
                    host: address.ip().to_string(),
                    port: address.port(),
                },
            };
            let health = Arc::new(Health {
                failures: 1,
                ..Health::clone(&probe.health)
            });
            Some(Probe {
                target: ProbeTarget::Endpoint(endpoint),
                health,
                ..probe
            })
        };
        let probes = plan(desired, &self.observed, &self.remembered, system::now()).probes;
        let targets: Vec<_> = probes.into_iter().filter_map(as_endpoint).collect();
        let (count, wake) = (targets.len(), Arc::new(Notify::new()));
        let mut prober = Prober::new(
            self.layout.links(),
            wake.clone(),
            super::own_socket(self.engine.clone()),
        );
        prober.set_targets(targets);
        let all_decided = async {
            while prober.states().len() < count {
                wake.notified().await;
            }
        };
        let _ = timeout(PROBE_PATIENCE, all_decided).await;
        self.observed.probes = prober.states();
    }

    /// The local images that the desired versions name.
    pub async fn images(
        &self,
        desired: &Desired,
    ) -> Result<BTreeMap<String, ImageId>, crate::adapters::docker::Error> {
        let inspect = async |reference: &String| {
            Ok(self
                .engine
                .image(reference)
                .await?
                .map(|id| (reference.clone(), id)))
        };
        let found: Vec<_> = stream::iter(desired.images())
            .map(inspect)
            .buffer_unordered(8)
            .collect()
            .await;
        found.into_iter().filter_map(Result::transpose).collect()
    }

    /// The status that a controller would report first, for the source that the last one watched.
    pub async fn status(layout: &Layout) -> Result<Status, store::Error> {
        let mut survey = Self::open(layout)?;
        let mut manifests = Manifests::recall(layout, &survey.remembered.host).await;
        if survey.remembered.host.source.is_some() {
            manifests.hold(&survey.remembered);
            manifests.read(&survey.remembered.definitions());
            manifests.fill_in(&survey.remembered);
        }
        survey.look(&manifests).await;
        survey.take_tags_as_they_were();
        let plan = plan(
            manifests.desired(),
            &survey.observed,
            &survey.remembered,
            system::now(),
        );
        let (observed, sight) = (&survey.observed, &survey.sight);
        let circumstances = Circumstances {
            layout,
            manifests: &manifests,
            observed,
            sight,
            troubles: Vec::new(),
            is_busy: false,
            drained: survey.remembered.host.drained,
            controller: None,
        };
        Ok(report::status(plan, &circumstances, None))
    }

    /// Nobody is asking a registry about `pull: always`, so that is nothing to wait for.
    fn take_tags_as_they_were(&mut self) {
        let now = system::now();
        for memory in self.remembered.services.values() {
            for revision in memory
                .desired
                .values()
                .filter_map(|ask| memory.revisions.get(ask.revision.as_ref()?))
            {
                if let Some((container, id)) = revision
                    .container()
                    .zip(revision.image_id())
                    .filter(|(container, _)| matches!(container.pull, Pull::Always(_)))
                {
                    let outcome = JobOutput::Pulled {
                        id: id.clone(),
                        is_new: false,
                    };
                    self.observed.jobs.end(
                        JobKey::Pull(container.spec.image.clone()),
                        Ok(outcome),
                        (now, now),
                        0,
                    );
                }
            }
        }
    }
}

async fn look_at_envoy(layout: &Layout) -> EnvoySnapshot {
    let admin = Admin::new(layout.admin_socket());
    let mut sight = EnvoySnapshot {
        pid: admin.pid().await,
        ..EnvoySnapshot::default()
    };
    let Some(pid) = sight.pid else {
        sight.observed.process = EnvoyProcess::Absent;
        return sight;
    };
    sight.observed.process = EnvoyProcess::Running {
        pid,
        outdated: false,
        predecessor: None,
    };
    match async {
        Ok::<_, crate::adapters::envoy::AdminError>((
            admin.server().await?,
            admin.loaded(None).await?,
            admin.in_flight().await?,
        ))
    }
    .await
    {
        Ok((server, loaded, in_flight)) => {
            sight.version = Some(server.version);
            (sight.observed.loaded, sight.observed.in_flight) =
                (Some(Arc::new(loaded)), Some(Arc::new(in_flight)));
        }
        Err(error) => sight.observed.admin_error = Some(causes(&error)),
    }
    sight
}
