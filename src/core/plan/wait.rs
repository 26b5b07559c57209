//! Why something is not yet as desired.

use std::{fmt, time::Duration};

use humantime::format_duration;

use crate::{
    base::ServiceName,
    manifest::{Discover, ObjectName},
    state::status::Phase,
};

/// `what` names a revision as a person would: by its version.
#[derive(Clone, Debug, PartialEq)]
pub enum Condition {
    Docker(String),
    FirstLook,
    EnvoyStarting,
    EnvoyDown(String),
    EnvoyUpgrade {
        error: Option<String>,
    },
    EnvoyPredecessor,
    Confirmation,
    Listener(String),
    PortTaken(String),
    Dependency(ServiceName),
    Predecessor(ServiceName),
    /// A gateway names a pipeline that has no usable definition.
    MissingPipeline(ObjectName),
    Certificate {
        hosts: String,
        error: Option<String>,
    },
    Removal {
        left: Duration,
    },
    Handover,
    /// The source has no acceptable definition, and the last good one is in force.
    Source,
    /// The state was lost, and the source has no acceptable definition.
    Undefined,
    Image {
        reference: String,
        is_pulling: bool,
        progress: Option<String>,
    },
    CannotPull {
        reference: String,
        error: String,
        timed_out: bool,
    },
    Lookup {
        what: String,
        source: Discover,
    },
    /// `kept` servers of an earlier answer stay in use.
    LookupFailed {
        what: String,
        source: Discover,
        error: String,
        kept: u32,
    },
    NoServers {
        what: String,
        source: Discover,
    },
    Hook {
        what: String,
    },
    /// With no `host`, the fleet has not yet said who runs it.
    FleetHook {
        what: String,
        host: Option<String>,
    },
    HookFailed {
        what: String,
        account: String,
    },
    Starting {
        what: String,
        ready: u32,
        wanted: u32,
        detail: Option<String>,
    },
    NeverHealthy {
        what: String,
        within: Duration,
        detail: String,
    },
    Repairing {
        what: String,
        ready: u32,
        wanted: u32,
        detail: Option<String>,
    },
    Reach {
        what: String,
        error: Option<String>,
        timed_out: bool,
    },
    Warming {
        what: String,
    },
    TakingOver {
        what: String,
    },
    Step {
        what: String,
        step: usize,
        steps: usize,
        detail: String,
    },
    Approval {
        what: String,
        step: usize,
        steps: usize,
    },
    Paused {
        what: String,
        step: usize,
        steps: usize,
    },
    TurnedBack(String),
    Draining {
        what: String,
        in_flight: Option<u64>,
    },
    Stopping {
        what: String,
        error: Option<String>,
    },
}

impl Condition {
    pub fn is_unreachable(&self) -> bool {
        matches!(self, Self::Reach { error: Some(_), .. })
    }

    pub fn phase(&self) -> Phase {
        match self {
            Self::CannotPull {
                timed_out: true, ..
            }
            | Self::Reach {
                timed_out: true, ..
            }
            | Self::HookFailed { .. }
            | Self::NeverHealthy { .. }
            | Self::TurnedBack(_) => Phase::Failed,
            Self::Docker(_)
            | Self::EnvoyDown(_)
            | Self::EnvoyUpgrade { error: Some(_) }
            | Self::PortTaken(_)
            | Self::Undefined
            | Self::LookupFailed { .. }
            | Self::MissingPipeline(_)
            | Self::Certificate { error: Some(_), .. }
            | Self::Repairing { .. }
            | Self::Stopping { error: Some(_), .. } => Phase::Degraded,
            Self::Dependency(_)
            | Self::Predecessor(_)
            | Self::Removal { .. }
            | Self::Handover
            | Self::Source
            | Self::NoServers { .. }
            | Self::Approval { .. }
            | Self::Paused { .. } => Phase::Waiting,
            Self::FirstLook
            | Self::EnvoyStarting
            | Self::EnvoyUpgrade { error: None }
            | Self::EnvoyPredecessor
            | Self::Confirmation
            | Self::Listener(_)
            | Self::Certificate { error: None, .. }
            | Self::Image { .. }
            | Self::CannotPull {
                timed_out: false, ..
            }
            | Self::Lookup { .. }
            | Self::Hook { .. }
            | Self::FleetHook { .. }
            | Self::Starting { .. }
            | Self::Reach {
                timed_out: false, ..
            }
            | Self::Warming { .. }
            | Self::TakingOver { .. }
            | Self::Step { .. }
            | Self::Draining { .. }
            | Self::Stopping { error: None, .. } => Phase::Progressing,
        }
    }
}

/// Writes `: detail`, if there is one.
struct Detail<'a>(&'a Option<String>);

impl fmt::Display for Detail<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0
            .as_ref()
            .map_or(Ok(()), |detail| write!(f, ": {detail}"))
    }
}

impl fmt::Display for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Docker(trouble) => write!(f, "Docker does not answer: {trouble}"),
            Self::FirstLook => write!(f, "looking at what is running"),
            Self::EnvoyStarting => write!(f, "waiting for Envoy to start"),
            Self::EnvoyDown(trouble) => write!(f, "Envoy is not available: {trouble}"),
            Self::EnvoyUpgrade { error } => {
                write!(f, "replacing Envoy by hot restart{}", Detail(error))
            }
            Self::EnvoyPredecessor => {
                write!(f, "waiting for the previous Envoy's connections to end")
            }
            Self::Confirmation => write!(f, "waiting for Envoy to confirm its configuration"),
            Self::Listener(address) => write!(f, "waiting for Envoy to listen on {address}"),
            Self::PortTaken(error) => f.write_str(error),
            Self::Dependency(service) => write!(f, "waiting for {service} to converge"),
            Self::Predecessor(service) => {
                write!(
                    f,
                    "waiting for {service} to be removed, as it writes the same volume"
                )
            }
            Self::MissingPipeline(name) => write!(f, "there is no usable definition of {name}"),
            Self::Certificate { hosts, error } => {
                write!(f, "getting a certificate for {hosts}{}", Detail(error))
            }
            Self::Removal { left } => {
                let left = Duration::from_secs(left.as_secs() + 1);
                write!(
                    f,
                    "no longer in the source; removing it in {}",
                    format_duration(left)
                )
            }
            Self::Handover => write!(
                f,
                "no longer in the source; kept until others can do without it"
            ),
            Self::Source => write!(
                f,
                "the source cannot be used; the last good definition is in force"
            ),
            Self::Undefined => write!(
                f,
                "running, but its definition is lost and the source gives none"
            ),
            Self::Image {
                reference,
                is_pulling: false,
                ..
            } => {
                write!(f, "looking for the image {reference}")
            }
            Self::Image {
                reference,
                progress,
                ..
            } => write!(f, "pulling {reference}{}", Detail(progress)),
            Self::CannotPull {
                reference, error, ..
            } => {
                write!(f, "cannot get the image {reference}: {error}")
            }
            Self::Lookup { what, source } => write!(f, "looking up {what} in {source}"),
            Self::LookupFailed {
                what,
                source,
                error,
                kept,
            } => {
                write!(f, "the lookup of {what} in {source} fails: {error}")?;
                if *kept > 0 {
                    write!(f, "; keeping the last list, of {kept}")
                } else {
                    Ok(())
                }
            }
            Self::NoServers { what, source } => {
                write!(f, "waiting for a server of {what} in {source}")
            }
            Self::Hook { what } => write!(f, "running the preStart hook of {what}"),
            Self::FleetHook { what, host } => {
                write!(
                    f,
                    "waiting for {} to run the preStart hook of {what}",
                    host.as_deref().unwrap_or("a host")
                )
            }
            Self::HookFailed { what, account } => {
                write!(f, "the preStart hook of {what} {account}")
            }
            Self::Starting {
                what,
                ready,
                wanted,
                detail,
            } => {
                write!(
                    f,
                    "starting {what}, {ready} of {wanted} ready{}",
                    Detail(detail)
                )
            }
            Self::NeverHealthy {
                what,
                within,
                detail,
            } => {
                write!(
                    f,
                    "{what} did not become healthy within {}: {detail}",
                    format_duration(*within)
                )
            }
            Self::Repairing {
                what,
                ready,
                wanted,
                detail,
            } => {
                write!(f, "{what} has {ready} of {wanted} ready{}", Detail(detail))
            }
            Self::Reach { what, error, .. } => {
                write!(f, "trying {what} through Envoy{}", Detail(error))
            }
            Self::Warming { what } => write!(f, "warming up {what}"),
            Self::TakingOver { what } => write!(f, "handing over to {what}"),
            Self::Step {
                what,
                step,
                steps,
                detail,
            } => {
                write!(f, "{what} is at step {step} of {steps}: {detail}")
            }
            Self::Approval { what, step, steps } => {
                write!(
                    f,
                    "{what} has passed step {step} of {steps}, and awaits approval: `cutover promote`"
                )
            }
            Self::Paused { what, step, steps } => {
                write!(f, "{what} is paused at step {step} of {steps}")
            }
            Self::TurnedBack(message) => f.write_str(message),
            Self::Draining {
                what,
                in_flight: Some(count),
            } => {
                write!(f, "draining {what}: {count} in flight")
            }
            Self::Draining {
                what,
                in_flight: None,
            } => write!(f, "draining {what}"),
            Self::Stopping { what, error } => write!(f, "stopping {what}{}", Detail(error)),
        }
    }
}
