//! Which definition of each gateway and pipeline is in force, and what is reported of it.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{Action, Condition, Desired, pass::Pass};
use crate::{
    manifest::{Gateway, Object, ObjectName, Spec},
    state::{
        status::{ObjectStatus, Phase},
        stored::{HostState, KeptObject},
    },
};

pub struct InForce {
    pub definition: Arc<Object>,
    /// The source asks for it now, rather than having done so once.
    pub is_asked_for: bool,
    is_restored: bool,
    pub waits: Vec<Condition>,
}

pub type Objects = BTreeMap<ObjectName, InForce>;

pub fn choose(desired: &Desired, host: &mut HostState, pass: &mut Pass<'_>) -> Objects {
    host.objects
        .overrides
        .retain(|name, pin| pin.still_applies(desired.objects.get(name), desired.is_complete));
    let memory = &host.objects;
    // Gateways sort first, so each pipeline knows whether one still needs it.
    let names: BTreeSet<_> = desired
        .objects
        .keys()
        .chain(memory.kept.keys())
        .chain(memory.overrides.keys())
        .cloned()
        .collect();
    let mut objects = Objects::new();
    for name in names {
        let earlier = host.objects.kept.remove(&name);
        let pin = host.objects.overrides.get(&name);
        let is_restored = pin.is_some();
        let asked = pin
            .map_or(desired.objects.get(&name), |pin| pin.restored.as_ref())
            .cloned();
        let is_needed = objects
            .values()
            .any(|other| other.definition.pipelines().any(|other| *other == name));
        let chosen = match (asked.clone(), earlier.clone()) {
            (Some(definition), _) => Some((
                KeptObject {
                    definition,
                    absent_since: None,
                },
                None,
            )),
            (None, Some(kept)) if is_needed || !is_restored => {
                linger(kept, is_needed, desired, pass)
            }
            (None, _) => None,
        };

        let (old, new) = (
            earlier.map(|kept| kept.definition),
            chosen.as_ref().map(|(kept, _)| &kept.definition),
        );
        if old.as_ref() != new {
            describe(&name, old.as_deref(), new.map(Arc::as_ref), pass);
            if !is_restored && host.begin_change() {
                host.objects.before.entry(name.clone()).or_insert(old);
            }
        }
        if let Some((kept, wait)) = chosen {
            let (definition, waits) = (kept.definition.clone(), Vec::from_iter(wait));
            objects.insert(
                name.clone(),
                InForce {
                    definition,
                    is_asked_for: asked.is_some(),
                    is_restored,
                    waits,
                },
            );
            host.objects.kept.insert(name, kept);
        }
    }
    share_staleness(&mut objects);
    objects
}

/// A gateway is not as the source says while one of its pipelines is not.
fn share_staleness(objects: &mut Objects) {
    let stale = objects
        .iter()
        .filter(|(_, object)| object.waits.contains(&Condition::Source));
    let stale: BTreeSet<_> = stale.map(|(name, _)| name.clone()).collect();
    for object in objects
        .values_mut()
        .filter(|object| !object.waits.contains(&Condition::Source))
    {
        if object
            .definition
            .pipelines()
            .any(|name| stale.contains(name))
        {
            object.waits.push(Condition::Source);
        }
    }
}

fn linger(
    kept: KeptObject,
    is_needed: bool,
    desired: &Desired,
    pass: &mut Pass<'_>,
) -> Option<(KeptObject, Option<Condition>)> {
    if !desired.is_complete {
        return Some((
            KeptObject {
                absent_since: None,
                ..kept
            },
            Some(Condition::Source),
        ));
    }
    let since = kept.absent_since.unwrap_or(pass.now);
    let due = since + desired.remove_after;
    let wait = match pass.has_come(due) {
        false => Condition::Removal {
            left: due.since(pass.now),
        },
        true => is_needed.then_some(Condition::Handover)?,
    };
    Some((
        KeptObject {
            absent_since: Some(since),
            ..kept
        },
        Some(wait),
    ))
}

fn describe(name: &ObjectName, old: Option<&Object>, new: Option<&Object>, pass: &mut Pass<'_>) {
    let text = match (old, new) {
        (None, _) => "add it".to_owned(),
        (_, None) => "remove it".to_owned(),
        (Some(old), Some(new)) => match changed_keys(old, new).as_slice() {
            [] => return,
            keys => format!("apply the new {}", keys.join(", ")),
        },
    };
    pass.step(None, Action::Configure, format!("{name}: {text}"), None);
}

/// Names what differs, and gives no value.
pub fn changed_keys(old: &Object, new: &Object) -> Vec<String> {
    let mut keys = Vec::new();
    match (&old.spec, &new.spec) {
        (Spec::Gateway(old), Spec::Gateway(new)) => {
            let Gateway {
                listen,
                tcp_service,
                tls,
                guard,
                before,
                routes,
                tracing,
            } = &**old;
            let differences = [
                (*listen != new.listen, "listen"),
                (*tls != new.tls, "tls"),
                (*guard != new.guard, "limits or trustedProxies"),
                (*before != new.before, "before"),
                (
                    (routes, tcp_service) != (&new.routes, &new.tcp_service),
                    "routes",
                ),
                (*tracing != new.tracing, "tracing"),
            ];
            keys.extend(
                differences
                    .into_iter()
                    .filter(|(differs, _)| *differs)
                    .map(|(_, key)| key.to_owned()),
            );
        }
        (Spec::Pipeline(old), Spec::Pipeline(new)) if old != new => {
            let changed = new.steps.iter().filter(|step| !old.steps.contains(step));
            keys.extend(changed.map(|step| format!("steps.{}", step.name)));
            keys.extend(keys.is_empty().then(|| "steps".to_owned()));
        }
        _ => {}
    }
    let rewritten = new
        .files
        .iter()
        .filter(|(path, content)| old.files.get(*path).is_some_and(|old| old != *content));
    keys.extend(rewritten.map(|(path, _)| format!("content of {}", path.display())));
    keys
}

pub fn report(objects: Objects, pass: &mut Pass<'_>) {
    for (
        name,
        InForce {
            definition,
            is_restored,
            mut waits,
            ..
        },
    ) in objects
    {
        waits.sort_by_key(|wait| Reverse(wait.phase()));
        waits.dedup();
        let pin = is_restored.then(|| "pinned by a rollback".to_owned());
        let status = ObjectStatus {
            name: name.short().to_owned(),
            phase: waits.first().map_or(Phase::Converged, Condition::phase),
            message: waits
                .iter()
                .map(Condition::to_string)
                .chain(pin)
                .collect::<Vec<_>>()
                .join("; "),
            listen: definition.gateway().map(|gateway| gateway.listen),
            stale: waits.contains(&Condition::Source),
        };
        match definition.spec {
            Spec::Gateway(_) => pass.plan.gateways.push(status),
            Spec::Pipeline(_) => pass.plan.pipelines.push(status),
        }
    }
}
