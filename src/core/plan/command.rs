//! A person's commands. They change only what is remembered, and the planner does the rest.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::{
    base::{RevisionId, ServiceName, Timestamp},
    manifest::Service,
    plan::{Notice, NoticeKind, changed_fields},
    state::stored::{
        DesiredRevision, Failure, HostState, Override, Pin, PreStart, RolloutProgress, RunState,
        ServiceState, StoredState, Update,
    },
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Command {
    /// `full` skips all remaining steps.
    Promote {
        service: ServiceName,
        full: bool,
    },
    Abort(ServiceName),
    Retry(ServiceName),
    Pause(ServiceName),
    Resume(ServiceName),
    /// `to` is a revision's id, or a version's name.
    Rollback {
        service: ServiceName,
        to: Option<String>,
    },
    RollbackAll,
    RetryAll,
}

impl Command {
    fn service(&self) -> Option<&ServiceName> {
        match self {
            Self::Promote { service, .. } | Self::Rollback { service, .. } => Some(service),
            Self::Abort(service)
            | Self::Retry(service)
            | Self::Pause(service)
            | Self::Resume(service) => Some(service),
            Self::RollbackAll | Self::RetryAll => None,
        }
    }
}

#[derive(Debug, Default)]
pub struct CommandOutcome {
    /// None, if all was already as the command asks.
    pub updates: Vec<Update>,
    pub notices: Vec<Notice>,
    pub message: String,
}

const RETRYING: &str = "trying what the manifest asks for again";

/// Why a command cannot be carried out.
type Refusal = String;
type Asked = BTreeMap<ServiceName, Arc<Service>>;

/// `asked` is what the source now says.
pub fn apply_command(
    command: &Command,
    remembered: &StoredState,
    asked: &Asked,
    now: Timestamp,
) -> Result<CommandOutcome, Refusal> {
    let mut host = HostState::clone(&remembered.host);
    let mut steered = match (command, command.service()) {
        (Command::Retry(name), _) if host.overrides.remove(name).is_some() => {
            let own = remembered
                .services
                .get(name)
                .map(|memory| steer_service(command, name, memory, now));
            CommandOutcome {
                message: format!("{name}: {RETRYING}"),
                ..own.transpose()?.unwrap_or_default()
            }
        }
        (_, Some(name)) => {
            let memory = remembered
                .services
                .get(name)
                .ok_or_else(|| format!("there is no service named {name}"))?;
            steer_service(command, name, memory, now)
                .map_err(|refusal| format!("{name}: {refusal}"))?
        }
        (Command::RollbackAll, None) => CommandOutcome {
            message: roll_back_all(&mut host, remembered, asked)?,
            ..CommandOutcome::default()
        },
        (_, None) => {
            host.overrides.clear();
            host.objects.overrides.clear();
            let mut all = CommandOutcome {
                message: "trying what the manifests ask for again".to_owned(),
                ..CommandOutcome::default()
            };
            for (name, memory) in &remembered.services {
                let one = steer_service(&Command::Retry(name.clone()), name, memory, now)?;
                all.updates.extend(one.updates);
                all.notices.extend(one.notices);
            }
            all
        }
    };
    if host != *remembered.host {
        steered.updates.push(Update::Host(Arc::new(host)));
    }
    Ok(steered)
}

fn steer_service(
    command: &Command,
    name: &ServiceName,
    before: &ServiceState,
    now: Timestamp,
) -> Result<CommandOutcome, Refusal> {
    let mut memory = before.clone();
    let (kind, message) = match command {
        Command::Promote { full, .. } => {
            (NoticeKind::OperatorCommand, promote(&mut memory, *full)?)
        }
        Command::Pause(_) => {
            let steps = step_count(&memory);
            let progress = under_way(&mut memory)?;
            if progress.step >= steps {
                return Err(format!(
                    "{} has passed its last step; `cutover abort` turns it back",
                    progress.candidate
                ));
            }
            progress.paused_at.get_or_insert(now);
            (
                NoticeKind::OperatorCommand,
                format!(
                    "paused {}; it is still judged, and turned back if it fails",
                    progress.candidate
                ),
            )
        }
        Command::Resume(_) => {
            let progress = under_way(&mut memory)?;
            if let (Some(paused_at), Some(hold)) = (progress.paused_at.take(), &mut progress.hold) {
                hold.since = hold.since + now.since(paused_at.max(hold.since));
            }
            (
                NoticeKind::OperatorCommand,
                format!("resumed {}", progress.candidate),
            )
        }
        Command::Abort(_) => (NoticeKind::RolloutFailed, abort(&mut memory)?),
        Command::Retry(_) | Command::RetryAll => {
            (NoticeKind::OperatorCommand, retry(&mut memory, now))
        }
        Command::Rollback { to, .. } => {
            let message = roll_back(&mut memory, to.as_deref())?;
            // Otherwise the planner announces it, when the pinned revision has taken over.
            let is_done = memory.pin.as_ref().map(|pin| &pin.to) == memory.stable();
            (
                if is_done {
                    NoticeKind::RolledBack
                } else {
                    NoticeKind::OperatorCommand
                },
                message,
            )
        }
        Command::RollbackAll => return Err("that command is for the whole host".to_owned()),
    };
    let mut steered = CommandOutcome {
        message: format!("{name}: {message}"),
        ..CommandOutcome::default()
    };
    if memory != *before {
        let revision = memory
            .pin
            .as_ref()
            .map(|pin| pin.to.clone())
            .or_else(|| before.desired_default()?.revision.clone());
        steered.notices.push(Notice {
            service: name.clone(),
            kind,
            revision,
            message,
        });
        steered
            .updates
            .push(Update::Service(name.clone(), Some(Arc::new(memory))));
    }
    Ok(steered)
}

fn under_way(memory: &mut ServiceState) -> Result<&mut RolloutProgress, Refusal> {
    match (&mut memory.rollout, &memory.failure) {
        (Some(progress), _) => Ok(progress),
        (None, Some(_)) => {
            Err("the rollout has failed; `cutover retry` starts it again".to_owned())
        }
        (None, None) => Err("no rollout is under way".to_owned()),
    }
}

fn step_count(memory: &ServiceState) -> usize {
    let rollout = memory
        .definition
        .as_ref()
        .and_then(|service| service.rollout.as_ref());
    rollout.map_or(0, |rollout| rollout.steps.len())
}

fn promote(memory: &mut ServiceState, full: bool) -> Result<String, Refusal> {
    let steps = step_count(memory);
    let candidate = under_way(memory)?.candidate.clone();
    if !full
        && memory
            .revisions
            .get(&candidate)
            .is_none_or(|revision| revision.run.peak_ready == 0)
    {
        return Err(format!(
            "{candidate} has yet to get healthy, so there is no step to approve; --full skips them all"
        ));
    }
    let progress = under_way(memory)?;
    progress.paused_at = None;
    progress.advance();
    if full || progress.step >= steps {
        progress.step = steps;
        return Ok(format!("promoted {} to the default", progress.candidate));
    }
    Ok(format!(
        "promoted {} to step {} of {steps}",
        progress.candidate,
        progress.step + 1
    ))
}

fn abort(memory: &mut ServiceState) -> Result<String, Refusal> {
    if let Some(failure) = &memory.failure {
        return Ok(failure.message.clone());
    }
    let is_releasing = |ask: &&DesiredRevision| {
        memory.pin.is_none()
            && memory
                .stable()
                .is_some_and(|stable| ask.revision.as_ref() != Some(stable))
    };
    let (Some(ask), Some(service)) = (
        memory.desired_default().filter(is_releasing).cloned(),
        &memory.definition,
    ) else {
        return Err(
            "no rollout is under way; `cutover rollback` returns to the previous revision"
                .to_owned(),
        );
    };
    let what = ask
        .revision
        .as_ref()
        .map_or(service.default.as_str(), RevisionId::as_str);
    let message = format!("{what} was turned back: aborted by command");
    memory.failure = Some(Failure {
        desired: ask,
        message: message.clone(),
    });
    memory.rollout = None;
    Ok(message)
}

fn retry(memory: &mut ServiceState, now: Timestamp) -> String {
    let mut is_retried = memory.pin.take().is_some() | memory.failure.take().is_some();
    for ask in memory.desired.values_mut() {
        if let Some(revision) = ask
            .revision
            .as_ref()
            .and_then(|id| memory.revisions.get_mut(id))
        {
            if revision.run.peak_ready > 0 {
                continue;
            }
            if matches!(revision.pre_start, PreStart::Failed(_)) {
                revision.pre_start = PreStart::Due;
            }
            revision.run = RunState::default();
        }
        // The tag is looked up again, in case the image has been built anew.
        (ask.revision, ask.since, is_retried) = (None, now, true);
    }
    if is_retried {
        RETRYING
    } else {
        "nothing has failed or is pinned"
    }
    .to_owned()
}

fn roll_back(memory: &mut ServiceState, to: Option<&str>) -> Result<String, Refusal> {
    let ask = memory
        .desired_default()
        .cloned()
        .ok_or("it has not been deployed yet")?;
    let target = match (to, &memory.pin, memory.stable()) {
        (Some(to), ..) => find_revision(memory, to)?,
        (None, Some(pin), _) => pin.to.clone(),
        // The release has not finished, so what it replaces is the previous revision.
        (None, None, Some(stable)) if ask.revision.as_ref() != Some(stable) => stable.clone(),
        // Two people may be answering the same incident.
        (None, None, Some(stable)) if memory.was_reverted => {
            let left = memory
                .history
                .last()
                .map(|left| format!(" from {left}"))
                .unwrap_or_default();
            return Err(format!(
                "the manifest has already gone back{left} to {stable}; name a revision with --to"
            ));
        }
        (None, None, _) => memory
            .history
            .last()
            .cloned()
            .ok_or("there is no previous revision to return to")?,
    };
    if ask.revision.as_ref() == Some(&target) {
        return Err(format!(
            "{target} is what the manifest asks for; `cutover retry` releases a pin"
        ));
    }
    let message = format!(
        "pinned to {target}, until the manifest asks for another revision or `cutover retry`"
    );
    memory.pin = Some(Pin {
        to: target,
        instead_of: ask,
    });
    (memory.rollout, memory.failure) = (None, None);
    Ok(message)
}

fn find_revision(memory: &ServiceState, name: &str) -> Result<RevisionId, Refusal> {
    let earlier = memory.history.iter().rev();
    let known: Vec<_> = earlier
        .chain(
            memory
                .active_revisions()
                .filter(|id| !memory.history.contains(id)),
        )
        .collect();
    let has_version = |id: &&&RevisionId| {
        memory
            .revisions
            .get(id)
            .is_some_and(|revision| revision.version.as_str() == name)
    };
    let found = known
        .iter()
        .find(|id| id.as_str() == name)
        .or_else(|| known.iter().find(has_version));
    found.map(|id| (*id).clone()).ok_or_else(|| {
        let known: Vec<_> = known.iter().map(|id| id.as_str()).collect();
        format!(
            "there is no revision {name}; there are {}",
            known.join(", ")
        )
    })
}

fn roll_back_all(
    host: &mut HostState,
    remembered: &StoredState,
    asked: &Asked,
) -> Result<String, Refusal> {
    if !host.has_settled_before {
        return Err("there is no previous desired state to return to".to_owned());
    }
    let in_force = |name| {
        remembered
            .services
            .get(name)
            .and_then(|memory| memory.definition.clone())
    };
    // A change that still waits for a dependency is part of the same release.
    let waiting = asked
        .keys()
        .filter(|name| !host.before.contains_key(name))
        .map(|name| (name, in_force(name)));
    let mut overrides = host.overrides.clone();
    for (name, restored) in host
        .before
        .iter()
        .map(|(name, before)| (name, before.clone()))
        .chain(waiting)
    {
        let is_gone = remembered
            .services
            .get(name)
            .is_none_or(|memory| memory.absent_since.is_some());
        let refused = asked
            .get(name)
            .cloned()
            .or_else(|| in_force(name).filter(|_| !is_gone));
        if refused != restored {
            overrides.entry(name.clone()).or_insert(Override {
                rolled_back: refused,
                restored,
            });
        }
    }
    host.overrides = overrides;
    let describe = |(name, pin): (&ServiceName, &Override)| match (&pin.rolled_back, &pin.restored)
    {
        (Some(refused), Some(restored)) => {
            format!(
                "\n  {name}: {}",
                changed_fields(refused, restored).join(", ")
            )
        }
        (None, _) => format!("\n  {name}: brought back"),
        (_, None) => format!("\n  {name}: removed"),
    };
    host.objects.roll_back();
    let objects = host
        .objects
        .overrides
        .keys()
        .map(|name| format!("\n  {name}"));
    let names: String = host.overrides.iter().map(describe).chain(objects).collect();
    if names.is_empty() {
        return Err("the previous desired state is the same as this one".to_owned());
    }
    Ok(format!(
        "pinned to the previous desired state, each until its manifest changes or `cutover retry`:{names}"
    ))
}
