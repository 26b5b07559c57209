//! `cutover wait`.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use cutover_core::{
    base::ServiceName,
    state::{
        layout::Layout,
        status::{DesiredDefault, Phase, Status, StatusError, printable},
    },
};
use tokio::time::{sleep, timeout};

use super::{Exit, Outcome, args::Wait, output, progress::Progress};
use crate::{
    api::control::{Connection, Reply, Request},
    controller::Observation,
};

const CONNECT_EVERY: Duration = Duration::from_millis(20);
/// With no controller, the host itself is looked at this often: `run --once` may have done the work.
const SURVEY_EVERY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Conclusion {
    Converged,
    Rejected,
    Failed,
    /// What was asked for at the time of the call was withdrawn before it served.
    Superseded,
    TimedOut,
    Interrupted,
}

struct Waiter {
    /// Of services, gateways and pipelines. Empty for the whole host.
    names: Vec<String>,
    /// One of these that has gone from the status was removed, not misspelt.
    seen: BTreeSet<String>,
    /// The defaults that were asked for at the time of the call, and have yet to serve.
    pending: Option<BTreeMap<ServiceName, String>>,
    last: Option<Arc<Status>>,
    progress: Progress,
}

pub async fn wait(layout: &Layout, args: &Wait) -> Outcome {
    let names = args.names.clone();
    let mut waiter = Waiter {
        names,
        seen: BTreeSet::new(),
        pending: None,
        last: None,
        progress: Progress::default(),
    };
    let conclusion = timeout(args.timeout, waiter.follow(layout))
        .await
        .unwrap_or(Ok(Conclusion::TimedOut))?;
    let Waiter {
        names,
        last,
        progress,
        ..
    } = waiter;
    drop(progress);
    if args.format.json {
        output::json(
            &serde_json::json!({ "converged": conclusion == Conclusion::Converged, "status": last }),
        )?;
    } else if conclusion == Conclusion::Converged {
        output::line("Converged.")?;
    }
    if conclusion == Conclusion::TimedOut
        && last
            .as_ref()
            .is_none_or(|status| !status.controller.running)
    {
        output::error(&format!(
            "no controller is running on {}",
            layout.root().display()
        ));
    }
    Ok(explain(conclusion, last.as_deref(), &names))
}

impl Waiter {
    async fn follow(&mut self, layout: &Layout) -> anyhow::Result<Conclusion> {
        let mut surveyed = Instant::now();
        loop {
            if let Some(mut connection) = Connection::open(layout, &Request::Follow).await? {
                while let Some(Reply::Status(status)) = connection.next().await? {
                    if let Some(conclusion) = self.take(status)? {
                        return Ok(conclusion);
                    }
                }
                surveyed = Instant::now();
            } else if surveyed.elapsed() >= SURVEY_EVERY {
                if !layout.host_record().exists() {
                    self.progress.show_no_controller();
                } else if let Some(conclusion) =
                    self.take(Arc::new(Observation::status(layout).await?))?
                {
                    return Ok(conclusion);
                }
                surveyed = Instant::now();
            }
            sleep(CONNECT_EVERY).await;
        }
    }

    fn take(&mut self, status: Arc<Status>) -> anyhow::Result<Option<Conclusion>> {
        self.last = Some(status.clone());
        self.seen.extend(
            self.names
                .iter()
                .filter(|name| exists(&status, name))
                .cloned(),
        );
        let conclusion = if self.is_superseded(&status) {
            Some(Conclusion::Superseded)
        } else {
            conclude(&status, &self.names)
        };
        if let Some(unknown) = self.names.iter().find(|name| !self.seen.contains(*name)) {
            anyhow::ensure!(
                !status.is_current || conclusion == Some(Conclusion::Rejected),
                "there is no service, gateway or pipeline {unknown} in the source"
            );
        }
        if conclusion.is_none() {
            self.progress.show(&status, &self.names);
        }
        Ok(conclusion)
    }

    fn is_superseded(&mut self, status: &Status) -> bool {
        let unpinned = |name: &ServiceName| {
            status
                .service(name)
                .filter(|service| service.pinned.is_none())?
                .desired
                .as_ref()
        };
        if self.pending.is_none() && status.is_current {
            let names = status
                .services_named(&self.names)
                .map(|service| &service.name);
            self.pending = Some(
                names
                    .filter_map(|name| Some((name.clone(), unpinned(name)?.settings.clone())))
                    .collect(),
            );
        }
        let Some(pending) = &mut self.pending else {
            return false;
        };
        pending.retain(|name, settings| {
            !unpinned(name).is_some_and(|asked| asked.serves && asked.settings == *settings)
        });
        pending.iter().any(|(name, settings)| {
            let differs = |asked: &DesiredDefault| asked.settings != *settings;
            status.service(name).is_none_or(|service| {
                service.pinned.is_some() || service.desired.as_ref().is_some_and(differs)
            })
        })
    }
}

fn exists(status: &Status, name: &String) -> bool {
    let name = std::slice::from_ref(name);
    status.services_named(name).next().is_some() || status.objects_named(name).next().is_some()
}

/// `None` while there is more to wait for.
pub fn conclude(status: &Status, names: &[String]) -> Option<Conclusion> {
    if !status.is_current {
        return None;
    }
    let (services, objects) = (
        Vec::from_iter(status.services_named(names)),
        Vec::from_iter(status.objects_named(names)),
    );
    // A rejected file does not concern what other files define.
    let is_affected = names.is_empty()
        || names.iter().any(|name| !exists(status, name))
        || services.iter().any(|service| service.stale)
        || objects.iter().any(|(_, object)| object.stale);
    // A service's own phase shows whether it misses Docker.
    let is_elsewhere = |trouble: &StatusError| match &trouble.service {
        Some(name) => services.iter().all(|service| service.name != *name),
        None => trouble.rejected || trouble.source == StatusError::DOCKER,
    };
    let is_converged = if names.is_empty() {
        status.converged
    } else {
        services
            .iter()
            .all(|service| service.phase == Phase::Converged)
            && objects
                .iter()
                .all(|(_, object)| object.phase == Phase::Converged)
            && status.errors.iter().all(is_elsewhere)
    };
    if is_affected && status.errors.iter().any(|trouble| trouble.rejected) {
        Some(Conclusion::Rejected)
    } else if services
        .iter()
        .any(|service| service.phase == Phase::Failed)
    {
        Some(Conclusion::Failed)
    } else {
        is_converged.then_some(Conclusion::Converged)
    }
}

/// Says on stderr why the host is not as desired.
pub fn explain(conclusion: Conclusion, status: Option<&Status>, names: &[String]) -> Exit {
    let errors = status.iter().flat_map(|status| &status.errors);
    let headline = match conclusion {
        Conclusion::Converged => return Exit::AsDesired,
        Conclusion::Rejected => {
            errors
                .filter_map(|trouble| trouble.problem.as_ref())
                .for_each(output::problem);
            output::note("Rejected; the last good content stays in force.");
            return Exit::Refused;
        }
        Conclusion::Failed => "the host has failed to converge",
        Conclusion::Superseded => {
            "an edit or a rollback withdrew the release before it had taken over"
        }
        Conclusion::TimedOut => "timed out before the host converged",
        Conclusion::Interrupted => "interrupted before the host converged",
    };
    output::error(headline);
    let services = status
        .iter()
        .flat_map(|status| status.services_named(names))
        .filter(|service| service.phase != Phase::Converged);
    let objects: Vec<_> = status
        .iter()
        .flat_map(|status| status.objects_named(names))
        .collect();
    let reasons = (services.map(|service| (service.name.as_str(), &service.message)))
        .chain(
            objects
                .iter()
                .map(|(name, object)| (name.as_str(), &object.message)),
        )
        .chain(errors.map(|trouble| (trouble.source.as_str(), &trouble.message)))
        .chain(status.map(|status| ("host", &status.message)));
    for (subject, message) in reasons.filter(|(_, message)| !message.is_empty()) {
        output::note(&printable(&format!(
            "  {subject}: {}",
            message.replace('\n', "\n    ")
        )));
    }
    Exit::Differs
}
