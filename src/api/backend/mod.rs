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
    base::{ServiceName, VersionName},
    manifest::{BackendApi, Service},
    state::{
        layout::Layout,
        stored::{Backends, Edit, EditError},
    },
};
use tokio::{
    net::{TcpListener, TcpSocket},
    sync::{mpsc, oneshot, watch},
};

use crate::adapters::os::serve::serve;

const BACKLOG: u32 = 128;

/// What the API asks of the controller.
pub enum BackendRequest {
    Read {
        service: ServiceName,
        reply: oneshot::Sender<Backends>,
    },
    Edit {
        service: ServiceName,
        version: VersionName,
        edit: Edit,
        reply: oneshot::Sender<Result<Receipt, EditError>>,
    },
}

/// An edit has been accepted.
pub struct Receipt {
    pub is_change: bool,
    pub saved: futures_util::future::BoxFuture<'static, Result<(), String>>,
    /// What the version still awaits. It becomes `None` once Envoy has confirmed it.
    pub awaited: watch::Receiver<Option<String>>,
}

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
    errands: mpsc::Sender<BackendRequest>,
}

impl Api {
    fn definition(&self) -> Result<(Arc<Service>, BackendApi), Refusal> {
        let service = self.service.borrow().clone();
        let settings = service.backend_api.clone().ok_or_else(stopping)?;
        Ok((service, settings))
    }

    async fn send<T>(
        &self,
        errand: impl FnOnce(oneshot::Sender<T>) -> BackendRequest,
    ) -> Result<T, Refusal> {
        let (reply, answer) = oneshot::channel();
        self.errands
            .send(errand(reply))
            .await
            .map_err(|_| stopping())?;
        answer.await.map_err(|_| stopping())
    }
}

fn stopping() -> Refusal {
    Refusal(
        StatusCode::SERVICE_UNAVAILABLE,
        "this backend API is closing".to_owned(),
    )
}

/// Dropping it closes every server.
pub struct Servers {
    layout: Layout,
    errands: mpsc::Sender<BackendRequest>,
    /// Dropping a sender closes its server, once the requests in it have been answered.
    open: BTreeMap<(ServiceName, SocketAddr), watch::Sender<Arc<Service>>>,
}

impl Servers {
    pub fn new(layout: Layout, errands: mpsc::Sender<BackendRequest>) -> Self {
        Self {
            layout,
            errands,
            open: BTreeMap::new(),
        }
    }

    /// Serves the API of each of these that has one, and no other. Says why any cannot be served.
    pub fn follow<'a>(
        &mut self,
        services: impl Iterator<Item = &'a Arc<Service>>,
    ) -> Vec<(ServiceName, String)> {
        let mut before = std::mem::take(&mut self.open);
        let mut troubles = Vec::new();
        for (service, settings) in
            services.filter_map(|service| Some((service, service.backend_api.as_ref()?)))
        {
            let key = (service.name.clone(), settings.listen);
            let token = settings
                .token_file
                .as_deref()
                .map(caller::read_token)
                .transpose();
            // One that is open stays so and refuses each request, as its token may be half rewritten.
            let server = match before.remove(&key) {
                Some(server) => Ok(server),
                None => token.clone().and_then(|_| self.start(service, settings)),
            };
            let served = server.map(|server| {
                server.send_replace(service.clone());
                self.open.insert(key, server);
            });
            if let Err(error) = served.and(token) {
                let message = format!("the backend API of {} is closed: {error}", service.name);
                troubles.push((service.name.clone(), message));
            }
        }
        troubles
    }

    fn start(
        &self,
        service: &Arc<Service>,
        settings: &BackendApi,
    ) -> Result<watch::Sender<Arc<Service>>, String> {
        let listener = listen(settings.listen)
            .map_err(|error| format!("cannot listen on {}: {error}", settings.listen))?;
        let (server, mut service) = watch::channel(service.clone());
        let api = Api {
            service: service.clone(),
            layout: self.layout.clone(),
            errands: self.errands.clone(),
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
