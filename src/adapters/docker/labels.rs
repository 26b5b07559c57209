//! The labels and the name by which a container is known again, even after all state is lost.

use std::{collections::HashMap, path::Path};

use cutover_core::{
    base::{Owner, slug},
    manifest::{DEFAULT_SOCKET, Listens, Protocol},
    state::observed::{ContainerRole, Identity},
};

use super::Launch;

pub(super) type Labels = HashMap<String, String>;

pub const OWNER: &str = "cutover.owner";
const SERVICE: &str = "cutover.service";
const VERSION: &str = "cutover.version";
const REVISION: &str = "cutover.revision";
const PROTOCOL: &str = "cutover.protocol";
const JOB: &str = "cutover.job";
const IMAGE: &str = "cutover.image";
const INLET: &str = "cutover.inlet";
/// The name of its folder in `DIR/run`, which a `docker rename` does not change.
const FOLDER: &str = "cutover.folder";

const PRE_START: &str = "prestart";
const ONE_OFF: &str = "exec";

/// What a container is created for.
#[derive(Clone, Copy)]
pub(super) enum Purpose<'a> {
    /// The job of its identity.
    Job,
    OneOff {
        command: &'a [String],
        terminal: bool,
    },
}

/// Where a container takes requests, as far as is known before it has started.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Entrance<'a> {
    /// A file in its private directory.
    Socket(&'a str),
    Port(u16),
}

impl<'a> Entrance<'a> {
    pub(super) fn of(launch: &'a Launch, purpose: Purpose) -> Option<Self> {
        if !launch.is_instance(purpose) || launch.identity.protocol == Protocol::None {
            return None;
        }
        match &launch.spec.listens {
            Listens::Port(port) => Some(Self::Port(*port)),
            listens => socket_path(listens).file_name()?.to_str().map(Self::Socket),
        }
    }
}

/// The path in the container.
pub(super) fn socket_path(listens: &Listens) -> &Path {
    match listens {
        Listens::Socket(path) => path,
        Listens::DefaultSocket | Listens::Port(_) => Path::new(DEFAULT_SOCKET),
    }
}

/// The same for the same job, so that a repeated create collides.
pub(super) fn container_name(owner: &Owner, identity: &Identity, purpose: Purpose) -> String {
    let stem = format!(
        "cutover-{owner}-{}-{}",
        slug(identity.service.as_str()),
        identity.revision
    );
    match purpose {
        Purpose::Job => format!("{stem}-{}", job_label(identity.role)),
        Purpose::OneOff { .. } => format!("{stem}-{ONE_OFF}-{:08x}", fastrand::u32(..)),
    }
}

fn job_label(job: ContainerRole) -> String {
    match job {
        ContainerRole::Instance { slot } => slot.to_string(),
        ContainerRole::PreStart => PRE_START.to_owned(),
    }
}

fn protocol_label(protocol: Protocol) -> &'static str {
    match protocol {
        Protocol::Http => "http",
        Protocol::Grpc => "grpc",
        Protocol::Tcp => "tcp",
        Protocol::None => "none",
    }
}

/// Every label is always written, so that none is inherited from an image.
pub(super) fn write(owner: &Owner, launch: &Launch, name: &str, purpose: Purpose) -> Labels {
    let Identity {
        service,
        version,
        revision,
        protocol,
        role: job,
    } = &launch.identity;
    let job = match purpose {
        Purpose::Job => job_label(*job),
        Purpose::OneOff { .. } => ONE_OFF.to_owned(),
    };
    let inlet = match Entrance::of(launch, purpose) {
        Some(Entrance::Socket(file)) => format!("socket:{file}"),
        Some(Entrance::Port(port)) => format!("port:{port}"),
        None => "none".to_owned(),
    };
    let own = [
        (OWNER, owner.as_str()),
        (SERVICE, service.as_str()),
        (VERSION, version.as_str()),
        (REVISION, revision.as_str()),
        (PROTOCOL, protocol_label(*protocol)),
        (JOB, &job),
        (IMAGE, &launch.spec.image),
        (INLET, &inlet),
        (FOLDER, name),
    ];
    let users = launch
        .spec
        .labels
        .iter()
        .map(|(key, value)| (key.as_str(), value.as_str()));
    users
        .chain(own)
        .map(|(key, value)| (key.to_owned(), value.to_owned()))
        .collect()
}

pub(super) fn is_owned_by(labels: &Labels, owner: &Owner) -> bool {
    labels
        .get(OWNER)
        .is_some_and(|value| value == owner.as_str())
}

pub(super) fn is_one_off(labels: &Labels) -> bool {
    labels.get(JOB).is_some_and(|job| job == ONE_OFF)
}

/// `None` for a container that is neither an instance nor a hook.
pub(super) fn identity(labels: &Labels) -> Option<Identity> {
    let text = |key| labels.get(key).map(String::as_str);
    let protocols = [
        Protocol::Http,
        Protocol::Grpc,
        Protocol::Tcp,
        Protocol::None,
    ];
    Some(Identity {
        service: text(SERVICE)?.into(),
        version: text(VERSION)?.into(),
        revision: text(REVISION)?.into(),
        protocol: protocols
            .into_iter()
            .find(|each| text(PROTOCOL) == Some(protocol_label(*each)))?,
        role: match text(JOB)? {
            PRE_START => ContainerRole::PreStart,
            slot => ContainerRole::Instance {
                slot: slot.parse().ok()?,
            },
        },
    })
}

pub(super) fn entrance(labels: &Labels) -> Option<Entrance<'_>> {
    match labels.get(INLET)?.split_once(':')? {
        ("socket", file) if is_file_name(file) => Some(Entrance::Socket(file)),
        ("port", port) => port.parse().ok().map(Entrance::Port),
        _ => None,
    }
}

pub(super) fn folder(labels: &Labels) -> Option<&str> {
    labels
        .get(FOLDER)
        .map(String::as_str)
        .filter(|name| is_file_name(name))
}

/// Whether joining `name` to a directory stays directly inside it.
pub(super) fn is_file_name(name: &str) -> bool {
    Path::new(name).file_name().is_some_and(|last| last == name)
}
