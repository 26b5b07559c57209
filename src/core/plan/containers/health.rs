//! One state for a container or an endpoint, from what Docker and the probes have observed.

use crate::{
    base::{Address, InstanceId, Timestamp},
    manifest::{Health, Protocol},
    plan::{effects::Effects, input::Input},
    state::observed::{ContainerState, DockerHealth, ObservedContainer, ProbeState},
};

/// `finding` is the last failed check, described for people.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum HealthState<'a> {
    /// Envoy may be sending it traffic, but this controller has not probed it yet.
    Unknown,
    /// It has never passed.
    Starting {
        finding: Option<&'a str>,
    },
    /// A worker has no address.
    Ready {
        address: Option<&'a Address>,
    },
    /// It has passed before. `refused` means that nothing listens on its address.
    Failing {
        finding: &'a str,
        since: Timestamp,
        refused: bool,
    },
    Exited {
        code: i64,
        out_of_memory: bool,
    },
}

/// `is_in_envoy` says whether a published cluster has the container as an endpoint.
pub fn container_health<'a>(
    input: &Input<'a>,
    container: &'a ObservedContainer,
    health: &Health,
    is_in_envoy: bool,
    effects: &mut Effects<'_>,
) -> HealthState<'a> {
    let state = match container.state {
        ContainerState::Created => return HealthState::Starting { finding: None },
        ContainerState::Exited {
            code,
            out_of_memory,
        } => {
            return HealthState::Exited {
                code,
                out_of_memory,
            };
        }
        _ if container.identity.protocol == Protocol::None => {
            worker_health(container, health, effects)
        }
        _ if container.app_address.is_none() => HealthState::Starting {
            finding: Some("the container has no address"),
        },
        _ => probe_health(input, &container.id, is_in_envoy),
    };
    if container.state == ContainerState::Paused && !matches!(state, HealthState::Starting { .. }) {
        return HealthState::Failing {
            finding: "the container is paused",
            since: input.now,
            refused: false,
        };
    }
    state
}

/// The state according to the probes alone, which is all that is known of an external endpoint.
pub fn probe_health<'a>(input: &Input<'a>, id: &InstanceId, is_in_envoy: bool) -> HealthState<'a> {
    match input.observed.probes.get(id) {
        None if is_in_envoy => HealthState::Unknown,
        None => HealthState::Starting { finding: None },
        Some(ProbeState::Starting { finding }) => HealthState::Starting {
            finding: finding.as_deref(),
        },
        Some(ProbeState::Ready { address }) => HealthState::Ready {
            address: Some(address),
        },
        Some(ProbeState::Failing {
            finding,
            since,
            refused,
            ..
        }) => HealthState::Failing {
            finding,
            since: *since,
            refused: *refused,
        },
    }
}

/// A worker cannot be probed. It is ready when its image's `HEALTHCHECK` passes. Without one, it is
/// ready once it has stayed up for as long as the probes of a server would take to pass.
fn worker_health<'a>(
    container: &'a ObservedContainer,
    health: &Health,
    effects: &mut Effects<'_>,
) -> HealthState<'a> {
    match &container.docker_health {
        Some(DockerHealth::Healthy) => HealthState::Ready { address: None },
        Some(DockerHealth::Starting) => HealthState::Starting {
            finding: Some("its HEALTHCHECK has not passed yet"),
        },
        // Docker does not say since when the check fails, so the container's start is used.
        Some(DockerHealth::Unhealthy(output)) => HealthState::Failing {
            finding: output,
            since: container.since,
            refused: false,
        },
        None => {
            let stable_at = container.since + health.interval.saturating_mul(health.successes);
            if effects.wait_until(stable_at).is_elapsed() {
                HealthState::Ready { address: None }
            } else {
                HealthState::Starting {
                    finding: Some("it has not been running for long enough yet"),
                }
            }
        }
    }
}
