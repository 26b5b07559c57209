//! `make bench-fleet`: how long a release takes, and what it costs the store, as the fleet grows.

use std::time::Duration;

use cutover::fleet::DEFAULT_LEASE;
use cutover_core::manifest::HostFacts;
use cutover_test_support::{Consul, Etcd, Relay};
use tokio::time::{Instant, sleep};

use crate::{
    helpers::{await_live, await_stage, open, publish, until, web},
    model_host::ModelHost,
};

const SIZES: [usize; 3] = [10, 100, 500];
const WAVES: &str = "1,25%,100%";
/// Two renewals of each lease, on average.
const REST: Duration = Duration::from_secs(10);

#[tokio::test(flavor = "multi_thread")]
#[ignore = "a benchmark: run `make bench-fleet`"]
async fn traffic_grows_no_faster_than_the_fleet() {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    let raised = rustix::process::Rlimit {
        current: limit.maximum,
        ..limit
    };
    rustix::process::setrlimit(rustix::process::Resource::Nofile, raised).unwrap();

    println!(
        "\n| Store | Hosts | Publish to all converged | Traffic | For each host | At rest, for each host |"
    );
    println!("|---|--:|--:|--:|--:|--:|");
    let etcd = Etcd::start(1);
    measure_all("etcd", &etcd.url("fleet"), etcd.ports[0]).await;
    drop(etcd);
    let consul = Consul::start();
    measure_all("Consul", &consul.url("fleet"), consul.port).await;
}

async fn measure_all(store: &str, url: &str, port: u16) {
    let mut for_each_host = Vec::new();
    for size in SIZES {
        for_each_host.push(measure(store, &format!("{url}-{size}"), port, size).await);
    }
    // If each host heard of every other, this would be about fifty.
    let growth = for_each_host[2] / for_each_host[0];
    assert!(
        growth < 2.0,
        "on {store}, each host's traffic grew {growth:.1} times"
    );
}

/// Returns the bytes for each host. The hosts and the publisher go through the counting relay.
async fn measure(store: &str, url: &str, port: u16, size: usize) -> f64 {
    let relay = Relay::to(port);
    let relayed = relay.in_place_of(port, url);
    let (observer, publisher) = (open(url), open(&relayed));
    let mut hosts = Vec::new();
    for index in 0..size {
        let facts = HostFacts {
            name: format!("host-{index:03}"),
            labels: [("role".into(), "web".into())].into(),
        };
        hosts.push(ModelHost::with(&relayed, facts, DEFAULT_LEASE));
        tokio::task::yield_now().await;
    }
    await_live(&observer, size).await;
    let release = async |version| {
        let (record, tickets) = publish(&publisher, &web(version), WAVES).await;
        assert_eq!(tickets.len(), size);
        await_stage(&observer, "is in force").await;
        assert!(hosts.iter().all(|host| host.has_converged_on(&record)));
        until("every host has heard that it is in force", async || {
            hosts.iter().all(|host| {
                host.feed
                    .snapshot()
                    .head
                    .is_some_and(|head| head.good() == Some(&head.latest))
            })
        })
        .await;
    };
    release("v1").await;

    let before = relay.bytes();
    sleep(REST).await;
    let (rested, began) = (relay.bytes(), Instant::now());
    release("v2").await;
    let (seconds, bytes) = (
        began.elapsed().as_secs_f64(),
        (relay.bytes() - rested) as f64,
    );
    let (each, at_rest) = (
        bytes / size as f64,
        (rested - before) as f64 / size as f64 / REST.as_secs_f64(),
    );
    println!(
        "| {store} | {size} | {seconds:.2} s | {:.0} kB | {:.1} kB | {at_rest:.0} B/s |",
        bytes / 1e3,
        each / 1e3
    );
    each
}
