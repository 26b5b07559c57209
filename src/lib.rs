//! cutover converges a Docker host and its Envoy on what `desired.yaml` asks for.
//!
//! The public interface is the command line. The modules are visible only so that the tests in
//! `tests/` can run them against real servers, and they may change in any release.
//!
//! All decisions are made in the `cutover-core` crate, in `src/core`. Each module here may import
//! that crate and the modules that are declared above it. The blank lines keep rustfmt from sorting
//! them, and `src/core/tests/module_order.rs` checks the order.

#[doc(hidden)]
pub mod adapters;

#[doc(hidden)]
pub mod fleet;

#[doc(hidden)]
pub mod controller;

mod api;

mod cli;

pub use cli::main;
