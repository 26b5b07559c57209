//! Hosts and stores that fail. Several threads, since the stores' own commands block.

use cutover::{
    adapters::kv::Write,
    fleet::{Fleet, Presence, Publication, Record, Stage, keys},
};
use cutover_test_support::{Consul, DEADLINE, Etcd};

use crate::{
    helpers::{await_live, await_stage, open, proposal, publish, until, web},
    model_host::ModelHost,
};

async fn fleet_of<const N: usize>(url: &str, names: [&str; N]) -> (Fleet, [ModelHost; N], Record) {
    let (fleet, hosts) = (open(url), names.map(|name| ModelHost::start(url, name)));
    await_live(&fleet, N).await;
    let (first, _) = publish(&fleet, &web("v1"), "100%").await;
    await_stage(&fleet, "is in force").await;
    (fleet, hosts, first)
}

async fn silence_after_taking_a_release_fails_it(url: &str) {
    let (fleet, [a, b, c], first) = fleet_of(url, ["a", "b", "c"]).await;
    b.get_stuck();
    publish(&fleet, &web("v2"), "1,2").await;
    until("the second wave has taken it", async || {
        b.taken() == Some(2)
    })
    .await;
    drop(b);
    await_stage(&fleet, "has failed: b went silent").await;
    a.await_release(&first).await;
    assert_eq!(c.taken(), Some(1));
    assert!(!fleet.host_reports().await.unwrap().hosts["b"].is_live);
}

#[tokio::test(flavor = "multi_thread")]
async fn silence_fails_a_release_on_etcd() {
    silence_after_taking_a_release_fails_it(&Etcd::start(1).url("fleet")).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn silence_fails_a_release_on_consul() {
    silence_after_taking_a_release_fails_it(&Consul::start().url("fleet")).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_host_that_dies_before_its_wave_is_skipped_even_if_it_conducted() {
    let etcd = Etcd::start(1);
    let url = etcd.url("fleet");
    let (fleet, [conductor], _) = fleet_of(&url, ["b"]).await;
    let hosts = ["a", "c"].map(|name| ModelHost::start(&url, name));
    await_live(&fleet, 3).await;
    let census = fleet.host_reports().await.unwrap();
    drop(conductor);
    let Ok(Publication::New(head, tickets)) =
        fleet.publish(&proposal(&web("v2"), "1,2"), &census).await
    else {
        panic!()
    };
    assert_eq!(tickets["b"], 2);
    await_stage(&fleet, "is in force").await;
    assert!(hosts.iter().all(|host| host.has_converged_on(&head.latest)));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_first_wave_that_is_dead_is_replaced_by_one_host() {
    let etcd = Etcd::start(1);
    let (fleet, [a, b, c], _) = fleet_of(&etcd.url("fleet"), ["a", "b", "c"]).await;
    let census = fleet.host_reports().await.unwrap();
    drop(a);
    b.get_stuck();
    fleet
        .publish(&proposal(&web("v2"), "1,100%"), &census)
        .await
        .unwrap();
    until("the next in line has taken it", async || {
        b.taken() == Some(2)
    })
    .await;
    assert_eq!(
        fleet
            .state()
            .await
            .unwrap()
            .unwrap()
            .latest
            .stage
            .to_string(),
        "is in wave 1 of 2"
    );
    assert_eq!(c.taken(), Some(1));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_release_that_no_host_can_try_is_not_taken_for_proven() {
    let etcd = Etcd::start(1);
    let (fleet, hosts, _) = fleet_of(&etcd.url("fleet"), ["a", "b"]).await;
    let jobs = web("v1") + "---\n" + &web("v1").replace("web", "job") + "nodes: {role: job}\n";
    let commented = web("v1") + "# no change\n";
    assert_eq!(
        publish(&fleet, &commented, "1").await.0.stage,
        Stage::Finished { hurried: true }
    );
    assert_eq!(
        publish(&fleet, &jobs, "1").await.0.stage,
        Stage::Finished { hurried: false }
    );

    drop(hosts);
    await_live(&fleet, 0).await;
    let refusal = fleet
        .publish(
            &proposal(&web("v2"), "1"),
            &fleet.host_reports().await.unwrap(),
        )
        .await;
    assert!(
        refusal
            .err()
            .unwrap()
            .to_string()
            .contains("none can try it first")
    );
    assert_eq!(
        publish(&fleet, &web("v2"), "100%").await.0.stage,
        Stage::Finished { hurried: false }
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn hosts_outlast_a_store_with_no_leader_and_one_that_is_emptied() {
    let mut etcd = Etcd::start(3);
    let (fleet, [host], _) = fleet_of(&etcd.url("fleet"), ["a"]).await;
    etcd.kill(0);
    etcd.kill(1);
    host.await_trouble("cannot").await;
    assert_eq!(host.taken(), Some(1));
    etcd.revive(0);
    etcd.revive(1);
    until("the host is back", async || {
        host.feed.snapshot().error.is_none()
    })
    .await;
    await_live(&fleet, 1).await;
    host.await_release(&publish(&fleet, &web("v2"), "100%").await.0)
        .await;
    await_stage(&fleet, "is in force").await;

    fleet
        .store()
        .write(&[Write::DeleteUnder(String::new())])
        .await
        .unwrap();
    host.await_trouble("holds no release").await;
    assert_eq!(host.taken(), Some(2));
    await_live(&fleet, 1).await;
    let (anew, _) = publish(&fleet, &web("v3"), "100%").await;
    assert_eq!(anew.number, 1);
    host.await_release(&anew).await;
    await_stage(&fleet, "is in force").await;

    fleet
        .store()
        .write(&[Write::Put(
            keys::HEAD.into(),
            r#"{"format": 2, "data": 0}"#.into(),
        )])
        .await
        .unwrap();
    host.await_trouble("upgrade cutover").await;
    fleet
        .store()
        .write(&[Write::Put(keys::HEAD.into(), "".into())])
        .await
        .unwrap();
    host.await_trouble("is damaged").await;
    assert!(host.has_converged_on(&anew));
    host.await_release(&publish(&fleet, &web("v4"), "100%").await.0)
        .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_host_that_is_denied_access_keeps_its_release_and_catches_up() {
    let etcd = Etcd::secured();
    let url = etcd.url("fleet");
    let (_, [host], _) = fleet_of(&url, ["a"]).await;
    etcd.ctl("user revoke-role host host").exits(0);
    host.await_trouble("denies access").await;
    assert_eq!(host.taken(), Some(1));
    let (second, _) = publish(
        &open(&url.replace("user=host", "user=root")),
        &web("v2"),
        "100%",
    )
    .await;
    etcd.ctl("user grant-role host host").exits(0);
    host.await_release(&second).await;
    until("the trouble is over", async || {
        host.feed.snapshot().error.is_none()
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_name_belongs_to_one_host_whose_presence_changes_only_with_its_offer() {
    let etcd = Etcd::start(1);
    let url = etcd.url("fleet");
    let (fleet, [_host], _) = fleet_of(&url, ["a"]).await;
    let mut seen = fleet.follow_presences();
    let mut offering = async |version: &str| {
        let is_offered = |seen: &cutover::adapters::kv::Seen| {
            let all = Presence::all(&seen.listing.clone().unwrap_or_default());
            let offer = all
                .get("a")
                .filter(|host| host.address == "a.example")
                .and_then(|host| host.services.values().next());
            offer.is_some_and(|offer| offer.port == 8080 && offer.ready == [version.into()].into())
        };
        tokio::time::timeout(DEADLINE, seen.wait_for(is_offered))
            .await
            .unwrap()
            .unwrap()
            .clone()
    };
    let before = offering("v1").await;

    ModelHost::start(&url, "a")
        .await_trouble("also named a")
        .await;
    publish(&fleet, &(web("v1") + "timeout: 5s\n"), "100%").await;
    await_stage(&fleet, "is in force").await;
    assert_eq!(
        fleet.store().list(keys::PRESENCES).await.unwrap(),
        *before.listing.unwrap()
    );
    publish(&fleet, &web("v2"), "100%").await;
    offering("v2").await;
}
