//! The behaviour that the key-value client promises, tested against both a real etcd and a real
//! Consul.

use std::time::Duration;

use bytes::Bytes;
use cutover::adapters::kv::{
    Error, Lease, Listing, MAX_VALUE_BYTES, Store, Version, WatchState, Write,
};
use cutover_test_support::{Consul, DEADLINE, Etcd, Relay};
use tokio::{sync::watch, time::timeout};

fn open(url: &str) -> Store {
    Store::new(&url.parse().unwrap())
}

fn put(key: &str, value: &'static str) -> Write {
    Write::Put(key.into(), value.into())
}

fn text(listing: &Listing) -> String {
    let pairs = listing
        .iter()
        .map(|(key, entry)| format!("{key}={}", String::from_utf8_lossy(&entry.value)));
    pairs.collect::<Vec<_>>().join(" ")
}

async fn await_listing(watched: &mut watch::Receiver<WatchState>, expected: &str) {
    let is_expected = |watched: &WatchState| {
        watched.error.is_none() && watched.listing.as_deref().map(text).as_deref() == Some(expected)
    };
    let arrived = timeout(DEADLINE, watched.wait_for(is_expected))
        .await
        .is_ok();
    assert!(
        arrived,
        "expected {expected:?}, and saw {:?}",
        watched.borrow()
    );
}

async fn contract(store: &Store) {
    transactions_are_all_or_nothing(store).await;
    the_largest_transactions_fit(store).await;
    a_key_ends_with_its_latest_lease(store).await;
}

async fn transactions_are_all_or_nothing(store: &Store) {
    let mut watched = store.watch("t/");
    await_listing(&mut watched, "").await;
    let absent = [("t/a", Version::ABSENT)];
    assert!(
        store
            .commit(
                &absent,
                vec![put("t/a", "1"), put("t/b c", ""), put("t0", "x")]
            )
            .await
            .unwrap()
    );
    assert!(
        !store
            .commit(&absent, vec![put("t/a", "2"), put("t/d", "2")])
            .await
            .unwrap()
    );
    assert_eq!(text(&store.list("t/").await.unwrap()), "a=1 b c=");
    await_listing(&mut watched, "a=1 b c=").await;

    let first = [("t/a", store.get("t/a").await.unwrap().unwrap().version)];
    assert!(
        store
            .commit(&first, vec![put("t/a", "3"), Write::Delete("t/b c".into())])
            .await
            .unwrap()
    );
    assert!(!store.commit(&first, vec![put("t/a", "4")]).await.unwrap());
    await_listing(&mut watched, "a=3").await;

    store
        .write(&[Write::DeletePrefix("t/".into())])
        .await
        .unwrap();
    await_listing(&mut watched, "").await;
    assert!(!store.commit(&first, vec![put("t/a", "5")]).await.unwrap());
    assert_eq!(store.get("t/a").await.unwrap(), None);
    assert!(
        store
            .unprefixed()
            .get(&store.key("t0"))
            .await
            .unwrap()
            .is_some()
    );
}

async fn the_largest_transactions_fit(store: &Store) {
    let value: Bytes = (0..MAX_VALUE_BYTES).map(|index| index as u8).collect();
    store
        .write(&[Write::Put("large".into(), value.clone())])
        .await
        .unwrap();
    assert!(store.get("large").await.unwrap().unwrap().value == value);
    let writes: Vec<_> = (0..200)
        .map(|index| put(&format!("many/{index}"), "x"))
        .collect();
    store.write(&writes).await.unwrap();
    assert_eq!(store.list("many/").await.unwrap().len(), 200);
}

async fn a_key_ends_with_its_latest_lease(store: &Store) {
    let mut watched = store.watch("l/");
    let ttl = Duration::from_secs(600);
    let (old, new) = (
        store.grant(ttl).await.unwrap(),
        store.grant(ttl).await.unwrap(),
    );
    let put_with_lease = |key: &str, value: &'static str, lease: &Lease| {
        Write::PutWithLease(key.into(), value.into(), lease.clone())
    };
    store
        .write(&[
            put_with_lease("l/a", "old", &old),
            put_with_lease("l/b", "old", &old),
        ])
        .await
        .unwrap();
    store
        .write(&[put_with_lease("l/a", "new", &new)])
        .await
        .unwrap();
    assert!(store.renew(&old).await.unwrap());
    store.revoke(&old).await.unwrap();
    await_listing(&mut watched, "a=new").await;
    assert!(!store.renew(&old).await.unwrap());
    assert!(matches!(
        store.write(&[put_with_lease("l/c", "late", &old)]).await,
        Err(Error::Refused(_))
    ));
    store
        .write(&[put_with_lease("l/b", "new", &new)])
        .await
        .unwrap();
    await_listing(&mut watched, "a=new b=new").await;
}

/// Cuts a watch off from the store while keys change. `meanwhile` runs after those changes, and
/// before the connection is restored.
async fn a_watch_catches_up(url: &str, port: u16, meanwhile: impl FnOnce()) {
    let (relay, direct) = (Relay::to(port), open(url));
    let mut watched = open(&relay.in_place_of(port, url)).watch("w/");
    direct.write(&[put("w/a", "1")]).await.unwrap();
    await_listing(&mut watched, "a=1").await;
    relay.cut();
    let failed = timeout(
        DEADLINE,
        watched.wait_for(|watched| watched.error.is_some()),
    )
    .await
    .unwrap()
    .unwrap()
    .clone();
    assert_eq!(text(&failed.listing.unwrap()), "a=1");
    direct
        .write(&[Write::Delete("w/a".into()), put("w/b", "2")])
        .await
        .unwrap();
    direct.write(&[put("w/b", "3")]).await.unwrap();
    meanwhile();
    relay.heal();
    await_listing(&mut watched, "b=3").await;
}

/// A connection that hangs gives no error, so the watch must learn of it from another request that
/// fails.
async fn a_watch_leaves_an_endpoint_that_hangs(url: &str, port: u16) {
    let relays = [Relay::to(port), Relay::to(port)];
    let store = open(&url.replace(
        &port.to_string(),
        &format!("{},127.0.0.1:{}", relays[0].port, relays[1].port),
    ));
    let mut watched = store.watch("h/");
    await_listing(&mut watched, "").await;
    relays
        .iter()
        .find(|relay| relay.bytes() > 0)
        .unwrap()
        .hang();
    store.write(&[put("h/a", "1")]).await.unwrap();
    await_listing(&mut watched, "a=1").await;
}

async fn list_error(url: &str) -> String {
    open(url).list("t/").await.unwrap_err().to_string()
}

#[tokio::test]
async fn etcd_keeps_the_contract() {
    let etcd = Etcd::start(1);
    contract(&open(&etcd.url("fleet"))).await;
    a_watch_catches_up(&etcd.url("fleet"), etcd.ports[0], || etcd.compact()).await;
    a_watch_leaves_an_endpoint_that_hangs(&etcd.url("fleet"), etcd.ports[0]).await;
    let mistaken = list_error(&etcd.url("fleet").replace("etcd:", "consul:")).await;
    assert_eq!(mistaken, "the response does not seem to come from Consul");
}

#[tokio::test]
async fn consul_keeps_the_contract() {
    let consul = Consul::start();
    contract(&open(&consul.url("fleet"))).await;
    a_watch_catches_up(&consul.url("fleet"), consul.port, || ()).await;
    a_watch_leaves_an_endpoint_that_hangs(&consul.url("fleet"), consul.port).await;
}

#[tokio::test]
async fn etcd_keeps_the_contract_with_client_certificates_and_a_password() {
    let etcd = Etcd::secured();
    let url = etcd.url("fleet");
    let store = open(&url);
    contract(&store).await;
    // Changing the password invalidates the user's tokens, so the next request must log in again.
    etcd.ctl("user passwd host --interactive=false").exits(0);
    store.get("t0").await.unwrap().unwrap();

    assert!(
        list_error(&etcd.url("other"))
            .await
            .contains("permission denied")
    );
    assert!(
        list_error(&url.replace("user=host", "user=nobody"))
            .await
            .contains("authentication failed")
    );
    assert!(
        list_error(&url.replace("client.", "server."))
            .await
            .contains("no common name")
    );
    assert!(
        list_error(&url.replace("ca.pem", "client.pem"))
            .await
            .contains("invalid peer certificate")
    );
    assert!(
        list_error(&url.replace("ca.pem", "ca.key"))
            .await
            .contains("holds no PEM certificate")
    );
}

#[tokio::test]
async fn consul_keeps_the_contract_with_client_certificates_and_a_token() {
    let consul = Consul::secured();
    let url = consul.url("fleet");
    contract(&open(&url)).await;
    let (anonymous, _) = url.split_once("&tokenFile").unwrap();
    assert!(list_error(anonymous).await.contains("denies access"));
    assert!(matches!(
        open(anonymous).write(&[put("a", "1")]).await,
        Err(Error::Denied(_))
    ));
}

#[tokio::test]
async fn consul_keeps_the_contract_in_another_datacenter() {
    let near = Consul::start();
    let far = near.federated("far");
    contract(&open(&format!("{}?dc=far", near.url("fleet")))).await;
    assert!(open(&far.url("fleet")).get("t0").await.unwrap().is_some());
    assert!(open(&near.url("fleet")).get("t0").await.unwrap().is_none());
}
