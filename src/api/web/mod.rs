//! `run --http`: the page, the metrics and the health checks. All of it only reads.

mod access;
mod health;
mod hosts;
mod metrics;
mod page;
mod sampler;
mod traffic;

use std::{net::SocketAddr, path::Path, sync::Arc, time::Duration};

use anyhow::Context;
use axum::{Router, middleware, routing::get};
use cutover_core::state::{layout::Layout, status::Status};
use tokio::net::TcpListener;

use self::{access::Access, hosts::Hosts, page::Timeline, sampler::Sampler};
use crate::{
    adapters::{envoy::Admin, os::serve::serve},
    controller::{Metrics, Statuses},
    fleet::Fleet,
};

const PATIENCE: Duration = Duration::from_secs(60);

/// An address that is taken, and not yet served.
pub struct Server {
    listener: TcpListener,
    access: Access,
    fleet: Option<Fleet>,
}

/// What the handlers read.
struct Sources {
    statuses: Statuses,
    vitals: Arc<Metrics>,
    sampler: Sampler,
    timeline: Timeline,
    hosts: Option<Hosts>,
}

impl Server {
    pub async fn bind(
        address: SocketAddr,
        token_file: Option<&Path>,
        fleet: Option<Fleet>,
    ) -> anyhow::Result<Self> {
        let access = Access::new(address, token_file)?;
        let listener = TcpListener::bind(address)
            .await
            .with_context(|| format!("cannot serve --http on {address}"))?;
        Ok(Self {
            listener,
            access,
            fleet,
        })
    }

    /// Serves beside the loop, so that a loop which is stuck can still be seen to be.
    pub fn start(self, layout: &Layout, statuses: Statuses, vitals: Arc<Metrics>) {
        let sampler = Sampler::new(Admin::new(layout.admin_socket()), statuses.clone());
        let sources = Arc::new(Sources {
            statuses,
            vitals,
            sampler,
            timeline: Timeline::new(layout.clone()),
            hosts: self.fleet.map(Hosts::new),
        });
        let router = page::routes()
            .route("/fleet.json", get(hosts::document))
            .route("/metrics", get(metrics::metrics))
            .layer(middleware::from_fn_with_state(
                Arc::new(self.access),
                access::guard,
            ))
            // A load balancer has no token, and these tell it one word.
            .merge(
                Router::new()
                    .route("/healthz", get(health::healthz))
                    .route("/readyz", get(health::readyz)),
            )
            .layer(middleware::map_response(access::confine))
            .with_state(sources.clone());
        if let Ok(address) = self.listener.local_addr() {
            tracing::info!("the page is at http://{address}/");
        }
        tokio::spawn(async move { sources.sampler.run().await });
        tokio::spawn(serve(self.listener, router, PATIENCE));
    }
}

impl Sources {
    /// `None` before the first pass.
    fn status(&self) -> Option<Arc<Status>> {
        self.statuses.borrow().clone()
    }
}
