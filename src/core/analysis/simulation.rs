//! Seeded rollouts with synthetic traffic, which measure how often and how soon `judge` fails a
//! revision.

use std::collections::BTreeMap;

use fastrand::Rng;

use super::{Counts, Evidence, Verdict, judge};
use crate::manifest::Analysis;

/// `judge` is called each time that the candidate has had this many more requests.
const JUDGE_INTERVAL: u64 = 5;

/// How a simulated revision behaves.
#[derive(Clone, Copy)]
struct Revision {
    /// The fraction of requests that fail.
    errors: f64,
    /// The median of its latency, which has a log-normal distribution.
    median_ms: f64,
    /// The fraction of requests that take ten times as long.
    stalls: f64,
}

const BASELINE: Revision = Revision {
    errors: 0.01,
    median_ms: 60.0,
    stalls: 0.0,
};

impl Revision {
    fn handle_request(self, counts: &mut Counts, rng: &mut Rng) {
        // The Box-Muller transform, which makes a normal random number from two uniform ones.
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

/// One step of a rollout.
#[derive(Clone, Copy)]
struct Step {
    /// The fraction of the traffic that goes to the candidate.
    weight: f64,
    /// The step ends when the candidate has had this many requests.
    length: u64,
}

impl Step {
    /// The number of requests after which the candidate failed, if it did.
    fn run(self, candidate: Revision, serving: Revision, rng: &mut Rng) -> Option<u64> {
        let (analysis, checks) = (Analysis::default(), BTreeMap::new());
        let mut evidence = Evidence {
            candidate: Counts::default(),
            serving: Counts::default(),
            restarts: 0,
            checks: &checks,
        };
        while evidence.candidate.requests < self.length {
            if rng.f64() >= self.weight {
                serving.handle_request(&mut evidence.serving, rng);
                continue;
            }
            candidate.handle_request(&mut evidence.candidate, rng);
            let is_judged = evidence.candidate.requests.is_multiple_of(JUDGE_INTERVAL);
            if is_judged && matches!(judge(&analysis, &evidence), Verdict::Fail(_)) {
                return Some(evidence.candidate.requests);
            }
        }
        None
    }

    /// Runs the step with `runs` seeds. For each run that failed, returns after how many requests
    /// it did, in ascending order.
    fn failures(self, candidate: Revision, serving: Revision, runs: u64) -> Vec<u64> {
        let mut failures: Vec<_> = (0..runs)
            .filter_map(|seed| self.run(candidate, serving, &mut Rng::with_seed(seed)))
            .collect();
        failures.sort_unstable();
        failures
    }
}

/// How many of `runs` three-step rollouts are wrongly rolled back when both revisions are the same.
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
        .failures(candidate, BASELINE, 300)
        .len();
        assert!(
            caught >= 297,
            "caught {caught} of 300 at a weight of {weight}"
        );
    }
}

#[test]
fn identical_revisions_are_rolled_back_in_at_most_1_of_100_rollouts() {
    assert!(rollbacks_of_identical(BASELINE, 300, 100) <= 1);
}

#[test]
fn equally_broken_revisions_are_rolled_back_in_at_most_1_of_100_rollouts() {
    assert!(
        rollbacks_of_identical(
            Revision {
                errors: 0.3,
                stalls: 0.05,
                ..BASELINE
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
        ..BASELINE
    };
    assert!(
        Step {
            weight: 0.5,
            length: 500
        }
        .failures(at_limits, BASELINE, 100)
        .len()
            <= 1
    );
}

#[test]
fn a_fifth_of_requests_failing_is_caught_within_200_requests() {
    assert_caught_within_200_requests(Revision {
        errors: 0.2,
        ..BASELINE
    });
}

#[test]
fn a_fifth_of_requests_stalling_is_caught_within_200_requests() {
    assert_caught_within_200_requests(Revision {
        stalls: 0.2,
        ..BASELINE
    });
}

#[test]
fn four_times_the_latency_is_caught_within_200_requests() {
    assert_caught_within_200_requests(Revision {
        median_ms: 240.0,
        ..BASELINE
    });
}

#[test]
#[ignore = "prints the table of docs/analysis.md"]
#[expect(clippy::disallowed_macros, reason = "it prints a table for the docs")]
fn table() {
    const RUNS: u64 = 500;
    let errors = [0.02, 0.03, 0.05, 0.1, 0.2, 1.0].map(|errors| {
        (
            format!("{}% errors", errors * 100.0),
            Revision { errors, ..BASELINE },
        )
    });
    let slow = [1.5, 2.0, 3.0, 4.0].map(|times| {
        (
            format!("{times} times as slow"),
            Revision {
                median_ms: BASELINE.median_ms * times,
                ..BASELINE
            },
        )
    });
    let stalls = [0.1, 0.2].map(|stalls| {
        (
            format!("{}% stall", stalls * 100.0),
            Revision { stalls, ..BASELINE },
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
            .failures(candidate, BASELINE, RUNS);
            let within =
                |limit| failures.partition_point(|at| *at <= limit) as f64 * 100.0 / RUNS as f64;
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
    let rollbacks = rollbacks_of_identical(BASELINE, 1000, 1000);
    println!("Identical revisions were rolled back in {rollbacks} of 1,000 rollouts.");
    assert!(rollbacks <= 10);
}
