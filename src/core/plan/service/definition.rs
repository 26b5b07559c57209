//! Stage: announces an edit of the service's definition, and applies the two effects that an edit
//! has only once. Everything else follows from comparing the definition with what runs.

use std::sync::Arc;

use super::{input::ServiceInput, release::ReleaseState, state::StateParts};
use crate::{
    manifest::{Service, Version},
    plan::{
        Action, NoticeKind,
        changes::{changed_fields, controller_only_fields},
        effects::ServiceEffects,
    },
    state::stored::{Backing, PreStart},
};

pub fn apply_edit(
    input: &ServiceInput<'_>,
    state: &mut StateParts,
    effects: &mut ServiceEffects<'_, '_>,
) {
    let Some(new) = &input.spec.definition else {
        return;
    };
    let Some(old) = input.host.last_good(&input.spec.name) else {
        effects.notice(NoticeKind::Changed, None, "added".to_owned());
        return;
    };
    if old == new {
        return;
    }
    let changes = changed_fields(old, new);
    if !changes.is_empty() {
        effects.notice(NoticeKind::Changed, None, changes.join(", "));
    }
    let settings = controller_only_fields(&changes);
    if !settings.is_empty() {
        effects.step(
            Action::Configure,
            format!("apply the new {}", settings.join(", ")),
        );
    }
    scale_substitute(old, new, state);
    if old.pre_start != new.pre_start {
        retry_failed_hooks(state);
    }
}

/// While a pin or a failure keeps the manifest's default from serving, an edit of its `replicas` is
/// applied to the revision that serves in its place.
fn scale_substitute(old: &Service, new: &Service, state: &mut StateParts) {
    let Some(replicas) = default_replicas(new) else {
        return;
    };
    if old.default != new.default || default_replicas(old) == Some(replicas) {
        return;
    }
    let substitute = match &state.release.state {
        ReleaseState::Pinned(pin) => Some(&pin.to),
        ReleaseState::Aborted(_) => state.release.stable(),
        ReleaseState::Following | ReleaseState::RollingOut(_) => None,
    };
    if let Some(Backing::Container { container, .. }) =
        substitute.and_then(|id| state.revisions.backing_mut(id))
    {
        Arc::make_mut(container).replicas = replicas;
    }
}

fn default_replicas(service: &Service) -> Option<u32> {
    match service.versions.get(&service.default)? {
        Version::Container(container) => Some(container.replicas),
        Version::Endpoints(_) | Version::Discovered(_) => None,
    }
}

/// A hook that has been edited may now succeed, so every revision whose hook failed tries again.
fn retry_failed_hooks(state: &mut StateParts) {
    for (id, run) in state.runs.iter_mut() {
        if !matches!(run.pre_start, PreStart::Failed(_)) {
            continue;
        }
        run.pre_start = PreStart::Due;
        let failure = state.release.state.failure();
        if failure.is_some_and(|failure| failure.desired.revision.as_ref() == Some(id)) {
            state.release.state = ReleaseState::Following;
        }
    }
}
