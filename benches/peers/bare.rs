//! The baseline: an Envoy with no controller, which reloads a ready-made file.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::contender::{Backends, Proxy, VERSIONS, by_rename, started};
use cutover_test_support::{Host, Process, Run, envoy, free_port};

fn typed(name: &str, mut message: Value) -> Value {
    message["@type"] = format!("type.googleapis.com/envoy.{name}").into();
    message
}

/// The routes that a bare Envoy is given.
pub enum Routes {
    /// Each route only names a cluster.
    Minimal,
    /// Copies of the routes that cutover writes for `web`, with their timeout, retries and version
    /// header. The last one takes the requests that match no header route.
    Like(Vec<Value>),
    /// The route of `web` names every version, and a runtime layer file has their weights.
    RuntimeWeights,
}

impl Routes {
    /// Copies the routes that the host's controller has written.
    pub fn of(host: &Host) -> Self {
        let table = host
            .shell("cat state/envoy/routes-[0-9].json")
            .exits(0)
            .stdout;
        let table: Value = serde_json::from_str(&table).unwrap();
        let web = table["resources"][0]["virtual_hosts"]
            .as_array()
            .unwrap()
            .last()
            .unwrap();
        Self::Like(web["routes"].as_array().unwrap().clone())
    }

    /// The routes to `cluster`. Only a service with several versions has header routes.
    fn to(&self, cluster: &str, has_header_routes: bool) -> Vec<Value> {
        let only = |action: Value| vec![json!({"match": {"prefix": "/"}, "route": action})];
        let model = match self {
            Self::Like(model) => model,
            Self::RuntimeWeights if has_header_routes => {
                let clusters = VERSIONS.map(|version| json!({"name": version, "weight": 1}));
                return only(
                    json!({"weighted_clusters": {"runtime_key_prefix": "web", "clusters": clusters}}),
                );
            }
            Self::Minimal | Self::RuntimeWeights => return only(json!({"cluster": cluster})),
        };
        let mut routes = model[if has_header_routes {
            0
        } else {
            model.len() - 1
        }..]
            .to_vec();
        for route in &mut routes {
            *route.pointer_mut("/route/cluster").unwrap() = cluster.into();
        }
        routes
    }

    fn table(&self, others: usize, default: &str) -> String {
        let to = |domain: &str, cluster| json!({"name": domain, "domains": [domain], "routes": self.to(cluster, domain == "*")});
        let hosts: Vec<_> = (0..others)
            .map(|n| to(&format!("s{n}.test"), "a"))
            .chain([to("*", default)])
            .collect();
        let table = typed(
            "config.route.v3.RouteConfiguration",
            json!({"name": "routes", "virtual_hosts": hosts}),
        );
        json!({"resources": [table]}).to_string()
    }
}

fn weights(default: &str) -> String {
    let weights = VERSIONS.map(|version| (format!("web.{version}"), u8::from(version == default)));
    let layer = json!({"name": "weights", "layer": Value::from_iter(weights)});
    json!({"resources": [typed("service.runtime.v3.Runtime", layer)]}).to_string()
}

pub fn bare_envoy<'a>(
    host: &'a Host,
    backends: &Backends,
    others: usize,
    routes: Routes,
    workers: usize,
) -> Proxy<'a> {
    let (name, file) = match routes {
        Routes::Minimal => ("bare Envoy, minimal routes", "bare/minimal.json"),
        Routes::Like(_) => ("bare Envoy, cutover's routes", "bare/same.json"),
        Routes::RuntimeWeights => (
            "bare Envoy, weights in its runtime layer",
            "bare/weighted.json",
        ),
    };
    let mut layers = Vec::new();
    let prepare_switch = if matches!(routes, Routes::RuntimeWeights) {
        host.write_file(file, routes.table(others, VERSIONS[0]));
        let source = json!({"path_config_source": {"path": host.path("bare/weights.json")}});
        layers.push(
            json!({"name": "weights", "rtds_layer": {"name": "weights", "rtds_config": source}}),
        );
        by_rename(host, "bare/weights.json", weights)
    } else {
        by_rename(host, file, move |version| routes.table(others, version))
    };
    let clusters = VERSIONS.map(|version| {
        let address =
            json!({"socket_address": {"address": "127.0.0.1", "port_value": backends.port(version)}});
        let endpoints = json!([{"lb_endpoints": [{"endpoint": {"address": address}}]}]);
        json!({"name": version, "load_assignment": {"cluster_name": version, "endpoints": endpoints}})
    });
    let source = json!({"path_config_source": {"path": host.path(file)}});
    let manager = json!({
        "stat_prefix": "bare",
        "rds": {"route_config_name": "routes", "config_source": source},
        "http_filters": [{"name": "router", "typed_config": typed("extensions.filters.http.router.v3.Router", json!({}))}],
    });
    let manager = typed(
        "extensions.filters.network.http_connection_manager.v3.HttpConnectionManager",
        manager,
    );
    let port = free_port();
    let listener = json!({
        "address": {"socket_address": {"address": "127.0.0.1", "port_value": port}},
        "filter_chains": [{"filters": [{"name": "http", "typed_config": manager}]}],
    });
    let resources = json!({"listeners": [listener], "clusters": clusters});
    let (node, runtime) = (
        json!({"id": "bare", "cluster": "bare"}),
        json!({"layers": layers}),
    );
    host.write_file(
        "bare/bootstrap.json",
        json!({"node": node, "static_resources": resources, "layered_runtime": runtime}),
    );
    started(
        name,
        port,
        prepare_switch,
        start_envoy(&host.path("bare/bootstrap.json"), workers),
    )
}

/// The number of worker threads that the host's controller has given its own Envoy.
pub fn workers(host: &Host) -> usize {
    let line = fs::read_to_string(format!("/proc/{}/cmdline", host.envoy_pid())).unwrap();
    line.split('\0')
        .skip_while(|word| *word != "--concurrency")
        .nth(1)
        .unwrap()
        .parse()
        .unwrap()
}

pub fn start_envoy(bootstrap: &Path, workers: usize) -> Process {
    let flags = [
        "--disable-hot-restart",
        "--log-level",
        "warn",
        "--config-path",
    ];
    Command::new(envoy())
        .args(flags)
        .arg(bootstrap)
        .args(["--concurrency", &workers.to_string()])
        .start()
}
