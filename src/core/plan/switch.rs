//! A shift of one service's traffic, planned without a look at any other service.
//!
//! On a large host most of a pass goes on services that have not changed. This gives the part of the
//! next pass that a person is waiting for, so that Envoy can be reading it while the whole pass runs.

use std::sync::Arc;

use super::{
    Desired, Plan, definitions::Definitions, pass::Pass, route_steps::describe_routes,
    service::ServicePass,
};
use crate::{
    base::Timestamp,
    manifest::Service,
    state::{observed::Observed, stored::StoredState},
    xds::{File, ServiceRoute},
};

/// `None` unless one service was edited, and all that it needs now is other answers at the doors it has.
///
/// Only the plan's files, updates, steps and notices hold. [`plan`](super::plan) must follow.
pub fn plan_switch(
    desired: &Desired,
    observed: &Observed,
    remembered: &StoredState,
    now: Timestamp,
) -> Option<Plan> {
    let (old, new) = sole_edit(desired, remembered)?;
    if !stands_alone(old, new) || observed.published.listeners.is_none() {
        return None;
    }
    let mut pass = Pass::new(observed, remembered, now);
    let mut definitions = Definitions::new(desired, remembered);
    let choice = definitions.choose(&new.name, &mut pass);
    let mut service = ServicePass::decide(new.name.clone(), choice, &mut pass);
    let definition = service
        .in_force()
        .filter(|definition| definition == new && !service.is_frozen)?;
    let answered = |door: &&ServiceRoute| {
        let answer = service.answer(&definition, door.is_egress(), &pass);
        // A door with no instance behind it may be lost to another service.
        answer.proxy().is_some().then(|| ServiceRoute {
            listener_keys: door.listener_keys.clone(),
            hosts: door.hosts.clone(),
            action: answer,
        })
    };
    service.doors = service
        .published_doors
        .iter()
        .map(answered)
        .collect::<Option<_>>()?;
    service.follow_through(&mut pass);

    for (table, file) in &observed.published.tables {
        let doors: Vec<_> = service
            .doors
            .iter()
            .filter(|door| door.table() == Some(*table))
            .cloned()
            .collect();
        if file
            .part(&new.name)
            .is_some_and(|published| **published != doors)
        {
            let file = file.with_part(new.name.clone(), doors, pass.serial);
            pass.plan.files.push(File::Routes(*table, Arc::new(file)));
        }
    }
    let keeps_clusters = observed.published.clusters_of(&new.name) == Some(&service.clusters);
    if pass.plan.files.is_empty() || !keeps_clusters || !pass.plan.jobs.is_empty() {
        return None;
    }
    describe_routes(&service, &mut pass);
    service.conclude(&mut pass);
    definitions.conclude(&mut pass);
    Some(pass.plan)
}

/// One service's definition in force and the source's, if nothing else differs. What was saved
/// together, such as a new default and the rule that guards it, must be written together.
fn sole_edit<'a>(
    desired: &'a Desired,
    remembered: &'a StoredState,
) -> Option<(&'a Service, &'a Arc<Service>)> {
    let in_force = |name| remembered.services.get(name)?.definition.as_ref();
    let mut edits = desired
        .services
        .values()
        .filter(|new| in_force(&new.name) != Some(new));
    let new = edits.next().filter(|_| edits.next().is_none())?;
    let objects = remembered
        .host
        .objects
        .kept
        .values()
        .map(|kept| &kept.definition);
    objects
        .eq(desired.objects.values())
        .then_some((in_force(&new.name)?, new))
}

/// The edit claims nothing that another service may hold, and waits for none.
fn stands_alone(old: &Service, new: &Service) -> bool {
    (old.listen, &old.hosts, old.protocol) == (new.listen, &new.hosts, new.protocol)
        && new.protocol.takes_requests()
        && new.depends_on.is_empty()
}
