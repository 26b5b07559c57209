//! What the controller knows about a host.
//!
//! [`observed`] is what the adapters see now, and [`stored`] is what the controller must keep on
//! disk because it cannot be observed. These are the planner's inputs. [`status`] is what the
//! planner reports, and [`layout`] gives the paths in the state directory.

pub mod layout;
pub mod observed;
pub mod status;
pub mod stored;
