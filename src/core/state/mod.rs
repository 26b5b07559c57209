//! What the controller knows about a host, as plain data.
//!
//! The planner has three inputs. One is the desired state, which comes from the manifests. The
//! other two are here:
//!
//! - [`observed`] is what the adapters see now: containers, probe results, Envoy and jobs.
//! - [`stored`] is what the controller must keep on disk because it cannot be observed, such as the
//!   last good definitions, the progress of a rollout, and pins.
//!
//! [`status`] is what the planner reports to people and scripts, and [`layout`] gives the paths in
//! the state directory. `docs/concepts.md` defines version, revision, instance, standby and pin.

pub mod layout;
pub mod observed;
pub mod status;
pub mod stored;
