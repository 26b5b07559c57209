//! Tests of the fleet and its key-value client against a real etcd and a real Consul. They need no
//! Docker and no Envoy, because each host is a [`model_host::ModelHost`].

mod benchmark;
mod faults;
mod helpers;
mod kv;
mod model_host;
mod publishing;
