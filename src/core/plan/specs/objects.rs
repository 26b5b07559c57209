//! Selects the definition of each gateway and pipeline.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::await_removal;
use crate::{
    manifest::{Object, ObjectName},
    plan::{Action, Condition, Step, changes::object_changes, effects::Effects, input::Input},
    state::stored::{HostState, StoredObject},
};

/// What one gateway or pipeline should converge on in this pass.
pub struct ObjectSpec {
    pub definition: Arc<Object>,
    /// The source, or `rollback --all`, asks for it. Otherwise it is only kept for now.
    pub is_requested: bool,
    /// `rollback --all` selected the definition.
    pub is_restored: bool,
    /// The source has no usable definition of it, or of one of its pipelines.
    pub is_stale: bool,
}

/// The gateways and pipelines of this pass.
#[derive(Default)]
pub struct Objects(BTreeMap<ObjectName, ObjectSpec>);

impl Objects {
    pub fn iter(&self) -> impl Iterator<Item = (&ObjectName, &ObjectSpec)> {
        self.0.iter()
    }

    pub fn get(&self, name: &ObjectName) -> Option<&ObjectSpec> {
        self.0.get(name)
    }

    pub fn has_gateway(&self) -> bool {
        self.0
            .values()
            .any(|object| object.definition.gateway().is_some())
    }

    fn uses_pipeline(&self, name: &ObjectName) -> bool {
        self.0
            .values()
            .any(|object| object.definition.pipelines().any(|used| used == name))
    }
}

pub fn select_objects(
    input: &Input<'_>,
    host: &mut HostState,
    effects: &mut Effects<'_>,
) -> Objects {
    let desired = input.desired;
    let overrides = &mut host.objects.overrides;
    overrides.retain(|name, pin| pin.still_applies(desired.objects.get(name), desired.is_complete));

    // Gateways sort before pipelines, so each pipeline knows whether a gateway still uses it.
    let mut names: BTreeSet<_> = desired.objects.keys().cloned().collect();
    names.extend(host.objects.kept.keys().cloned());
    names.extend(host.objects.overrides.keys().cloned());

    let mut objects = Objects::default();
    for name in names {
        let stored = host.objects.kept.remove(&name);
        let old = stored.as_ref().map(|kept| kept.definition.clone());
        let pin = host.objects.overrides.get(&name);
        let is_restored = pin.is_some();
        let requested = pin.map_or(desired.objects.get(&name), |pin| pin.restored.as_ref());
        let is_requested = requested.is_some();
        let is_used = objects.uses_pipeline(&name);
        let selected = match (requested, stored) {
            (Some(definition), _) => Some(StoredObject {
                definition: definition.clone(),
                absent_since: None,
            }),
            (None, Some(kept)) if is_used || !is_restored => {
                keep_absent(input, kept, is_used, effects)
            }
            (None, _) => None,
        };

        let new = selected.as_ref().map(|kept| &kept.definition);
        if old.as_ref() != new {
            if let Some(change) = describe_change(old.as_deref(), new.map(Arc::as_ref)) {
                effects.add_step(Step::new(Action::Configure, format!("{name}: {change}")));
            }
            if !is_restored && host.begin_change() {
                host.objects.before.entry(name.clone()).or_insert(old);
            }
        }
        if let Some(kept) = selected {
            let spec = ObjectSpec {
                definition: kept.definition.clone(),
                is_requested,
                is_restored,
                is_stale: !is_requested && !desired.is_complete,
            };
            objects.0.insert(name.clone(), spec);
            host.objects.kept.insert(name, kept);
        }
    }
    report_stale(&mut objects, effects);
    objects
}

/// Returns an object that the source lacks, unless it is time to remove it.
fn keep_absent(
    input: &Input<'_>,
    kept: StoredObject,
    is_used: bool,
    effects: &mut Effects<'_>,
) -> Option<StoredObject> {
    if !input.desired.is_complete {
        return Some(StoredObject {
            absent_since: None,
            ..kept
        });
    }
    let since = kept.absent_since.unwrap_or(input.now);
    let condition =
        await_removal(input, since, effects).or(is_used.then_some(Condition::StillNeeded))?;
    effects.report_object(&kept.definition.name, condition);
    Some(StoredObject {
        absent_since: Some(since),
        ..kept
    })
}

/// Reports each stale object. A gateway is also stale while one of its pipelines is.
fn report_stale(objects: &mut Objects, effects: &mut Effects<'_>) {
    let stale = objects.iter().filter(|(_, object)| object.is_stale);
    let stale: BTreeSet<_> = stale.map(|(name, _)| name.clone()).collect();
    for (name, object) in &mut objects.0 {
        object.is_stale |= object
            .definition
            .pipelines()
            .any(|pipeline| stale.contains(pipeline));
        if object.is_stale {
            effects.report_object(name, Condition::SourceUnusable);
        }
    }
}

fn describe_change(old: Option<&Object>, new: Option<&Object>) -> Option<String> {
    match (old, new) {
        (None, _) => Some("add it".to_owned()),
        (_, None) => Some("remove it".to_owned()),
        (Some(old), Some(new)) => {
            let keys = object_changes(old, new);
            (!keys.is_empty()).then(|| format!("apply the new {}", keys.join(", ")))
        }
    }
}
