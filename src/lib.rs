//! cutover converges a Docker host and its Envoy on what `desired.yaml` asks for.
//!
//! The public interface is the command line, so this library exports only its entry point.

mod acme;
mod analysis;
mod backend_api;
mod causes;
mod cli;
mod clock;
mod controller;
mod discovery;
mod docker;
mod doctor;
mod envoy;
mod fleet;
#[cfg(test)]
mod layers;
mod layout;
mod machine;
mod manifest;
mod missing;
mod model;
mod observed;
mod plan;
mod probe;
mod remembered;
mod render;
mod rollout;
mod routing;
mod secret_file;
mod serve;
mod source;
mod status;
mod statuses;
mod store;
mod web;
mod webhook;

pub use cli::main;
