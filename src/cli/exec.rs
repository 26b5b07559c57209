//! `cutover exec`.

use anyhow::Context;
use cutover_core::{
    base::ServiceName,
    plan::Start,
    state::{
        layout::Layout,
        observed::{ContainerRole, ContainerState, Identity},
        stored::ServiceState,
    },
};

use super::{Exit, Outcome, args::Exec, require_history};
use crate::{
    adapters::{docker::Engine, store},
    controller::launch,
};

pub async fn exec(layout: &Layout, args: &Exec) -> Outcome {
    require_history(layout)?;
    let (name, remembered) = (
        ServiceName::from(args.service.as_str()),
        store::load(layout)?.state,
    );
    let memory = remembered
        .services
        .get(&name)
        .with_context(|| format!("there is no service {name}"))?;
    let start = serving(&name, memory, args.version.as_deref())?;
    let engine = Engine::new(layout);
    let code = if args.new {
        engine
            .run_once(launch(&start, layout), args.command.clone())
            .await?
    } else {
        let containers = engine.list().await?.into_iter().filter(|seen| {
            let is_instance = seen.identity.revision == start.identity.revision
                && seen.identity.role != ContainerRole::PreStart;
            is_instance
                && seen.state == ContainerState::Running
                && !memory.stopping.contains(&seen.id)
        });
        let oldest = containers.min_by_key(|seen| seen.since);
        let instance = oldest.with_context(|| {
            format!("no instance of {name} is running; --new starts a container of its own")
        })?;
        engine.exec(&instance.id, args.command.clone()).await?
    };
    Ok(Exit::PassedOn(code.try_into().unwrap_or(u8::MAX)))
}

/// The revision that serves, or else the one that is asked for, so that one which never got
/// healthy can be looked into.
fn serving(
    name: &ServiceName,
    memory: &ServiceState,
    version: Option<&str>,
) -> anyhow::Result<Start> {
    let asked = memory
        .desired_default()
        .into_iter()
        .chain(memory.desired.values())
        .filter_map(|ask| ask.revision.as_ref());
    let mut known = memory
        .active_revisions()
        .chain(asked)
        .filter_map(|id| memory.revisions.get_key_value(id));
    let (id, revision) = known
        .find(|(_, revision)| version.is_none_or(|version| revision.version.as_str() == version))
        .with_context(|| {
            format!(
                "{name} has no revision of {} yet",
                version.unwrap_or("its default")
            )
        })?;
    let (container, image_id) =
        (revision.container().zip(revision.image_id())).with_context(|| {
            format!(
                "{} of {name} is not a container that cutover starts",
                revision.version
            )
        })?;
    let identity = Identity {
        service: name.clone(),
        version: revision.version.clone(),
        revision: id.clone(),
        protocol: revision.protocol,
        role: ContainerRole::Instance { slot: 0 },
    };
    Ok(Start {
        identity,
        container: container.clone(),
        image_id: image_id.clone(),
        hook: None,
        has_egress: !revision.egress.is_empty(),
    })
}
