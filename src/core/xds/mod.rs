//! The intermediate form of Envoy's configuration: what the planner decides and templates render.
//!
//! A request passes a [`Listener`], a [`Rule`] and any [`Program`]s, a [`ServiceRoute`] in a route table, an
//! entry cluster that says which revision gets each attempt, and a [`Pool`] of instances.
//! A [`ListenerKey`] is where HTTP comes in, an [`Edge`] what its port does before any route, a [`Site`] one
//! port of a gateway with its rules, and a [`Relay`] a second pass through Envoy.
//!
//! These types are stored beside the rendered files, so a new field needs `#[serde(default)]`.

mod clusters;
mod compile;
mod listeners;
mod program;
mod published;
mod routes;
mod secrets;
mod site;

pub use clusters::*;
pub use compile::*;
pub use listeners::*;
pub use program::*;
pub use published::*;
pub use routes::*;
pub use secrets::*;
pub use site::*;
