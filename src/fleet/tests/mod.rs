mod benchmark;
mod faults;
mod formats;
mod modelled;
mod publishing;
mod steering;
mod verdicts;
mod waves;

use std::{sync::Arc, time::Duration};

use cutover_core::manifest::Texts;
use tokio::time::{Instant, sleep};

use self::modelled::ModelHost;
use super::{
    testing::{Consul, DEADLINE, Etcd, Relay, need},
    *,
};

fn open(url: &str) -> Fleet {
    Fleet::new(&url.parse().unwrap()).unwrap()
}

fn web(version: &str) -> String {
    format!(
        "kind: Service\nname: web\nlisten: 8080\nversions:\n  {version}: {{image: 'web:{version}'}}\n"
    )
}

fn proposal(text: &str, waves: &str) -> Proposal {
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

async fn publish(fleet: &Fleet, text: &str, waves: &str) -> (Record, super::waves::Tickets) {
    match fleet
        .publish(&proposal(text, waves), &fleet.census().await.unwrap())
        .await
        .unwrap()
    {
        Publication::New(head, tickets) => (head.latest, tickets),
        Publication::Already(_) => panic!("it is published already"),
    }
}

async fn until(claim: &str, mut holds: impl AsyncFnMut() -> bool) {
    let deadline = Instant::now() + 2 * DEADLINE;
    while !holds().await {
        assert!(Instant::now() < deadline, "waited in vain until {claim}");
        sleep(Duration::from_millis(20)).await;
    }
}

async fn await_live(fleet: &Fleet, count: usize) {
    let are_live = async || {
        fleet
            .census()
            .await
            .is_ok_and(|census| census.live().count() == count)
    };
    until(&format!("{count} hosts are live"), are_live).await;
}

async fn await_stage(fleet: &Fleet, words: &str) {
    let is_there = async || matches!(fleet.head().await, Ok(Some(head)) if head.latest.stage.to_string().contains(words));
    until(&format!("the release {words}"), is_there).await;
}
