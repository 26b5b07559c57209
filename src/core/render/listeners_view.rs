//! What `listeners.json.j2` sees.

use std::net::Ipv6Addr;

use serde::Serialize;

use super::{IDEMPOTENT, Peers, peers, relay_cluster, scripts, seconds};
use crate::{
    base::VersionName,
    manifest::Guard,
    state::layout::Layout,
    xds::{
        FileId, Listener, ListenerOptions, ListenersFile, SecretId, egress_key, tcp_split_name,
        tracing_relay,
    },
};

#[derive(Serialize)]
pub struct View<'a> {
    serial: String,
    access_log: String,
    pipelines_file: String,
    body_limit_script: &'static str,
    /// In CEL.
    is_idempotent: String,
    listeners: Vec<ListenerView<'a>>,
}

#[derive(Default, Serialize)]
struct ListenerView<'a> {
    name: String,
    socket: Option<String>,
    ip: Option<String>,
    port: Option<u16>,
    dual_stack: bool,
    tcp_cluster: Option<String>,
    gate: Option<String>,
    table: Option<String>,
    table_file: Option<String>,
    caller_version: Option<&'a VersionName>,
    is_relay: bool,
    has_rules: bool,
    /// One filter chain for each. The last, with no ranges, is for all other peers.
    trust: Vec<Vec<Peers>>,
    max_connections: u32,
    header_timeout: String,
    idle_timeout: String,
    keeps_escaped_slashes: bool,
    certificates: Vec<SecretView>,
    client_ca: Option<SecretView>,
    tracing: Option<TracingView<'a>>,
}

#[derive(Serialize)]
struct SecretView {
    name: String,
    file: String,
}

#[derive(Serialize)]
struct TracingView<'a> {
    name: &'a str,
    cluster: String,
    relay: String,
    authority: &'static str,
    grpc: bool,
    percent: f64,
}

pub fn of<'a>(file: &'a ListenersFile, layout: &Layout) -> View<'a> {
    View {
        serial: file.config_version.0.to_string(),
        access_log: layout.access_log().to_string_lossy().into_owned(),
        pipelines_file: path(FileId::Pipelines, layout),
        is_idempotent: is_idempotent(),
        body_limit_script: scripts::BODY_LIMIT,
        listeners: file
            .listeners
            .iter()
            .map(|listener| listener_view(listener, layout))
            .collect(),
    }
}

fn path(file: FileId, layout: &Layout) -> String {
    layout.envoy_file(file).to_string_lossy().into_owned()
}

fn listener_view<'a>(listener: &'a Listener, layout: &Layout) -> ListenerView<'a> {
    let guard = listener
        .options()
        .map_or_else(Guard::default, |edge| edge.guard.clone());
    let trusted: Vec<_> = guard.trusted_proxies.iter().flat_map(peers).collect();
    let mut view = ListenerView {
        name: listener.name(),
        trust: (!trusted.is_empty())
            .then_some(trusted)
            .into_iter()
            .chain([Vec::new()])
            .collect(),
        max_connections: guard.max_connections,
        header_timeout: seconds(guard.header_timeout),
        idle_timeout: seconds(guard.idle_timeout),
        keeps_escaped_slashes: guard.keeps_escaped_slashes,
        ..ListenerView::default()
    };
    if let Some(address) = listener.address() {
        view.ip = Some(address.ip().to_string());
        view.port = Some(address.port());
        view.dual_stack = address.ip() == Ipv6Addr::UNSPECIFIED;
    }
    if let Some(gate) = listener.key() {
        view.gate = Some(gate.host_prefix());
        view.table = Some(gate.table().to_string());
        view.table_file = Some(path(FileId::Routes(gate.table()), layout));
    }
    for file in listener.files() {
        let secret = |id: SecretId| SecretView {
            name: id.to_string(),
            file: path(file, layout),
        };
        match file {
            FileId::Secret(id) if id.slot.is_some() => view.certificates.push(secret(id)),
            FileId::Secret(id) => view.client_ca = Some(secret(id)),
            _ => {}
        }
    }
    match listener {
        Listener::Http {
            address,
            options: ListenerOptions {
                has_rules, tracing, ..
            },
        } => {
            view.has_rules = *has_rules;
            view.tracing =
                tracing
                    .as_ref()
                    .zip(listener.key())
                    .map(|(tracing, gate)| TracingView {
                        name: &tracing.name,
                        cluster: relay_cluster(gate.table()),
                        relay: tracing_relay(address.port()),
                        authority: "collector",
                        grpc: tracing.grpc,
                        percent: tracing.sample.percent(),
                    });
        }
        Listener::Tcp { service, .. } => view.tcp_cluster = Some(tcp_split_name(service)),
        Listener::Egress { service, version } => {
            view.socket = Some(
                layout
                    .egress_socket(&egress_key(service, version))
                    .to_string_lossy()
                    .into_owned(),
            );
            view.caller_version = Some(version);
        }
        Listener::Internal { table } => {
            view.socket = Some(
                layout
                    .internal_socket(*table)
                    .to_string_lossy()
                    .into_owned(),
            );
            view.is_relay = true;
            // The gateway's own limits are the ones that count.
            view.idle_timeout = seconds(std::time::Duration::ZERO);
        }
    }
    view
}

/// The commonest method is tried alone, for speed.
fn is_idempotent() -> String {
    let [first, others @ ..] = IDEMPOTENT;
    format!(
        "request.method == '{first}' || request.method in ['{}']",
        others.join("', '")
    )
}
