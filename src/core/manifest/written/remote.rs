//! The keys of `discover` and `backendApi`.

use schemars::JsonSchema;
use serde::Deserialize;

use super::*;
use crate::yaml::Field;

/// Where a version's servers are listed. Set exactly one key.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = closed)]
pub struct Discover {
    /// A watched file with a `host:port` on each line.
    pub file: Field<HostPath>,
    /// `HOST:PORT`: every address of that name.
    pub dns: Field<Address>,
    /// A Consul service: its instances whose checks all pass.
    pub consul: Field<ConsulService>,
    /// A prefix in etcd: each key under it holds a `host:port`.
    pub etcd: Field<Name>,
    /// A service of this fleet: the hosts that have the version of this name ready.
    pub fleet: Field<Name>,
}

scalar!(ConsulService(String) from String as String, |text| {
    let is_valid = is_word(&text, "-_.", 255) && !text.starts_with('.');
    accept(is_valid, text, "the name of a Consul service", "use letters, digits, `-`, `_` and `.`")
});

/// An HTTP API through which deploy scripts add and remove versions.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = closed, extend("required" = ["listen"]))]
pub struct BackendApi {
    /// Where the API listens, like `127.0.0.1:7530`.
    pub listen: Field<Listen>,
    /// A file with the bearer token that each request must carry. Required off loopback.
    pub token_file: Field<HostPath>,
    /// The only folders whose sockets may be added.
    pub socket_dirs: Field<OneOrMore<HostPath>>,
}
