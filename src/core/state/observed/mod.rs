//! What the adapters have seen of the host, as plain data.

mod certificate;
mod container;
mod envoy;
mod fleet_hook;
mod job;
mod lookup;

use std::{collections::HashMap, sync::Arc};

pub use certificate::*;
pub use container::*;
pub use envoy::*;
pub use fleet_hook::*;
pub use job::*;
pub use lookup::*;

use crate::{base::InstanceId, xds::Published};

/// Any of it may be a little out of date, and the planner is safe all the same.
#[derive(Clone, Debug, Default)]
pub struct Observed {
    /// The last that Docker told, or `None` if it never has.
    pub containers: Option<Arc<Vec<ObservedContainer>>>,
    /// Why Docker does not answer.
    pub docker_error: Option<String>,
    /// An instance is missing here until its first probe has ended.
    pub probes: Arc<HashMap<InstanceId, ProbeState>>,
    pub lookups: Lookups,
    pub envoy: ObservedEnvoy,
    pub published: Published,
    pub jobs: Jobs,
    /// `None` on a host that is in no fleet, and so runs every hook itself.
    pub hook_claims: Option<Arc<HookClaims>>,
    /// By [`Order::key`].
    pub certificates: Arc<std::collections::BTreeMap<String, OrderState>>,
}
