//! What the planner can ask to have done.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use crate::{
    base::{Address, ImageId, InstanceId, RevisionId, ServiceName, VersionName, Weight},
    manifest::{Check, Container, Endpoint, Health, Hook, Protocol},
    state::{
        observed::{AppAddress, Identity, JobKey},
        stored::PulledImage,
    },
};

/// Each is safe to repeat.
#[derive(Clone, Debug)]
pub enum Job {
    StartEnvoy,
    /// By hot restart.
    ReplaceEnvoy,
    StopPredecessor,
    /// Fails if the address cannot be bound.
    CheckPort(SocketAddr),
    InspectImage(String),
    Pull(String),
    RemoveImage(PulledImage),
    Start(Box<Start>),
    Unpause(InstanceId),
    Remove {
        instance: InstanceId,
        stop_timeout: Duration,
    },
    ReadLog(InstanceId),
    /// Probes a revision's pool through Envoy.
    ProbeViaEnvoy {
        service: ServiceName,
        revision: RevisionId,
        protocol: Protocol,
        health: Arc<Health>,
    },
    ReadStats {
        service: ServiceName,
        revisions: Vec<RevisionId>,
    },
    Check(Box<Check>, Box<CheckSubject>),
}

#[derive(Clone, Debug)]
pub struct Start {
    pub identity: Identity,
    pub container: Arc<Container>,
    pub image_id: ImageId,
    pub hook: Option<Hook>,
    pub has_egress: bool,
}

#[derive(Clone, Debug)]
pub struct CheckSubject {
    pub service: ServiceName,
    pub version: VersionName,
    pub revision: RevisionId,
    pub serving: RevisionId,
    pub step: usize,
    pub weight: Weight,
}

impl Job {
    pub fn key(&self) -> JobKey {
        match self {
            Self::StartEnvoy => JobKey::StartEnvoy,
            Self::ReplaceEnvoy => JobKey::ReplaceEnvoy,
            Self::StopPredecessor => JobKey::StopPredecessor,
            Self::CheckPort(address) => JobKey::CheckPort(*address),
            Self::InspectImage(reference) => JobKey::InspectImage(reference.clone()),
            Self::Pull(reference) => JobKey::Pull(reference.clone()),
            Self::RemoveImage(image) => JobKey::RemoveImage(image.id.clone()),
            Self::Start(start) => {
                let Identity {
                    service,
                    revision,
                    role: job,
                    ..
                } = &start.identity;
                JobKey::Start(service.clone(), revision.clone(), *job)
            }
            Self::Unpause(instance) => JobKey::Unpause(instance.clone()),
            Self::Remove { instance, .. } => JobKey::Remove(instance.clone()),
            Self::ReadLog(instance) => JobKey::ReadLog(instance.clone()),
            Self::ProbeViaEnvoy { revision, .. } => JobKey::ProbeViaEnvoy(revision.clone()),
            Self::ReadStats { service, .. } => JobKey::ReadStats(service.clone()),
            Self::Check(check, subject) => {
                JobKey::Check(subject.revision.clone(), subject.step, check.name.clone())
            }
        }
    }

    pub fn needs_docker(&self) -> bool {
        matches!(
            self,
            Self::InspectImage(_)
                | Self::Pull(_)
                | Self::RemoveImage(_)
                | Self::Start(_)
                | Self::Unpause(_)
                | Self::Remove { .. }
                | Self::ReadLog(_)
        )
    }

    /// It may begin only once the memory that led to it is on disk.
    pub fn needs_saved_state(&self) -> bool {
        matches!(
            self,
            Self::Start(_) | Self::Remove { .. } | Self::RemoveImage(_)
        )
    }
}

/// An instance to keep probing.
#[derive(Clone, Debug, PartialEq)]
pub struct Probe {
    pub instance: InstanceId,
    pub target: ProbeTarget,
    pub protocol: Protocol,
    pub health: Arc<Health>,
    /// Where Envoy already sends it traffic. The prober reads it only when it first sees the instance.
    pub serving: Option<Address>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ProbeTarget {
    Container(AppAddress),
    Endpoint(Endpoint),
}
