//! What each part of cutover's configuration costs Envoy, for each request.
//!
//! The parts differ by less than a shared machine's speed does from one second to the next, so all
//! the Envoys run at once and their processor time is compared.

use std::time::Duration;

use serde_json::{Value, json};

use crate::bare::{Routes, bare_envoy, start_envoy};
use crate::contender::{Backends, await_response};
use crate::measure::processor_time;
use crate::throughput::wrk;
use cutover_test_support::{Host, Process, Run};

/// With more workers, the cost depends on how the connections happen to be spread among them.
const WORKERS: usize = 1;

/// Takes a part out of the connection manager or the route table.
type Removal = fn(manager: &mut Value, table: &mut Value);

const PARTS: [(&str, Removal); 6] = [
    ("the access log", |manager, _| {
        remove_named(&mut manager["access_log"], &["file"])
    }),
    ("the counts for analysis", |manager, _| {
        remove_named(&mut manager["access_log"], &["answered", "abandoned"])
    }),
    ("the test for idempotence", |manager, _| {
        remove_named(
            &mut manager["http_filters"],
            &["envoy.filters.http.header_mutation"],
        );
    }),
    ("retries", |_, table| {
        for route in routes(table) {
            route["route"]["retry_policy"] = Value::Null;
        }
    }),
    ("the fallback cluster", |_, table| {
        for route in routes(table) {
            let failover_cluster = route["route"]["cluster"].as_str().unwrap();
            route["route"]["cluster"] = failover_cluster.rsplit_once('/').unwrap().0.into();
        }
    }),
    ("the care of headers", |manager, table| {
        manager["early_header_mutation_extensions"] = json!([]);
        table["vhost_header"] = Value::Null;
        table["virtual_hosts"][0]["domains"] = json!(["*"]);
        table["request_headers_to_add"] = json!([]);
        table["request_headers_to_remove"] = json!([]);
        for route in routes(table) {
            route["request_headers_to_add"] = json!([]);
        }
    }),
];

pub fn measure() {
    let (host, backends) = (Host::without_docker(), Backends::start());
    let bare = bare_envoy(&host, &backends, 0, Routes::Minimal, WORKERS);
    let whole = start(&backends, |_, _| {});
    let reduced = PARTS
        .iter()
        .map(|(_, removal)| start(&backends, *removal))
        .collect::<Vec<_>>();
    let ours = [&whole]
        .into_iter()
        .chain(&reduced)
        .map(|(envoy, host)| (envoy.pid(), host.port));
    let all = bare
        .process
        .iter()
        .map(|envoy| (envoy.pid(), bare.port))
        .chain(ours);
    let loads = all
        .map(|(pid, port)| (pid, processor_time(pid), wrk(port, 30).start()))
        .collect::<Vec<_>>();
    let each_request = |(pid, before, load): (u32, Duration, Process)| {
        let report = load.finish().exits(0).omits("Non-2xx").stdout;
        let count = report
            .lines()
            .find_map(|line| line.trim().split_once(" requests in"))
            .unwrap()
            .0;
        (processor_time(pid) - before).as_secs_f64() / count.parse::<f64>().unwrap()
    };
    let costs: Vec<_> = loads.into_iter().map(each_request).collect();

    let (bare, whole) = (costs[0], costs[1]);
    println!("\nEnvoy's processor time for each request, where a bare Envoy takes 100");
    println!(
        "  {:<28} {:>4.0}",
        "with cutover's configuration",
        whole / bare * 100.0
    );
    for ((name, _), without) in PARTS.iter().zip(&costs[2..]) {
        println!("    {name:<26} {:>4.0}", (whole - without) / bare * 100.0);
    }
}

fn start(backends: &Backends, removal: Removal) -> (Process, Host) {
    let host = Host::bare();
    host.write(backends.manifest("a"));
    let mut files = host.cutover("render --json").exits(0).json();
    let manager = "/listeners.json/resources/0/filter_chains/0/filters/2/typed_config";
    let mut edited = files.pointer_mut(manager).unwrap().take();
    let table = format!(
        "{}.json",
        edited["rds"]["route_config_name"].as_str().unwrap()
    );
    removal(&mut edited, &mut files[table]["resources"][0]);
    *files.pointer_mut(manager).unwrap() = edited;
    for (name, content) in files.as_object().unwrap() {
        host.write_file(&format!("state/envoy/{name}"), content);
    }
    host.write_file("state/logs/access.log", "");
    let process = start_envoy(&host.path("state/envoy/bootstrap.json"), WORKERS);
    await_response(host.port);
    (process, host)
}

fn remove_named(list: &mut Value, names: &[&str]) {
    let list = list.as_array_mut().unwrap();
    let before = list.len();
    list.retain(|item| !names.iter().any(|name| item["name"] == *name));
    assert_eq!(
        before - list.len(),
        names.len(),
        "the templates no longer have {names:?}"
    );
}

fn routes(table: &mut Value) -> impl Iterator<Item = &mut Value> {
    table["virtual_hosts"][0]["routes"]
        .as_array_mut()
        .unwrap()
        .iter_mut()
}
