//! The backend API: an HTTP server for each service that has `backendApi`, through which a deploy
//! script adds and removes versions that listen on Unix sockets.
//!
//! The server validates each request, and hands it to the controller as a [`BackendRequest`].

mod auth;
mod handlers;
mod socket;

use std::{collections::BTreeMap, io, net::SocketAddr, sync::Arc, time::Duration};

use axum::{
    http::StatusCode,
    response::{IntoResponse, Response},
};
use cutover_core::{
    base::ServiceName,
    manifest::{BackendApi, Service},
    state::layout::Layout,
};
use tokio::{
    net::{TcpListener, TcpSocket},
    sync::{mpsc, oneshot, watch},
};

use crate::{
    adapters::os::serve::serve,
    controller::{BackendApis, BackendRequest},
};

const BACKLOG: u32 = 128;

/// An error response: its status, and the reason as text.
#[derive(Debug)]
struct Refusal(StatusCode, String);

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let challenge =
            (self.0 == StatusCode::UNAUTHORIZED).then_some([("www-authenticate", "Bearer")]);
        (self.0, challenge, self.1 + "\n").into_response()
    }
}

/// What the handlers of one server share.
#[derive(Clone)]
struct Api {
    service: watch::Receiver<Arc<Service>>,
    layout: Layout,
    requests: mpsc::Sender<BackendRequest>,
}

impl Api {
    /// The service's latest definition, and the settings of its API.
    fn definition(&self) -> Result<(Arc<Service>, BackendApi), Refusal> {
        let service = self.service.borrow().clone();
        let settings = service.backend_api.clone().ok_or_else(closing)?;
        Ok((service, settings))
    }

    /// Sends a request to the controller, and waits for the reply.
    async fn send<T>(
        &self,
        request: impl FnOnce(oneshot::Sender<T>) -> BackendRequest,
    ) -> Result<T, Refusal> {
        let (reply, response) = oneshot::channel();
        self.requests
            .send(request(reply))
            .await
            .map_err(|_| closing())?;
        response.await.map_err(|_| closing())
    }
}

fn closing() -> Refusal {
    Refusal(
        StatusCode::SERVICE_UNAVAILABLE,
        "this backend API is closing".to_owned(),
    )
}

/// The open servers. Dropping it closes them all.
pub struct Servers {
    layout: Layout,
    /// Each sender gives its server the service's latest definition. Dropping it closes the server,
    /// once the requests that are under way have been answered.
    open: BTreeMap<(ServiceName, SocketAddr), watch::Sender<Arc<Service>>>,
}

impl BackendApis for Servers {
    fn serve(
        &mut self,
        services: &[Arc<Service>],
        requests: &mpsc::Sender<BackendRequest>,
    ) -> Vec<(ServiceName, String)> {
        let mut before = std::mem::take(&mut self.open);
        let mut errors = Vec::new();
        for service in services {
            let Some(settings) = &service.backend_api else {
                continue;
            };
            let key = (service.name.clone(), settings.listen);
            let token = settings
                .token_file
                .as_deref()
                .map(auth::read_token)
                .transpose();
            // A server that is already open stays open if its token cannot be read, since the file
            // may be in the middle of being rewritten. It refuses all requests meanwhile.
            let server = match before.remove(&key) {
                Some(server) => Ok(server),
                None => token
                    .clone()
                    .and_then(|_| self.start(service, settings, requests)),
            };
            let error = match server {
                Ok(server) => {
                    server.send_replace(service.clone());
                    self.open.insert(key, server);
                    token.err()
                }
                Err(error) => Some(error),
            };
            if let Some(error) = error {
                let message = format!("the backend API of {} is closed: {error}", service.name);
                errors.push((service.name.clone(), message));
            }
        }
        errors
    }
}

impl Servers {
    pub fn new(layout: Layout) -> Self {
        Self {
            layout,
            open: BTreeMap::new(),
        }
    }

    fn start(
        &self,
        service: &Arc<Service>,
        settings: &BackendApi,
        requests: &mpsc::Sender<BackendRequest>,
    ) -> Result<watch::Sender<Arc<Service>>, String> {
        let listener = listen(settings.listen)
            .map_err(|error| format!("cannot listen on {}: {error}", settings.listen))?;
        let (server, mut service) = watch::channel(service.clone());
        let api = Api {
            service: service.clone(),
            layout: self.layout.clone(),
            requests: requests.clone(),
        };
        tokio::spawn(async move {
            tokio::select! {
                // The server has no time limit of its own. How long an edit may take depends on the
                // service's timeouts, and the handler enforces that.
                () = serve(listener, handlers::router(api), Duration::MAX) => {}
                // This ends when `Servers` drops the sender.
                () = async { while service.changed().await.is_ok() {} } => {}
            }
        });
        Ok(server)
    }
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() {
        TcpSocket::new_v4()
    } else {
        TcpSocket::new_v6()
    }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}
