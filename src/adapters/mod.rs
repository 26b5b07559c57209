//! Everything that touches the outside world: one module for each system that cutover talks to.

pub mod acme;
pub mod discovery;
pub mod docker;
pub mod envoy;
pub mod kv;
pub mod os;
pub mod probe;
pub mod source;

pub mod store;
pub mod webhook;
