//! Drives the `cutover` binary from outside. The tests, the demo and the benchmark share it.

mod browser;
mod client;
mod containers;
mod docker_proxy;
mod failure;
mod fleet;
mod host;
mod image;
mod load;
mod manifest;
mod mock;
mod observe;
mod port;
mod process;
mod registry;
#[allow(dead_code, reason = "the library's tests use the rest")]
mod relay;
mod rollout;
mod stats;
#[allow(dead_code, reason = "the library's tests use the rest")]
mod stores;
mod tools;
mod unpacked;
mod wait;

pub use browser::Browser;
pub use client::{Answer, Connection, Head, Request, get, post, post_form};
pub use containers::{docker, inspect, is_running};
pub use docker_proxy::{DockerProxy, Fault};
pub use fleet::Desk;
pub use host::Host;
pub use image::Image;
pub use load::Load;
pub use manifest::{Service, service, web};
pub use mock::Mock;
pub use port::free_port;
pub use process::{Output, Process, Run, is_alive, signal};
pub use registry::Registry;
pub use relay::Relay;
pub use rollout::rolling;
pub use stores::{Consul, Etcd};
pub use tools::{Missing, ROOT, app, built, envoy, template, tool};
pub use unpacked::unpacked;
pub use wait::{throughout, until};
