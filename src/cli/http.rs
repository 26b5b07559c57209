//! The flags of `run` for the page, the metrics and the health checks.

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
};

use clap::Args;

use crate::{
    api::web::Server,
    controller::{FleetSource, Source},
};

#[derive(Args)]
pub struct Http {
    /// Serve the page, /metrics, /healthz and /readyz here; a bare port is on 127.0.0.1
    #[arg(long = "http", id = "http", value_name = "ADDR", value_parser = address)]
    address: Option<SocketAddr>,
    /// A file with the token for the page and /metrics; required off loopback
    #[arg(long, value_name = "PATH")]
    http_token_file: Option<PathBuf>,
}

impl Http {
    /// Binds the address of `--http`, if one was given. If the source is a fleet, the page also
    /// shows its hosts.
    pub async fn bind(&self, source: &Source) -> anyhow::Result<Option<Server>> {
        let Some(address) = self.address else {
            return Ok(None);
        };
        let fleet = source.as_fleet().map(FleetSource::connect).transpose()?;
        Server::bind(address, self.http_token_file.as_deref(), fleet)
            .await
            .map(Some)
    }
}

fn address(text: &str) -> Result<SocketAddr, &'static str> {
    match text
        .strip_prefix("localhost:")
        .unwrap_or(text)
        .parse::<u16>()
    {
        Ok(port) => Ok((Ipv4Addr::LOCALHOST, port).into()),
        Err(_) => text
            .parse()
            .map_err(|_| "write a port, or an IP address and a port, like 127.0.0.1:9090"),
    }
}
