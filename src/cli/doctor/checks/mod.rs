//! Checks of the host, each with its remedy. They change nothing, and need no running controller.

mod files;
mod inotify;
mod ports;
mod programs;

use std::{collections::BTreeSet, net::SocketAddr, path::Path, sync::Arc};

use cutover_core::{
    manifest::Service,
    plan::Desired,
    state::{layout::Layout, stored::StoredState},
};
use serde::Serialize;

use crate::{
    adapters::{
        docker::Engine,
        envoy::{Admin, process::Launcher},
        kv::StoreUrl,
        store,
    },
    controller::{
        Manifests,
        control::{Connection, Request},
    },
};

#[derive(Debug, Serialize)]
pub struct Check {
    pub name: &'static str,
    pub grade: Grade,
    pub message: String,
    /// There is one unless the grade is `Ok`.
    pub remedy: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Grade {
    Ok,
    /// The manifests can run as they are.
    Warn,
    Fail,
}

impl Check {
    fn ok(name: &'static str, message: impl Into<String>) -> Self {
        Self {
            name,
            grade: Grade::Ok,
            message: message.into(),
            remedy: None,
        }
    }

    fn warn(name: &'static str, message: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self {
            name,
            grade: Grade::Warn,
            message: message.into(),
            remedy: Some(remedy.into()),
        }
    }

    fn fail(name: &'static str, message: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self {
            grade: Grade::Fail,
            ..Self::warn(name, message, remedy)
        }
    }

    /// The lack of what the manifests do not use is only a warning.
    fn matters_if(self, is_needed: bool) -> Self {
        if is_needed || self.grade != Grade::Fail {
            return self;
        }
        Self {
            grade: Grade::Warn,
            message: format!("{} (these manifests do not need it)", self.message),
            ..self
        }
    }
}

/// `manifests` is an error if they are in a store that gives none.
pub async fn examine(
    layout: &Layout,
    source: &Path,
    mut manifests: anyhow::Result<Manifests>,
    launcher: Launcher,
) -> Vec<Check> {
    let (stored, unreadable) = match store::load(layout) {
        Ok(stored) => (stored, None),
        Err(error) => (Default::default(), Some(error)),
    };
    if let Ok(manifests) = &mut manifests {
        manifests.hold(&stored.state);
        manifests.read(&stored.state.definitions());
    }
    let nothing = Desired::default();
    let desired = manifests.as_ref().map_or(&nothing, Manifests::desired);
    // With nothing to go by, assume the usual: containers behind Envoy.
    let is_unknown = desired.services.is_empty() && desired.objects.is_empty();
    let gateways: Vec<_> = desired
        .objects
        .values()
        .filter_map(|object| object.gateway())
        .collect();
    let needs_envoy = is_unknown || desired.needs_envoy();
    let needs_docker = is_unknown
        || !desired.images().is_empty()
        || (needs_envoy && matches!(launcher, Launcher::Image(_)));

    let engine = Engine::new(layout);
    let admin = Admin::new(layout.admin_socket());
    let listening = admin
        .loaded(None)
        .await
        .map(|loaded| loaded.listening)
        .unwrap_or_default();
    let held: BTreeSet<_> = (stored.published.all_listeners())
        .filter(|listener| listening.contains(&listener.name()))
        .filter_map(|listener| listener.address())
        .collect();
    let mut wanted: BTreeSet<_> = desired
        .services
        .values()
        .filter_map(|service| service.listen)
        .collect();
    wanted.extend(gateways.iter().flat_map(|gateway| gateway.addresses()));
    let files = inotify::files(&wanted, &gateways);
    wanted.extend(unopened_apis(layout, desired, &stored.state).await);

    let mut checks = vec![
        check_manifests(source, &manifests),
        programs::docker(&engine).await.matters_if(needs_docker),
        programs::envoy(layout, &launcher, &engine, &admin)
            .await
            .matters_if(needs_envoy),
    ];
    // Without the state, Envoy's own ports would be taken for another program's.
    if unreadable.is_none() || listening.is_empty() {
        checks.extend(ports::check(
            &wanted,
            &held,
            matches!(launcher, Launcher::Image(_)),
        ));
    }
    let directory = files::state_directory(layout);
    let unreadable = unreadable.filter(|_| directory.grade != Grade::Fail);
    checks.push(directory);
    let remedy = "run the version of cutover that wrote it, as the same user";
    checks
        .extend(unreadable.map(|error| {
            Check::fail("state", crate::adapters::os::errors::causes(&error), remedy)
        }));
    checks.push(files::shared_memory().matters_if(needs_envoy && launcher != Launcher::External));
    checks.push(files::path_length(layout));
    checks.push(inotify::check(files, !held.is_empty()));
    checks
}

/// The addresses of the backend APIs, less those that a running controller was given already.
async fn unopened_apis(
    layout: &Layout,
    desired: &Desired,
    remembered: &StoredState,
) -> BTreeSet<SocketAddr> {
    let address = |service: &Arc<Service>| Some(service.backend_api.as_ref()?.listen);
    let wanted: BTreeSet<_> = desired.services.values().filter_map(address).collect();
    match Connection::open(layout, &Request::Follow).await {
        Ok(Some(_)) => {
            &wanted
                - &remembered
                    .definitions()
                    .iter()
                    .filter_map(address)
                    .collect()
        }
        _ => wanted,
    }
}

fn check_manifests(source: &Path, manifests: &anyhow::Result<Manifests>) -> Check {
    const NAME: &str = "manifests";
    let manifests = match manifests {
        Ok(manifests) => manifests,
        Err(error) => {
            let remedy =
                "check the store's address and credentials, and that a release is published";
            return Check::fail(NAME, format!("{error:#}"), remedy);
        }
    };
    // A store's URL can hold a password.
    let url = StoreUrl::of_source(source).and_then(Result::ok);
    let shown = url
        .as_ref()
        .map_or_else(|| source.display().to_string(), ToString::to_string);
    match manifests.problems() {
        [] => Check::ok(NAME, format!("{shown} is valid")),
        _ if url.is_none() && source.try_exists().is_ok_and(|exists| !exists) => Check::warn(
            NAME,
            format!("there is no {shown}, so no port is checked"),
            "write one with `cutover init`, or name yours with -f",
        ),
        [first, ..] => Check::fail(
            NAME,
            first.to_string(),
            format!("`cutover validate -f {shown}` shows every error"),
        ),
    }
}
