//! The backend API: an HTTP server for each service with `backendApi`.
//!
//! It checks what it is told, and hands each edit to the controller as an [`BackendRequest`].

mod caller;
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

/// Why a request was not carried out.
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
    fn definition(&self) -> Result<(Arc<Service>, BackendApi), Refusal> {
        let service = self.service.borrow().clone();
        let settings = service.backend_api.clone().ok_or_else(stopping)?;
        Ok((service, settings))
    }

    async fn send<T>(
        &self,
        request: impl FnOnce(oneshot::Sender<T>) -> BackendRequest,
    ) -> Result<T, Refusal> {
        let (reply, response) = oneshot::channel();
        self.requests
            .send(request(reply))
            .await
            .map_err(|_| stopping())?;
        response.await.map_err(|_| stopping())
    }
}

fn stopping() -> Refusal {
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
                .map(caller::read_token)
                .transpose();
            // One that is open stays so and refuses each request, as its token may be half rewritten.
            let server = match before.remove(&key) {
                Some(server) => Ok(server),
                None => token
                    .clone()
                    .and_then(|_| self.start(service, settings, requests)),
            };
            let served = server.map(|server| {
                server.send_replace(service.clone());
                self.open.insert(key, server);
            });
            if let Err(error) = served.and(token) {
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
                // How long an edit may take is for the service to say, and its handler to enforce.
                () = serve(listener, handlers::router(api), Duration::MAX) => {}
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
