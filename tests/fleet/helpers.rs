//! Shorthands for publishing releases, and for waiting until the fleet has reacted.

use std::{sync::Arc, time::Duration};

use cutover::fleet::{Fleet, Proposal, Publication, Record, waves::Tickets};
use cutover_core::manifest::Texts;
use cutover_test_support::DEADLINE;
use tokio::time::{Instant, sleep};

pub fn open(url: &str) -> Fleet {
    Fleet::new(&url.parse().unwrap()).unwrap()
}

pub fn web(version: &str) -> String {
    format!(
        "kind: Service\nname: web\nlisten: 8080\nversions:\n  {version}: {{image: 'web:{version}'}}\n"
    )
}

pub fn proposal(text: &str, waves: &str) -> Proposal {
    let texts = Arc::new(Texts::from([("desired.yaml".into(), text.into())]));
    Proposal {
        texts,
        waves: Some(waves.parse().unwrap()),
        patience: None,
        restores: None,
        by: "ci".into(),
        message: String::new(),
    }
}

pub async fn publish(fleet: &Fleet, text: &str, waves: &str) -> (Record, Tickets) {
    match fleet
        .publish(&proposal(text, waves), &fleet.host_reports().await.unwrap())
        .await
        .unwrap()
    {
        Publication::New(head, tickets) => (head.latest, tickets),
        Publication::Already(_) => panic!("it is published already"),
    }
}

pub async fn until(claim: &str, mut holds: impl AsyncFnMut() -> bool) {
    let deadline = Instant::now() + 2 * DEADLINE;
    while !holds().await {
        assert!(Instant::now() < deadline, "waited in vain until {claim}");
        sleep(Duration::from_millis(20)).await;
    }
}

pub async fn await_live(fleet: &Fleet, count: usize) {
    let are_live = async || {
        fleet
            .host_reports()
            .await
            .is_ok_and(|census| census.live().count() == count)
    };
    until(&format!("{count} hosts are live"), are_live).await;
}

pub async fn await_stage(fleet: &Fleet, words: &str) {
    let is_there = async || matches!(fleet.state().await, Ok(Some(head)) if head.latest.stage.to_string().contains(words));
    until(&format!("the release {words}"), is_there).await;
}
