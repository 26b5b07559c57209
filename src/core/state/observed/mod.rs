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
    pub containers: Option<Arc<Vec<SeenContainer>>>,
    /// Why Docker does not answer.
    pub docker_trouble: Option<String>,
    /// An instance is missing here until its first probe has ended.
    pub conditions: Arc<HashMap<InstanceId, Condition>>,
    pub lookups: Lookups,
    pub envoy: SeenEnvoy,
    pub published: Published,
    pub jobs: Jobs,
    /// `None` on a host that is in no fleet, and so runs every hook itself.
    pub turns: Option<Arc<Turns>>,
    /// By [`Order::key`].
    pub certificates: Arc<std::collections::BTreeMap<String, OrderState>>,
}
