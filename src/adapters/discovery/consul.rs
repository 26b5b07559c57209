//! `discover: {consul: NAME}`: the instances of a Consul service whose health checks all pass,
//! watched with a blocking query.

use futures_util::{StreamExt, stream};
use serde::Deserialize;

use super::{
    backend::{Backend, HomeFleet, Updates},
    registry::{RegistryEntry, store_url_from_env, valid_servers},
};
use crate::adapters::kv::{Backoff, Consul};

pub struct ConsulService<'a> {
    pub name: &'a str,
}

impl Backend for ConsulService<'_> {
    fn watch(&self, fleet: Option<&dyn HomeFleet>) -> Result<Updates, String> {
        let consul = match fleet.and_then(|fleet| fleet.store().consul()) {
            Some(consul) => consul.clone(),
            None => Consul::new(&store_url_from_env("consul", "CONSUL_HTTP_ADDR")?),
        };
        let path = format!("health/service/{}", self.name);
        let query = consul.query(&path, &[("passing", "true")]);
        // There is a backoff only while the last query has failed.
        let first = (query, None::<Backoff>);
        let updates = stream::unfold(first, |(mut query, mut backoff)| async move {
            if let Some(backoff) = &mut backoff {
                backoff.wait().await;
            }
            match query.next::<Vec<Instance>>().await {
                Ok(instances) => {
                    let entries = instances.into_iter().flatten().map(Instance::into_entry);
                    Some((valid_servers(entries), (query, None)))
                }
                Err(error) => {
                    let backoff = Some(backoff.unwrap_or_default());
                    Some((Err(error.to_string()), (query, backoff)))
                }
            }
        });
        Ok(updates.boxed())
    }
}

/// One item of the response to `/v1/health/service/NAME`.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Instance {
    node: Location,
    service: Location,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct Location {
    #[serde(rename = "ID")]
    id: String,
    address: String,
    port: u16,
}

impl Instance {
    /// A service that was registered without an address has the address of its node.
    fn into_entry(self) -> RegistryEntry {
        let Self { node, service } = self;
        let host = if service.address.is_empty() {
            node.address
        } else {
            service.address
        };
        RegistryEntry::new(service.id, host, service.port)
    }
}
