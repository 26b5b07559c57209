//! `discover: {fleet: SERVICE}`: the hosts of this host's own fleet that are ready to serve one
//! version of a service.

use cutover_core::base::{ServiceName, VersionName};
use futures_util::StreamExt;

use super::{
    backend::{Backend, HomeFleet, Updates},
    registry::valid_servers,
};

pub struct FleetService<'a> {
    pub service: &'a ServiceName,
    pub version: &'a VersionName,
}

impl Backend for FleetService<'_> {
    fn watch(&self, fleet: Option<&dyn HomeFleet>) -> Result<Updates, String> {
        let fleet =
            fleet.ok_or("this host is in no fleet: its source is neither etcd:// nor consul://")?;
        let hosts = fleet.watch_ready_hosts(self.service.clone(), self.version.clone());
        Ok(hosts.map(|hosts| valid_servers(hosts?)).boxed())
    }
}
