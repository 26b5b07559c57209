//! The planner: from what is desired, observed and remembered, the actions that are safe now.
//!
//! It is one pure function, [`plan`]. Each call takes the next small step for every service, and
//! names what it is waiting for. The controller and `cutover plan` both call it until nothing is left.

mod changes;
mod command;
mod commit;
mod definitions;
mod envoy;
mod gates;
mod gateways;
mod job;
mod last_words;
mod objects;
mod pass;
mod publish;
mod retention;
mod route_steps;
mod ruling;
mod service;
mod step;
mod switch;
mod wait;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

pub use changes::changed_fields;
pub use command::{Command, apply_command};
pub use commit::{Committed, Executor, commit, commit_switch};
pub use job::*;
pub use objects::changed_keys;
pub use ruling::{Ruling, rule};
pub use step::*;
pub use switch::plan_switch;
pub use wait::*;

use self::{definitions::Definitions, pass::Pass};
use crate::{
    base::{ServiceName, Timestamp},
    manifest::{Discover, Object, ObjectName, Service, Version},
    state::{
        observed::{CertificateOrder, FleetHook, JobKey, Observed},
        status::{ObjectStatus, Phase, ServiceStatus},
        stored::{StoredState, Update},
    },
    xds::File,
};

/// What the source says.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Desired {
    pub services: BTreeMap<ServiceName, Arc<Service>>,
    pub objects: BTreeMap<ObjectName, Arc<Object>>,
    /// Every file was read and accepted, so a service that is not here is really gone.
    pub is_complete: bool,
    pub remove_after: Duration,
}

impl Desired {
    /// The references of the images that its versions name.
    pub fn images(&self) -> BTreeSet<&String> {
        let versions = self
            .services
            .values()
            .flat_map(|service| service.versions.values());
        let images = versions.filter_map(|version| match version {
            Version::Container(container) => Some(&container.spec.image),
            Version::Endpoints(_) | Version::Discovered(_) => None,
        });
        images.collect()
    }

    pub fn needs_envoy(&self) -> bool {
        self.services.values().any(|service| service.needs_envoy())
            || self
                .objects
                .values()
                .any(|object| object.gateway().is_some())
    }
}

#[derive(Debug, Default)]
pub struct Plan {
    /// To be written in this order, before any job starts.
    pub files: Vec<File>,
    pub updates: Vec<Update>,
    pub jobs: Vec<Job>,
    /// The jobs whose records are still of use.
    pub jobs_in_use: BTreeSet<JobKey>,
    pub probes: Vec<Probe>,
    pub lookups: BTreeSet<Discover>,
    /// The certificates to get and keep renewed.
    pub orders: Vec<CertificateOrder>,
    /// The above in words.
    pub steps: Vec<Step>,
    pub notices: Vec<Notice>,
    pub fleet_hooks: Vec<FleetHook>,
    pub services: Vec<ServiceStatus>,
    pub gateways: Vec<ObjectStatus>,
    pub pipelines: Vec<ObjectStatus>,
    /// What the host awaits, apart from its services.
    pub conditions: Vec<Condition>,
    /// When the passing of time alone will change the plan.
    pub wake_at: Option<Timestamp>,
    /// Something waits for Envoy to confirm a file.
    pub awaits_envoy: bool,
    /// Something waits for requests to end.
    pub awaits_drain: bool,
}

impl Plan {
    pub fn is_converged(&self) -> bool {
        self.conditions.is_empty()
            && self.files.is_empty()
            && self
                .services
                .iter()
                .all(|service| service.phase == Phase::Converged)
            && self
                .gateways
                .iter()
                .chain(&self.pipelines)
                .all(|object| object.phase == Phase::Converged)
    }
}

pub fn plan(
    desired: &Desired,
    observed: &Observed,
    remembered: &StoredState,
    now: Timestamp,
) -> Plan {
    let mut pass = Pass::new(observed, remembered, now);
    let mut definitions = Definitions::new(desired, remembered);
    let mut objects = definitions.choose_objects(&mut pass);
    envoy::supervise(&mut pass, &definitions);

    // First each service decides what should run and who should get its traffic. The gates that
    // they share are settled next, and only then does each know what it may take away.
    let mut services = Vec::new();
    for name in definitions.in_dependency_order(&pass) {
        let choice = definitions.choose(&name, &mut pass);
        let service = service::ServicePass::decide(name, choice, &mut pass);
        definitions.note_progress(&service.name, service.readiness(&pass));
        services.push(service);
    }
    let (listeners, fronts) =
        gates::assign(&mut pass, &mut services, &mut objects, desired.is_complete);
    for service in &mut services {
        service.follow_through(&mut pass);
    }
    publish::publish(
        &mut pass,
        &services,
        listeners,
        &fronts,
        desired.is_complete,
    );
    fronts.note_progress(&mut objects, &pass);
    objects::report(objects, &mut pass);

    for service in services {
        service.conclude(&mut pass);
    }
    pass.plan.services.sort_by(|a, b| a.name.cmp(&b.name));
    definitions.conclude(&mut pass);
    pass.plan
}
