//! `cutover run`.

use std::time::Duration;

use anyhow::Context;
use cutover_core::{
    manifest::Health,
    plan::Desired,
    state::{
        layout::Layout,
        status::{Phase, Role},
    },
};
use tokio::{
    signal::unix::{SignalKind, signal},
    time::{Instant, sleep, timeout_at},
};

use super::{
    Exit, Outcome,
    args::Run,
    input, output,
    progress::Progress,
    systemd,
    wait::{
        Conclusion, {self},
    },
};
use crate::{
    adapters::statuses::Statuses,
    controller::{Controller, Manifests, Observation, Settings},
};

pub async fn run(layout: Layout, args: &Run) -> Outcome {
    input::refuse_stdin(&args.source.file)?;
    let settings = Settings {
        launcher: args.envoy.launcher()?,
        templates: args.templates.folder.clone(),
        layout: layout.clone(),
    };
    let mut survey = Observation::open(&settings.layout)?;
    let (mut manifests, joined) =
        super::fleet::join(&settings.layout, args, &survey.remembered.host).await?;
    let in_force = survey.remembered.definitions();
    manifests.hold(&survey.remembered);
    if args.once {
        if !input::accept(&mut manifests, &in_force, &args.format).await? {
            return Ok(Exit::Refused);
        }
        survey.list_containers(manifests.desired()).await;
        survey.require_docker(manifests.desired())?;
    } else if in_force.is_empty()
        && survey.remembered.host.objects.kept.is_empty()
        && joined.is_none()
        && is_hopeless(&mut manifests)
    {
        input::report(manifests.problems(), &args.format)?;
        return Ok(Exit::Refused);
    }
    drop((survey, in_force));

    let patience = patience(manifests.desired());
    let stop = stop_signal().context("cannot catch signals")?;
    let mut controller = Controller::new(settings, manifests)?;
    let server = args.http.bind(&args.source.file).await?;
    controller.check_envoy().await?;
    if let Some(server) = server {
        server.start(&layout, controller.statuses(), controller.vitals());
    }
    systemd::start(controller.statuses(), controller.vitals());
    if let Some(joined) = joined {
        joined.start(&controller);
    }
    if !args.once {
        tracing::info!("watching {}", args.source.file.display());
        tokio::select! {
            never = controller.run() => match never {},
            () = stop => tracing::info!("stopping, and leaving everything serving"),
        }
        systemd::stopping();
        controller.stop().await;
        return Ok(Exit::AsDesired);
    }

    controller.keep_steps();
    let statuses = controller.statuses();
    let conclusion = tokio::select! {
        never = controller.run() => match never {},
        never = Progress::default().follow(statuses.clone()) => match never {},
        conclusion = comes_to_rest(statuses.clone(), patience) => conclusion,
        () = sleep(args.timeout.unwrap_or(Duration::MAX)) => Conclusion::TimedOut,
        () = stop => Conclusion::Interrupted,
    };
    let status = statuses.borrow().clone();
    let steps = controller.stop().await;
    if args.format.json {
        output::json(
            &serde_json::json!({ "converged": conclusion == Conclusion::InForce, "steps": steps, "status": status }),
        )?;
    } else if conclusion == Conclusion::InForce {
        output::line(&format!(
            "Converged after {}.",
            output::count(steps.len(), "step")
        ))?;
    }
    Ok(wait::explain(conclusion, status.as_deref(), &[]))
}

/// A first start on nothing but mistakes ends at once, where a person sees it. A source that is
/// missing or empty is waited for, since configuration management may bring it later.
fn is_hopeless(manifests: &mut Manifests) -> bool {
    manifests.read(&[]);
    manifests.desired().services.is_empty()
        && manifests.desired().objects.is_empty()
        && manifests
            .problems()
            .iter()
            .any(|problem| problem.line.is_some())
}

/// How long `--once` gives a trouble to heal.
fn patience(desired: &Desired) -> Duration {
    let longest = desired
        .services
        .values()
        .map(|service| service.health.start_timeout)
        .max();
    longest.unwrap_or(Health::default().start_timeout)
}

fn stop_signal() -> std::io::Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) = (
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    );
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

/// Unlike `wait`, it lets the other services finish after one has failed, since nobody else will.
/// A trouble gets `patience` to heal.
async fn comes_to_rest(mut statuses: Statuses, patience: Duration) -> Conclusion {
    let mut gives_up_at = None;
    loop {
        let status = statuses.borrow_and_update().clone();
        if let Some(status) = status.filter(|status| status.is_current) {
            let is_moving = status.services.iter().any(|service| {
                service.phase == Phase::Progressing
                    || service
                        .revisions
                        .iter()
                        .any(|revision| revision.role == Role::Retiring)
            });
            match wait::judge(&status, &[]) {
                Some(Conclusion::Failed) if is_moving => {}
                Some(conclusion) => return conclusion,
                None => {}
            }
            let is_troubled = !status.errors.is_empty()
                || status
                    .gateways
                    .iter()
                    .any(|gateway| gateway.phase >= Phase::Degraded)
                || status
                    .services
                    .iter()
                    .any(|service| service.phase >= Phase::Degraded);
            gives_up_at = gives_up_at
                .or(Instant::now().checked_add(patience))
                .filter(|_| is_troubled && (!is_moving || !status.errors.is_empty()));
        }
        let changed = match gives_up_at {
            Some(moment) => timeout_at(moment, statuses.changed()).await.ok(),
            None => Some(statuses.changed().await),
        };
        if !matches!(changed, Some(Ok(()))) {
            return Conclusion::Failed;
        }
    }
}

#[test]
fn a_host_with_only_gateways_has_patience_too() {
    assert_eq!(patience(&Desired::default()), Duration::from_secs(60));
}
