//! A digest of every plan of each seed, which shows that a refactoring changed no decision.
//!
//! It covers values and the positions of enum variants, and no Rust identifier, so that a rename
//! leaves it equal.

use std::{fmt::Debug, mem::discriminant, thread};

use serde_json::json;

use super::{env_number, find_violation, world::World};
use crate::{
    base::digest,
    plan::{Job, Plan},
    state::stored::Update,
};

const RECORDED: &str = include_str!("digests.txt");

/// The `Debug` form without the names of types, fields and variants.
fn values(value: &impl Debug) -> String {
    let text = format!("{value:?}");
    let parts = text
        .split('"')
        .enumerate()
        .map(|(index, part)| match index % 2 {
            0 => part
                .split(|c: char| !c.is_alphanumeric() && c != '_')
                .filter(|word| {
                    word.starts_with(char::is_numeric) || ["true", "false", "None"].contains(word)
                })
                .collect::<Vec<_>>()
                .join(" "),
            _ => part.to_owned(),
        });
    parts.collect::<Vec<_>>().join("|")
}

/// The digest so far, extended by one more plan.
pub fn chain(earlier: &str, plan: &Plan) -> String {
    let updates = plan.updates.iter().map(|update| match update {
        Update::Host(host) => json!(host),
        Update::Service(name, state) => {
            json!([name, state, state.as_ref().map(|state| &state.draining)])
        }
    });
    let jobs = plan.jobs.iter().map(|job| match job {
        Job::Start(start) => format!("{}{}", values(start), json!(start.container)),
        other => format!("{:?}{}", discriminant(other), values(other)),
    });
    let consulted = plan
        .jobs_in_use
        .iter()
        .map(|key| format!("{:?}{}", discriminant(key), values(key)));
    let notices = plan
        .notices
        .iter()
        .map(|n| (&n.service, n.kind.name(), &n.revision, &n.message));
    let files_of_steps = plan
        .steps
        .iter()
        .map(|step| step.file.map(|file| file.to_string()));
    let unconfirmed = plan
        .services
        .iter()
        .map(|service| service.traffic_is_unconfirmed);
    let all = (
        (
            earlier,
            &plan.files,
            Vec::from_iter(updates),
            Vec::from_iter(jobs),
            Vec::from_iter(consulted),
        ),
        (
            values(&plan.probes),
            &plan.lookups,
            values(&plan.orders),
            values(&plan.fleet_hooks),
        ),
        (
            &plan.steps,
            Vec::from_iter(files_of_steps),
            Vec::from_iter(notices),
        ),
        (
            &plan.services,
            Vec::from_iter(unconfirmed),
            &plan.gateways,
            &plan.pipelines,
        ),
        Vec::from_iter(plan.conditions.iter().map(ToString::to_string)),
        (plan.wake_at, plan.awaits_envoy, plan.awaits_drain),
    );
    digest(serde_json::to_vec(&all).unwrap(), 16)
}

fn line(seed: u64) -> String {
    let mut world = World::new(seed, None, false);
    world.digest = Some(String::new());
    assert_eq!(find_violation(&mut world), None, "seed {seed}");
    format!("{seed} {} {}", world.stats.passes, world.digest.unwrap())
}

#[test]
#[ignore = "takes minutes"]
fn every_plan_is_as_recorded() {
    let seeds = env_number("CUTOVER_SIM_SEEDS").unwrap_or(3000);
    let lines = thread::scope(|scope| {
        let halves = [1..=seeds / 2, seeds / 2 + 1..=seeds];
        let workers = halves.map(|half| scope.spawn(|| half.map(line).collect::<Vec<_>>()));
        workers.map(|worker| worker.join().unwrap()).concat()
    });
    if RECORDED.is_empty() {
        panic!(
            "nothing is recorded; the digests are:\n{}",
            lines.join("\n")
        );
    }
    let pairs = lines.iter().zip(RECORDED.lines());
    let differing: Vec<_> = pairs
        .filter(|(found, recorded)| found != recorded)
        .collect();
    assert!(
        differing.is_empty(),
        "{} seeds differ, the first: {:?}",
        differing.len(),
        differing[0]
    );
}
