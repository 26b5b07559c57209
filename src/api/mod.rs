//! The interfaces that a running controller serves. Each one translates between its protocol and the
//! types in `controller/requests.rs`, and `cli/run.rs` connects it to the controller.
//!
//! - `control` is the Unix socket through which the other commands reach the controller.
//! - `backend` is the HTTP API with which a script adds and removes a service's versions.
//! - `web` is the read-only page, with the metrics and the health checks.

pub mod backend;
pub mod control;
pub mod web;
