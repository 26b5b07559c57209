//! Seeded rollouts with made-up traffic, to measure how often and how soon `judge` fails a revision.

use std::collections::BTreeMap;

use fastrand::Rng;

use super::{Counts, Evidence, Verdict, judge};
use crate::manifest::Analysis;

/// The verdict is asked for after this many requests of the candidate.
const LOOK_EVERY: u64 = 5;

/// Latency is log-normal around `median_ms`, but a share of `stalls` takes ten times as long.
#[derive(Clone, Copy)]
struct Revision {
    errors: f64,
    median_ms: f64,
    stalls: f64,
}

const USUAL: Revision = Revision {
    errors: 0.01,
    median_ms: 60.0,
    stalls: 0.0,
};

impl Revision {
    fn answer(self, counts: &mut Counts, rng: &mut Rng) {
        let normal =
            (-2.0 * (1.0 - rng.f64()).ln()).sqrt() * (std::f64::consts::TAU * rng.f64()).cos();
        let stall = if rng.f64() < self.stalls { 10.0 } else { 1.0 };
        counts.requests += 1;
        counts.errors += u64::from(rng.f64() < self.errors);
        counts
            .latency
            .record(self.median_ms * (0.4 * normal).exp() * stall, 1);
    }
}

#[derive(Clone, Copy)]
struct Step {
    weight: f64,
    /// In requests of the candidate.
    length: u64,
}

impl Step {
    /// The number of requests after which the candidate failed, if it did.
    fn run(self, candidate: Revision, serving: Revision, rng: &mut Rng) -> Option<u64> {
        let (analysis, checks) = (Analysis::default(), BTreeMap::new());
        let mut seen = Evidence {
            candidate: Counts::default(),
            serving: Counts::default(),
            restarts: 0,
            checks: &checks,
        };
        while seen.candidate.requests < self.length {
            if rng.f64() >= self.weight {
                serving.answer(&mut seen.serving, rng);
                continue;
            }
            candidate.answer(&mut seen.candidate, rng);
            let looks = seen.candidate.requests.is_multiple_of(LOOK_EVERY);
            if looks && matches!(judge(&analysis, &seen), Verdict::Fail(_)) {
                return Some(seen.candidate.requests);
            }
        }
        None
    }

    /// When each of the failed runs failed, soonest first.
    fn failures(self, candidate: Revision, serving: Revision, runs: u64) -> Vec<u64> {
        let mut failures: Vec<_> = (0..runs)
            .filter_map(|seed| self.run(candidate, serving, &mut Rng::with_seed(seed)))
            .collect();
        failures.sort_unstable();
        failures
    }
}

fn rollbacks_of_identical(revision: Revision, length: u64, runs: u64) -> usize {
    let rolls_back = |seed: &u64| {
        let mut rng = Rng::with_seed(*seed);
        [0.05, 0.25, 0.5].into_iter().any(|weight| {
            Step { weight, length }
                .run(revision, revision, &mut rng)
                .is_some()
        })
    };
    (0..runs).filter(rolls_back).count()
}

fn assert_caught_within_200_requests(candidate: Revision) {
    for weight in [0.05, 0.5] {
        let caught = Step {
            weight,
            length: 200,
        }
        .failures(candidate, USUAL, 300)
        .len();
        assert!(
            caught >= 297,
            "caught {caught} of 300 at a weight of {weight}"
        );
    }
}

#[test]
fn identical_revisions_are_rolled_back_in_at_most_1_of_100_rollouts() {
    assert!(rollbacks_of_identical(USUAL, 300, 100) <= 1);
}

#[test]
fn equally_broken_revisions_are_rolled_back_in_at_most_1_of_100_rollouts() {
    assert!(
        rollbacks_of_identical(
            Revision {
                errors: 0.3,
                stalls: 0.05,
                ..USUAL
            },
            100,
            100
        ) <= 1
    );
}

#[test]
fn a_candidate_exactly_at_both_limits_fails_in_at_most_1_of_100_steps() {
    let at_limits = Revision {
        errors: 0.02,
        median_ms: 90.0,
        ..USUAL
    };
    assert!(
        Step {
            weight: 0.5,
            length: 500
        }
        .failures(at_limits, USUAL, 100)
        .len()
            <= 1
    );
}

#[test]
fn a_fifth_of_requests_failing_is_caught_within_200_requests() {
    assert_caught_within_200_requests(Revision {
        errors: 0.2,
        ..USUAL
    });
}

#[test]
fn a_fifth_of_requests_stalling_is_caught_within_200_requests() {
    assert_caught_within_200_requests(Revision {
        stalls: 0.2,
        ..USUAL
    });
}

#[test]
fn four_times_the_latency_is_caught_within_200_requests() {
    assert_caught_within_200_requests(Revision {
        median_ms: 240.0,
        ..USUAL
    });
}

#[test]
#[ignore = "prints the table of docs/analysis.md"]
fn table() {
    const RUNS: u64 = 500;
    let errors = [0.02, 0.03, 0.05, 0.1, 0.2, 1.0].map(|errors| {
        (
            format!("{}% errors", errors * 100.0),
            Revision { errors, ..USUAL },
        )
    });
    let slow = [1.5, 2.0, 3.0, 4.0].map(|times| {
        (
            format!("{times} times as slow"),
            Revision {
                median_ms: USUAL.median_ms * times,
                ..USUAL
            },
        )
    });
    let stalls = [0.1, 0.2].map(|stalls| {
        (
            format!("{}% stall", stalls * 100.0),
            Revision { stalls, ..USUAL },
        )
    });

    println!(
        "| New revision | Weight | Failed within 200 requests | Within 2,000 | Median requests |"
    );
    println!("|---|--:|--:|--:|--:|");
    for (name, candidate) in errors.into_iter().chain(slow).chain(stalls) {
        for weight in [0.05, 0.5] {
            let failures = Step {
                weight,
                length: 2000,
            }
            .failures(candidate, USUAL, RUNS);
            let within =
                |most| failures.partition_point(|at| *at <= most) as f64 * 100.0 / RUNS as f64;
            let median = failures
                .get(RUNS as usize / 2)
                .map_or("-".into(), u64::to_string);
            println!(
                "| {name} | {}% | {:.1}% | {:.1}% | {median} |",
                weight * 100.0,
                within(200),
                within(2000)
            );
        }
    }
    let rollbacks = rollbacks_of_identical(USUAL, 1000, 1000);
    println!("Identical revisions were rolled back in {rollbacks} of 1,000 rollouts.");
    assert!(rollbacks <= 10);
}
