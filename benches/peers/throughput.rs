//! Measures requests per second and p99 latency, with `wrk` on loopback.

use std::process::Command;
use std::time::Duration;

use crate::contender::{Backends, Proxy};
use crate::measure::percentile;
use crate::proxies;
use cutover_test_support::{Host, Run, get, unpacked, until, web};

const ROUNDS: usize = 15;

pub fn measure() {
    let (host, backends) = (Host::without_docker(), Backends::start());
    let proxies = proxies::all(&host, &backends);
    let name = |proxy: &Proxy<'_>| proxy.name.split(',').next().unwrap_or_default();
    compare(
        "Throughput to a process",
        &proxies
            .iter()
            .map(|proxy| (name(proxy), proxy.port))
            .collect::<Vec<_>>(),
    );

    let (by_socket, by_port) = (Host::new(), Host::new());
    by_socket.deploy(web("v1").without("health"));
    by_port.deploy(
        web("v1")
            .without("health")
            .container("port: 3000")
            .container("env: {APP_LISTEN: 3000}"),
    );
    let published = Host::new();
    let flags = "-d -l cutover.owner=$OWNER -p 127.0.0.1:$OTHER_PORT:3000 -e APP_LISTEN=3000 -e APP_VERSION=v1";
    published
        .shell(&format!("docker run {flags} $IMAGE"))
        .exits(0);
    until("the container answers", || {
        get("/").send(published.other_port).is_ok()
    });
    published.deploy(
        web("v1")
            .without("health")
            .endpoint("v1", "127.0.0.1:$OTHER_PORT"),
    );
    compare(
        "Throughput of cutover to a container",
        &[
            ("Unix socket", by_socket.port),
            ("port", by_port.port),
            ("docker-proxy", published.port),
        ],
    )
}

fn compare(title: &str, contenders: &[(&str, u16)]) {
    let mut results = vec![(Vec::new(), Vec::new()); contenders.len()];
    for _ in 0..ROUNDS {
        for ((_, port), (rates, latencies)) in contenders.iter().zip(&mut results) {
            let (rate, latency) = load(*port);
            rates.push(rate);
            latencies.push(latency);
        }
    }
    println!("\n{title}, 32 connections, median of {ROUNDS} rounds of 1 s");
    let first = percentile(&results[0].0, 50);
    for ((name, _), (rates, latencies)) in contenders.iter().zip(&results) {
        let (rate, latency) = (percentile(rates, 50), percentile(latencies, 50));
        println!(
            "  {name:<14} {rate:>7.0} a second  p99 {latency:>8.2?}  {:>4.0}% of the first",
            rate / first * 100.0
        );
    }
}

pub fn wrk(port: u16, seconds: u32) -> Command {
    let mut wrk = unpacked("wrk", "usr/bin/wrk");
    wrk.args([
        "-t1",
        "-c32",
        "--latency",
        &format!("-d{seconds}s"),
        &format!("http://127.0.0.1:{port}/"),
    ]);
    wrk
}

fn load(port: u16) -> (f64, Duration) {
    let report = wrk(port, 1)
        .run()
        .exits(0)
        .omits("Non-2xx")
        .omits("Socket errors")
        .stdout;
    let after = |label: &str| {
        report
            .lines()
            .find_map(|line| line.trim().strip_prefix(label))
            .unwrap()
            .trim()
    };
    (
        after("Requests/sec:").parse().unwrap(),
        humantime::parse_duration(after("99%")).unwrap(),
    )
}
