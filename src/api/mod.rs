//! The interfaces that a running controller serves.

pub mod backend;
pub mod web;
