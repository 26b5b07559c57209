//! The connection to Docker, and the deadline on every call.

use std::{collections::HashMap, path::PathBuf, sync::Arc, time::Duration};

use bollard::{BollardRequest, ClientVersion, Docker};
use cutover_core::{
    base::{InstanceId, Owner},
    state::layout::Layout,
};
use hyper::{Uri, header::HeaderValue};
use tokio::sync::{Mutex, OnceCell};

use super::{Error, Result, error::Cause, labels};

const USUAL_HOST: &str = "unix:///var/run/docker.sock";
/// For what Docker answers from memory.
pub(super) const GLANCE: Duration = Duration::from_secs(5);
/// For a question that waits while Docker works on the same object.
pub(super) const QUESTION: Duration = Duration::from_secs(15);
/// For a change.
pub(super) const EFFECT: Duration = Duration::from_secs(60);
/// Between questions about something that Docker is about to finish.
pub(super) const POLL: Duration = Duration::from_millis(25);
/// The client's own limit is one for all calls, so it is put out of the way of ours.
const CLIENT_LIMIT: Duration = Duration::from_secs(365 * 24 * 60 * 60);

/// Docker, as one state directory sees it. Clones share the connection.
#[derive(Clone)]
pub struct Engine {
    pub(super) owner: Owner,
    pub(super) layout: Layout,
    client: Arc<OnceCell<Docker>>,
    log_driver: Arc<OnceCell<String>>,
    pub(super) network_creation: Arc<Mutex<()>>,
}

impl Engine {
    /// Touches nothing: the first call connects.
    pub fn new(layout: &Layout) -> Self {
        Self {
            owner: layout.owner(),
            layout: layout.clone(),
            client: Arc::default(),
            log_driver: Arc::default(),
            network_creation: Arc::default(),
        }
    }

    /// Makes one request. `operation` completes the sentence "cannot ...".
    pub async fn call<'a, T, F>(
        &'a self,
        operation: impl Into<String>,
        deadline: Duration,
        request: impl FnOnce(&'a Docker) -> F,
    ) -> Result<T>
    where
        F: Future<Output = std::result::Result<T, bollard::errors::Error>>,
    {
        let answer = async { request(self.client.get_or_try_init(connect).await?).await };
        match tokio::time::timeout(deadline, answer).await {
            Ok(answer) => answer.map_err(|error| Error::new(operation, error)),
            Err(_) => Err(Error::new(operation, Cause::Silent(deadline))),
        }
    }

    /// The client, for a stream. The caller sets the deadlines.
    pub(super) async fn client(&self, operation: &str) -> Result<&Docker> {
        self.call(operation, GLANCE, |docker| async move { Ok(docker) })
            .await
    }

    /// The daemon's default. It is asked once, since the answer takes Docker a while.
    pub(super) async fn log_driver(&self) -> Result<&str> {
        let ask = || async {
            let info = self
                .call("read Docker's settings", QUESTION, |docker| docker.info())
                .await?;
            Ok::<_, Error>(info.logging_driver.unwrap_or_default())
        };
        Ok(self.log_driver.get_or_try_init(ask).await?)
    }

    pub(super) fn owner_filter(&self) -> HashMap<&'static str, Vec<String>> {
        HashMap::from([("label", vec![format!("{}={}", labels::OWNER, self.owner)])])
    }
}

pub(super) fn short_id(id: &str) -> InstanceId {
    id.get(..12).unwrap_or(id).into()
}

/// Where Docker's socket may be: the usual place, and the one that `DOCKER_HOST` names.
pub fn socket_paths() -> Vec<PathBuf> {
    let hosts = [USUAL_HOST.to_owned()]
        .into_iter()
        .chain(std::env::var("DOCKER_HOST"));
    hosts
        .filter_map(|host| host.strip_prefix("unix://").map(PathBuf::from))
        .collect()
}

async fn connect() -> std::result::Result<Docker, bollard::errors::Error> {
    let docker = match std::env::var("DOCKER_HOST") {
        Ok(host) if !host.is_empty() => Docker::connect_with_host(&host),
        _ => Docker::connect_with_host(USUAL_HOST),
    };
    let docker = docker?
        .with_timeout(CLIENT_LIMIT)
        .negotiate_version()
        .await?;
    let version = docker.client_version();
    Ok(docker.with_request_modifier(move |request| amend(request, version)))
}

/// Makes up for two slips of the client: it leaves the negotiated version out of the path, and it
/// encodes credentials in an alphabet that Docker does not read, which breaks some passwords.
fn amend(mut request: BollardRequest, version: ClientVersion) -> BollardRequest {
    if let Some(uri) = versioned(request.uri(), version) {
        *request.uri_mut() = uri;
    }
    if let Some(value) = request.headers_mut().get_mut("x-registry-auth")
        && let Ok(text) = value.to_str()
        && let Ok(url_safe) = HeaderValue::try_from(text.replace('+', "-").replace('/', "_"))
    {
        *value = url_safe;
    }
    request
}

fn versioned(uri: &Uri, version: ClientVersion) -> Option<Uri> {
    let path = uri
        .path_and_query()
        .filter(|path| !path.path().starts_with("/v1."))?;
    let mut parts = uri.clone().into_parts();
    parts.path_and_query = Some(format!("/v{version}{path}").parse().ok()?);
    Uri::from_parts(parts).ok()
}
