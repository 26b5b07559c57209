//! What `bootstrap.json.j2` sees.

use std::path::PathBuf;

use serde::Serialize;

use super::{ACME_CLUSTER, relay_cluster};
use crate::{
    analysis::LATENCY_BUCKETS_MS,
    state::layout::Layout,
    xds::{FileId, TableId},
};

#[derive(Serialize)]
pub struct View {
    own_clusters: Vec<OwnCluster>,
    admin_socket: String,
    probe_socket: String,
    clusters_file: String,
    listeners_file: String,
    latency_buckets: &'static [f64],
}

#[derive(Serialize)]
struct OwnCluster {
    name: String,
    socket: String,
    http2: bool,
}

pub fn of(layout: &Layout) -> View {
    let text = |path: PathBuf| path.to_string_lossy().into_owned();
    let relay = |table| OwnCluster {
        name: relay_cluster(table),
        socket: text(layout.internal_socket(table)),
        http2: true,
    };
    let acme = OwnCluster {
        name: ACME_CLUSTER.to_owned(),
        socket: text(layout.acme_socket()),
        http2: false,
    };
    View {
        own_clusters: TableId::public().map(relay).chain([acme]).collect(),
        admin_socket: text(layout.admin_socket()),
        probe_socket: text(layout.probe_socket()),
        clusters_file: text(layout.envoy_file(FileId::Clusters)),
        listeners_file: text(layout.envoy_file(FileId::Listeners)),
        latency_buckets: LATENCY_BUCKETS_MS,
    }
}
