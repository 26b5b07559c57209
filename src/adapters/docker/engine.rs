//! The Docker client. Every request goes through [`Engine::call`], which gives it a timeout.

use std::{collections::HashMap, path::PathBuf, sync::Arc, time::Duration};

use bollard::{BollardRequest, ClientVersion, Docker};
use cutover_core::{
    base::{InstanceId, Owner},
    state::layout::Layout,
};
use hyper::{Uri, header::HeaderValue};
use tokio::sync::{Mutex, OnceCell};

use super::{Error, Result, error::Cause, labels};

const DEFAULT_HOST: &str = "unix:///var/run/docker.sock";
/// The timeout for a request that Docker answers from memory, such as a list of containers.
pub(super) const QUICK_TIMEOUT: Duration = Duration::from_secs(5);
/// The timeout for a read that blocks while Docker works on the same object, such as an inspection.
pub(super) const READ_TIMEOUT: Duration = Duration::from_secs(15);
/// The timeout for a request that changes something, such as creating a container.
pub(super) const WRITE_TIMEOUT: Duration = Duration::from_secs(60);
/// How often to poll for something that Docker is about to finish.
pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(25);
/// bollard has a single timeout for all requests. It is set so high that only the timeouts above
/// take effect.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 60 * 60);

/// A Docker client for the containers and networks that belong to one state directory. Clones share
/// the connection.
#[derive(Clone)]
pub struct Engine {
    pub(super) owner: Owner,
    pub(super) layout: Layout,
    client: Arc<OnceCell<Docker>>,
    log_driver: Arc<OnceCell<String>>,
    /// Held while a network is created, so that concurrent starts do not create it twice.
    pub(super) network_creation: Arc<Mutex<()>>,
}

impl Engine {
    /// Does no I/O. The first request connects to Docker.
    pub fn new(layout: &Layout) -> Self {
        Self {
            owner: layout.owner(),
            layout: layout.clone(),
            client: Arc::default(),
            log_driver: Arc::default(),
            network_creation: Arc::default(),
        }
    }

    /// Makes one request with a timeout. `operation` goes into the error message, where it
    /// completes the sentence "cannot ...".
    pub async fn call<'a, T, F>(
        &'a self,
        operation: impl Into<String>,
        timeout: Duration,
        request: impl FnOnce(&'a Docker) -> F,
    ) -> Result<T>
    where
        F: Future<Output = std::result::Result<T, bollard::errors::Error>>,
    {
        let response = async { request(self.client.get_or_try_init(connect).await?).await };
        match tokio::time::timeout(timeout, response).await {
            Ok(response) => response.map_err(|error| Error::new(operation, error)),
            Err(_) => Err(Error::new(operation, Cause::Timeout(timeout))),
        }
    }

    /// Returns the connected bollard client, for a streaming request. The caller must apply its own
    /// timeouts.
    pub(super) async fn client(&self, operation: &str) -> Result<&Docker> {
        self.call(operation, QUICK_TIMEOUT, |docker| async move { Ok(docker) })
            .await
    }

    /// The daemon's default log driver. It is cached, because Docker is slow to respond to `info`.
    pub(super) async fn log_driver(&self) -> Result<&str> {
        let fetch = || async {
            let info = self
                .call("read Docker's settings", READ_TIMEOUT, |docker| {
                    docker.info()
                })
                .await?;
            Ok::<_, Error>(info.logging_driver.unwrap_or_default())
        };
        Ok(self.log_driver.get_or_try_init(fetch).await?)
    }

    /// Returns Docker's version, and its API version as major and minor numbers.
    pub async fn version(&self) -> Result<(String, Option<(u32, u32)>)> {
        let response = self
            .call("ask Docker for its version", QUICK_TIMEOUT, |docker| {
                docker.version()
            })
            .await?;
        let api = response.api_version.unwrap_or_default();
        let api = api
            .split_once('.')
            .and_then(|(major, minor)| major.parse().ok().zip(minor.parse().ok()));
        Ok((response.version.unwrap_or_default(), api))
    }

    /// A filter for list and event requests that matches only objects with our owner label.
    pub(super) fn owner_filter(&self) -> HashMap<&'static str, Vec<String>> {
        HashMap::from([("label", vec![format!("{}={}", labels::OWNER, self.owner)])])
    }
}

/// Shortens a container id to the 12 characters that `docker ps` shows.
pub(super) fn short_id(id: &str) -> InstanceId {
    id.get(..12).unwrap_or(id).into()
}

/// The paths at which Docker's socket may be: the default one, and the one in `DOCKER_HOST`.
pub fn socket_paths() -> Vec<PathBuf> {
    let hosts = [DEFAULT_HOST.to_owned()]
        .into_iter()
        .chain(std::env::var("DOCKER_HOST"));
    hosts
        .filter_map(|host| host.strip_prefix("unix://").map(PathBuf::from))
        .collect()
}

/// Connects to `DOCKER_HOST`, or to the default socket. bollard does the transport, and itself uses
/// hyperlocal for a Unix socket.
async fn connect() -> std::result::Result<Docker, bollard::errors::Error> {
    let docker = match std::env::var("DOCKER_HOST") {
        Ok(host) if !host.is_empty() => Docker::connect_with_host(&host),
        _ => Docker::connect_with_host(DEFAULT_HOST),
    };
    let docker = docker?
        .with_timeout(CLIENT_TIMEOUT)
        .negotiate_version()
        .await?;
    let version = docker.client_version();
    Ok(docker.with_request_modifier(move |request| fix_request(request, version)))
}

/// Works around two bugs in bollard:
/// - It leaves the negotiated API version out of the request's path.
/// - It encodes registry credentials in standard base64, where Docker expects the URL-safe
///   alphabet. That breaks some passwords.
fn fix_request(mut request: BollardRequest, version: ClientVersion) -> BollardRequest {
    if let Some(uri) = with_api_version(request.uri(), version) {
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

fn with_api_version(uri: &Uri, version: ClientVersion) -> Option<Uri> {
    let path = uri
        .path_and_query()
        .filter(|path| !path.path().starts_with("/v1."))?;
    let mut parts = uri.clone().into_parts();
    parts.path_and_query = Some(format!("/v{version}{path}").parse().ok()?);
    Uri::from_parts(parts).ok()
}
