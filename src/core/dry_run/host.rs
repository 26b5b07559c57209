//! Docker's containers and images, and what each job does to the host when it succeeds.

use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    sync::Arc,
};

use super::envoy::Envoy;
use crate::{
    analysis::CheckResult,
    base::{Address, ImageId, InstanceId, RevisionId, Timestamp, digest},
    manifest::{Discover, Endpoint, Protocol},
    plan::{Job, Probe, ProbeTarget, Start},
    state::observed::{
        AppAddress, ContainerRole, ContainerState, JobOutput, Lookup, ObservedContainer,
    },
};

/// Stands for the address of a name, which the model cannot look up. It is reserved for examples.
const UNRESOLVED: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));

pub struct Host {
    pub containers: BTreeMap<InstanceId, ObservedContainer>,
    /// By reference.
    pub images: BTreeMap<String, ImageId>,
    pub envoy: Envoy,
    /// The last container of each name.
    names: BTreeMap<(RevisionId, ContainerRole), InstanceId>,
    link_dir: PathBuf,
}

impl Host {
    pub fn new(
        containers: &[ObservedContainer],
        images: BTreeMap<String, ImageId>,
        envoy: Envoy,
        link_dir: &Path,
    ) -> Self {
        let name = |seen: &ObservedContainer| (seen.identity.revision.clone(), seen.identity.role);
        Self {
            names: containers
                .iter()
                .map(|seen| (name(seen), seen.id.clone()))
                .collect(),
            containers: containers
                .iter()
                .map(|seen| (seen.id.clone(), seen.clone()))
                .collect(),
            images,
            envoy,
            link_dir: link_dir.to_owned(),
        }
    }

    pub fn listing(&self) -> Vec<ObservedContainer> {
        self.containers.values().cloned().collect()
    }

    pub fn perform(&mut self, job: &Job, now: Timestamp) -> JobOutput {
        match job {
            Job::InspectImage(reference) => {
                return JobOutput::Image(self.images.get(reference).cloned());
            }
            Job::Pull(reference) => return self.pull(reference),
            Job::ReadLog(_) => return JobOutput::Lines(Vec::new()),
            Job::ReadStats { .. } => return JobOutput::Counts(BTreeMap::new()),
            Job::Check(..) => return JobOutput::Check(CheckResult::Passed),
            Job::StartEnvoy | Job::ReplaceEnvoy | Job::StopPredecessor => self.envoy.start(),
            Job::RemoveImage(image) => self.images.retain(|_, id| *id != image.id),
            Job::Start(start) => self.run(start, now),
            Job::Unpause(instance) => {
                self.change(instance, ContainerState::Paused, ContainerState::Running)
            }
            Job::Remove { instance, .. } => drop(self.containers.remove(instance)),
            Job::CheckPort(_) | Job::ProbeViaEnvoy { .. } => {}
        }
        JobOutput::Nothing
    }

    fn pull(&mut self, reference: &str) -> JobOutput {
        let is_new = !self.images.contains_key(reference);
        let id = self
            .images
            .entry(reference.to_owned())
            .or_insert_with(|| made_up_id(reference))
            .clone();
        JobOutput::Pulled { id, is_new }
    }

    fn run(&mut self, start: &Start, now: Timestamp) {
        let id = self.create(start, now);
        if let Some(seen) = self
            .containers
            .get_mut(&id)
            .filter(|seen| seen.state == ContainerState::Created)
        {
            (seen.state, seen.since) = (ContainerState::Running, now);
        }
    }

    /// Gives the container of that name, which is created unless it is there.
    pub fn create(&mut self, start: &Start, now: Timestamp) -> InstanceId {
        let identity = start.identity.clone();
        let name = (identity.revision.clone(), identity.role);
        let earlier = self.names.get(&name);
        if let Some(id) = earlier.filter(|id| self.containers.contains_key(id)) {
            return id.clone();
        }
        let slot = if let ContainerRole::Instance { slot } = identity.role {
            Some(slot)
        } else {
            None
        };
        let seed = format!(
            "{}\n{slot:?}\n{}",
            identity.revision,
            earlier.map_or("", InstanceId::as_str)
        );
        let id = InstanceId::from(digest(seed, 12).as_str());
        let listens = slot.is_some() && identity.protocol != Protocol::None;
        let seen = ObservedContainer {
            id: id.clone(),
            identity,
            image_id: start.image_id.clone(),
            state: ContainerState::Created,
            since: now,
            app_address: listens.then(|| AppAddress::Socket(self.link_dir.join(id.as_str()))),
            docker_health: None,
            unnamed_volumes: Vec::new(),
        };
        self.containers.insert(id.clone(), seen);
        self.names.insert(name, id.clone());
        id
    }

    /// Does nothing to a container that is not in the state `from`.
    pub fn change(&mut self, instance: &InstanceId, from: ContainerState, to: ContainerState) {
        if let Some(seen) = self
            .containers
            .get_mut(instance)
            .filter(|seen| seen.state == from)
        {
            seen.state = to;
        }
    }

    /// One server, which stands for those that a real lookup would find.
    pub fn look_up(source: &Discover) -> Lookup {
        let port = if let Discover::Dns { port, .. } = source {
            *port
        } else {
            80
        };
        Ok(Arc::new(
            [Endpoint::Tcp {
                host: UNRESOLVED.to_string(),
                port,
            }]
            .into(),
        ))
    }

    /// Where a probe that passes finds the instance.
    pub fn address(&self, probe: &Probe) -> Address {
        probe
            .serving
            .clone()
            .unwrap_or_else(|| match &probe.target {
                ProbeTarget::Container(AppAddress::Socket(_)) => {
                    Address::Unix(self.link_dir.join(probe.instance.as_str()))
                }
                ProbeTarget::Container(AppAddress::Port(address)) => Address::Tcp(*address),
                ProbeTarget::Endpoint(Endpoint::Unix(path)) => Address::Unix(path.clone()),
                ProbeTarget::Endpoint(Endpoint::Tcp { host, port }) => {
                    let named = if host == "localhost" {
                        Ipv4Addr::LOCALHOST.into()
                    } else {
                        UNRESOLVED
                    };
                    Address::Tcp(SocketAddr::new(host.parse().unwrap_or(named), *port))
                }
            })
    }
}

pub fn made_up_id(reference: &str) -> ImageId {
    format!("sha256:{}", digest(reference, 64)).as_str().into()
}
