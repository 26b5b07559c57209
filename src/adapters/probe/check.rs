//! One health check, on a connection of its own.

use std::{error::Error, io, path::Path};

use cutover_core::{
    base::Address,
    manifest::{Health, Protocol},
};
use hyper::rt::{Read, Write};
use hyper_util::rt::TokioIo;
use hyperlocal::UnixConnector;
use tokio::{
    net::TcpStream,
    time::{Instant, timeout_at},
};
use tower_service::Service;

use super::{grpc, http};
use crate::adapters::os::errors::root_cause;

/// Why a check did not pass. The same failure always has the same words.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Miss {
    pub answer: String,
    /// Nothing listens.
    pub refused: bool,
}

impl Miss {
    pub(super) fn new(answer: impl Into<String>) -> Self {
        Self {
            answer: answer.into(),
            refused: false,
        }
    }

    pub(super) fn nothing_listens(place: &str) -> Self {
        Self {
            answer: format!("nothing listens on {place}"),
            refused: true,
        }
    }

    pub(super) fn caused(what: &str, error: &(dyn Error + 'static)) -> Self {
        Self::new(format!("{what}: {}", root_cause(error)))
    }
}

pub(super) trait Connection: Read + Write + Unpin + Send + 'static {}
impl<T: Read + Write + Unpin + Send + 'static> Connection for T {}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Http,
    Grpc,
    Connect,
    /// Asks Envoy to connect.
    Tunnel,
}

#[derive(Clone, Copy)]
pub(super) struct Check<'a> {
    kind: Kind,
    pub health: &'a Health,
    /// Set if the check goes through Envoy.
    pub cluster: Option<&'a str>,
}

impl<'a> Check<'a> {
    pub(super) fn new(protocol: Protocol, health: &'a Health, cluster: Option<&'a str>) -> Self {
        let kind = match protocol {
            Protocol::Http => Kind::Http,
            Protocol::Grpc => Kind::Grpc,
            Protocol::Tcp | Protocol::None if cluster.is_some() => Kind::Tunnel,
            Protocol::Tcp | Protocol::None if health.path.is_some() => Kind::Http,
            Protocol::Tcp | Protocol::None => Kind::Connect,
        };
        Self {
            kind,
            health,
            cluster,
        }
    }

    pub(super) fn path(&self) -> &'a str {
        self.health.path.as_deref().unwrap_or("/")
    }

    pub(super) fn host(&self) -> &'a str {
        self.health.host.as_deref().unwrap_or("localhost")
    }

    /// The probe and its answer.
    pub(super) fn finding(&self, Miss { answer, .. }: &Miss) -> String {
        match (self.kind, self.health.grpc_service.as_str()) {
            (Kind::Http, _) => format!("GET {}: {answer}", self.path()),
            (Kind::Grpc, "") => format!("gRPC health check: {answer}"),
            (Kind::Grpc, service) => format!("gRPC health check of {service}: {answer}"),
            (Kind::Connect | Kind::Tunnel, _) => format!("connect: {answer}"),
        }
    }

    pub(super) async fn run(&self, address: &Address) -> Result<(), Miss> {
        let deadline = super::pace::after(Instant::now(), self.health.timeout);
        match address {
            Address::Unix(path) => {
                let connecting = UnixConnector.call(hyperlocal::Uri::new(path, "/").into());
                let connection = self.by(deadline, connecting).await?;
                self.ask(
                    connection.map_err(|error| unconnected(&error, "the socket"))?,
                    deadline,
                )
                .await
            }
            Address::Tcp(address) => {
                let connection = self.by(deadline, TcpStream::connect(address)).await?;
                let connection =
                    connection.map_err(|error| unconnected(&error, &address.to_string()))?;
                // Only speed depends on it.
                let _ = connection.set_nodelay(true);
                self.ask(TokioIo::new(connection), deadline).await
            }
        }
    }

    async fn ask(&self, connection: impl Connection, deadline: Instant) -> Result<(), Miss> {
        match self.kind {
            Kind::Connect => Ok(()),
            Kind::Http => http::get(self, connection, deadline).await,
            Kind::Tunnel => http::tunnel(self, connection, deadline).await,
            // Boxed, so that the many HTTP targets do not carry its state.
            Kind::Grpc => {
                self.by(deadline, Box::pin(grpc::check(self, connection)))
                    .await?
            }
        }
    }

    pub(super) async fn by<T>(
        &self,
        deadline: Instant,
        work: impl Future<Output = T>,
    ) -> Result<T, Miss> {
        let late = |_| {
            Miss::new(format!(
                "no answer within {}",
                humantime::format_duration(self.health.timeout)
            ))
        };
        timeout_at(deadline, work).await.map_err(late)
    }
}

fn unconnected(error: &io::Error, place: &str) -> Miss {
    match error.kind() {
        io::ErrorKind::ConnectionRefused | io::ErrorKind::NotFound => Miss::nothing_listens(place),
        io::ErrorKind::WouldBlock => Miss::new(format!("too many connections wait on {place}")),
        _ => Miss::caused(&format!("cannot connect to {place}"), error),
    }
}

/// One check, straight to `address`. An error is a finding.
pub async fn once(address: &Address, protocol: Protocol, health: &Health) -> Result<(), String> {
    let check = Check::new(protocol, health, None);
    check
        .run(address)
        .await
        .map_err(|miss| check.finding(&miss))
}

/// Sends the check to `cluster` through Envoy's private listener. An error is a finding.
pub async fn through_envoy(
    probe_socket: &Path,
    cluster: &str,
    protocol: Protocol,
    health: &Health,
) -> Result<(), String> {
    let check = Check::new(protocol, health, Some(cluster));
    check
        .run(&Address::Unix(probe_socket.to_owned()))
        .await
        .map_err(|miss| check.finding(&miss))
}
