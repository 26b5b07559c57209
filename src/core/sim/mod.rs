//! Drives the real planner through random edits and faults, checking the invariants at each step.
//!
//! `CUTOVER_SIM_SEEDS=100000 cargo test --release --lib simulation` runs more seeds, and
//! `CUTOVER_SIM_SEED=N` runs one, and tells its whole story if it fails. A violation that begins with
//! a number is of that invariant:
//!
//! 1. An instance is seen healthy before it gets traffic.
//! 2. An instance is out of Envoy's reach and drained before it is stopped.
//! 3. Envoy has every cluster that its routes name.
//! 4. Requests reach a healthy instance that is meant for them, while there is one.
//! 5. What cannot be seen or read is not taken to be gone.
//! 6. Nothing is changed that is not this controller's.
//! 7. A shift of traffic is one write, and touches no container or listener.
//! 8. A converged host writes nothing.
//! 9. When edits and faults end, the host converges and stays so.

mod cases;
mod check;
mod controller;
mod digest;
mod faults;
mod gateways;
mod jobs;
mod reach;
mod rest;
mod scene;
mod source;
mod story;
mod world;

use std::{
    num::NonZero,
    panic::{AssertUnwindSafe, catch_unwind},
    thread,
};

use self::{
    controller::Blindfold,
    world::{Tally, World},
};

const QUICK_SEEDS: u64 = 120;
const MOST_FAILURES: usize = 20;
const SHORT_TRACE: usize = 60;

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| {
        text.parse()
            .unwrap_or_else(|_| panic!("{name} must be a number"))
    })
}

/// A panic counts as a violation, so that its seed is told.
fn violation(world: &mut World) -> Option<String> {
    catch_unwind(AssertUnwindSafe(|| world.live()))
        .unwrap_or_else(|_| Err("a panic".to_owned()))
        .err()
}

fn run(seeds: impl Iterator<Item = u64>) -> (Tally, Vec<(u64, String)>) {
    let mut tally = Tally::default();
    let failures = seeds.filter_map(|seed| {
        let mut world = World::new(seed, None, false);
        let violation = violation(&mut world);
        tally = tally.plus(world.tally);
        Some((seed, violation?))
    });
    let failures = failures
        .inspect(|(seed, what)| println!("seed {seed}: {what}"))
        .take(MOST_FAILURES)
        .collect();
    (tally, failures)
}

fn trace(seed: u64, lines: usize) -> String {
    let mut world = World::new(seed, None, true);
    violation(&mut world);
    let trace = world.trace.unwrap_or_default();
    trace[trace.len().saturating_sub(lines)..].join("\n")
}

#[test]
fn no_run_of_edits_and_faults_breaks_an_invariant() {
    let (seeds, lines) = match setting("CUTOVER_SIM_SEED") {
        Some(seed) => (seed..=seed, usize::MAX),
        None => (
            1..=setting("CUTOVER_SIM_SEEDS").unwrap_or(QUICK_SEEDS),
            SHORT_TRACE,
        ),
    };
    let threads = thread::available_parallelism().map_or(1, NonZero::get);
    let (mut tally, mut failures) = (Tally::default(), Vec::new());
    thread::scope(|scope| {
        let shares = (0..threads).map(|first| seeds.clone().skip(first).step_by(threads));
        for worker in shares
            .map(|share| scope.spawn(|| run(share)))
            .collect::<Vec<_>>()
        {
            let (part, found) = worker.join().unwrap();
            tally = tally.plus(part);
            failures.extend(found);
        }
    });
    println!("seeds {seeds:?}: {tally:?}");
    failures.sort();
    if let Some((seed, what)) = failures.first() {
        panic!(
            "{what}\nThe story of CUTOVER_SIM_SEED={seed} ends so:\n{}",
            trace(*seed, lines)
        );
    }
    assert!(
        tally.switches > 0 || seeds.count() < QUICK_SEEDS as usize,
        "no run took the short way to a switch"
    );
}

fn is_caught(blindfold: Blindfold, expected: &str) -> bool {
    (1..=QUICK_SEEDS).any(|seed| {
        violation(&mut World::new(seed, Some(blindfold), false))
            .is_some_and(|what| what.contains(expected))
    })
}

#[test]
fn without_the_drain_wait_a_request_is_cut_off() {
    assert!(is_caught(
        Blindfold::NothingInFlight,
        "stopped with a request in flight"
    ));
}

#[test]
fn without_the_confirmation_wait_routes_and_stops_come_too_soon() {
    assert!(is_caught(
        Blindfold::AllConfirmed,
        "names a cluster that Envoy lacks"
    ));
    assert!(is_caught(
        Blindfold::AllConfirmed,
        "stopped while Envoy can reach it"
    ));
}
