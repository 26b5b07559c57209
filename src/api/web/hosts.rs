//! `/fleet.json`: the hosts of the fleet, for the page. The fleet's store is read only while the
//! page is open.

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

use super::AppState;
use crate::{
    adapters::os::errors::causes,
    fleet::{
        Fleet, {self},
    },
};

/// The store is read at most this often, however many browsers have the page open.
const CACHE_TTL: Duration = Duration::from_secs(3);
const STORE_TIMEOUT: Duration = Duration::from_secs(5);

/// Reads the hosts' reports from the fleet's store, and caches the resulting JSON.
pub struct FleetHosts {
    fleet: Fleet,
    cache: Mutex<Option<(Instant, Bytes)>>,
}

/// This is separate from `/state.json`, so that the page still shows this host while the store is
/// unreachable.
pub async fn fleet_json(State(app): State<Arc<AppState>>) -> Response {
    match &app.hosts {
        Some(hosts) => (
            [(header::CONTENT_TYPE, "application/json")],
            hosts.json().await,
        )
            .into_response(),
        None => (StatusCode::NOT_FOUND, "this host is in no fleet\n").into_response(),
    }
}

impl FleetHosts {
    pub fn new(fleet: Fleet) -> Self {
        Self {
            fleet,
            cache: Mutex::default(),
        }
    }

    async fn json(&self) -> Bytes {
        let mut cache = self.cache.lock().await;
        if let Some((_, json)) = cache.as_ref().filter(|(at, _)| at.elapsed() < CACHE_TTL) {
            return json.clone();
        }
        let document = match timeout(STORE_TIMEOUT, self.read()).await {
            Ok(Ok(document)) => document,
            Ok(Err(error)) => json!({ "message": causes(&error) }),
            Err(_) => json!({ "message": "the store does not answer" }),
        };
        let json = Bytes::from(document.to_string());
        *cache = Some((Instant::now(), json.clone()));
        json
    }

    async fn read(&self) -> Result<Value, fleet::Error> {
        let (state, reports) = tokio::try_join!(self.fleet.state(), self.fleet.host_reports())?;
        let hosts: BTreeMap<_, _> = (reports.hosts.iter())
            .map(|(name, host)| {
                (
                    name,
                    json!({ "silent": !host.is_live, "report": host.report }),
                )
            })
            .collect();
        let message = match state {
            Some(state) => format!("release {} {}", state.latest.number, state.latest.stage),
            None => "nothing has been published".to_owned(),
        };
        Ok(json!({ "message": message, "hosts": hosts }))
    }
}
