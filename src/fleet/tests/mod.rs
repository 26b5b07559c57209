//! Tests of the fleet's pure logic and stored formats. Those that need a store are in
//! `tests/fleet`.

mod formats;
mod rollouts;
mod verdicts;
mod waves;
