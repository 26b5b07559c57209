//! The fleet's hosts, for the page. The store is asked only while somebody is looking.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use axum::{
    extract::State,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use serde_json::{Value, json};
use tokio::{
    sync::Mutex,
    time::{Instant, timeout},
};

use super::Sources;
use crate::{
    adapters::os::errors::causes,
    fleet::{
        Fleet, {self},
    },
};

/// However many are looking, the store is asked no more often.
const FRESH_FOR: Duration = Duration::from_secs(3);
const PATIENCE: Duration = Duration::from_secs(5);

pub struct Hosts {
    fleet: Fleet,
    last: Mutex<Option<(Instant, Bytes)>>,
}

/// Apart from `/state.json`, so that a store which is away does not hide what this host is doing.
pub async fn document(State(sources): State<Arc<Sources>>) -> Response {
    match &sources.hosts {
        Some(hosts) => (
            [(header::CONTENT_TYPE, "application/json")],
            hosts.json().await,
        )
            .into_response(),
        None => (StatusCode::NOT_FOUND, "this host is in no fleet\n").into_response(),
    }
}

impl Hosts {
    pub fn new(fleet: Fleet) -> Self {
        Self {
            fleet,
            last: Mutex::default(),
        }
    }

    async fn json(&self) -> Bytes {
        let mut last = self.last.lock().await;
        if let Some((_, json)) = last.as_ref().filter(|(at, _)| at.elapsed() < FRESH_FOR) {
            return json.clone();
        }
        let document = match timeout(PATIENCE, self.read()).await {
            Ok(Ok(document)) => document,
            Ok(Err(error)) => json!({ "message": causes(&error) }),
            Err(_) => json!({ "message": "the store does not answer" }),
        };
        last.insert((Instant::now(), document.to_string().into()))
            .1
            .clone()
    }

    async fn read(&self) -> Result<Value, fleet::Error> {
        let (head, census) = tokio::try_join!(self.fleet.state(), self.fleet.host_reports())?;
        let hosts: BTreeMap<_, _> = (census.hosts.iter())
            .map(|(name, member)| {
                (
                    name,
                    json!({ "silent": !member.is_live, "report": member.report }),
                )
            })
            .collect();
        let message = match head {
            Some(head) => format!("release {} {}", head.latest.number, head.latest.stage),
            None => "nothing has been published".to_owned(),
        };
        Ok(json!({ "message": message, "hosts": hosts }))
    }
}
