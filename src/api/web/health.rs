//! `/healthz` is about the controller, and `/readyz` about the host's traffic.

use std::{sync::Arc, time::Duration};

use axum::{extract::State, http::StatusCode};
use cutover_core::state::status::{Phase, ServiceStatus, Status};

use super::Sources;

/// The loop turns every second, so this is a hang and not a slow pass.
const STUCK_AFTER: Duration = Duration::from_secs(30);

type Answer = (StatusCode, &'static str);

const fn no(why: &'static str) -> Answer {
    (StatusCode::SERVICE_UNAVAILABLE, why)
}

pub async fn healthz(State(sources): State<Arc<Sources>>) -> Answer {
    match sources.vitals.since_last_iteration() {
        None => no("starting\n"),
        Some(idle) if idle > STUCK_AFTER => no("stuck\n"),
        Some(_) => (StatusCode::OK, "ok\n"),
    }
}

/// One broken service leaves the host ready. It is likely to be broken on every host, and taking
/// them all out of a load balancer would take the other services down with it.
pub async fn readyz(State(sources): State<Arc<Sources>>) -> Answer {
    match sources.status() {
        None => no("starting\n"),
        Some(status) if status.drained => no("drained\n"),
        Some(status) if serves_by_gateways_alone(&status) => (StatusCode::OK, "ready\n"),
        Some(_) if !sources.vitals.has_started() => no("starting\n"),
        Some(status) if status.converged || status.services.iter().any(ServiceStatus::serves) => {
            (StatusCode::OK, "ready\n")
        }
        Some(_) => no("nothing serves\n"),
    }
}

/// A gateway that redirects, or answers by itself, serves with no service behind it.
fn serves_by_gateways_alone(status: &Status) -> bool {
    let works = status
        .gateways
        .iter()
        .any(|gateway| gateway.phase < Phase::Degraded);
    status.services.is_empty() && status.envoy.pid.is_some() && works
}
