//! Tests that stay valid however often they are looked at.
//!
//! Each is a bet against the claim "the candidate is within its limit". A stake of 1 is multiplied, request
//! by request, by a likelihood ratio. While the claim holds no bet gains on average, so by Ville's inequality
//! the stake ever reaches `PROOF` with a chance of at most 1 in `PROOF`.
//!
//! The limit depends on the serving revision's true value, which is unknown. So one bet says that the
//! candidate is worse than a supposed value allows, another that the serving revision is better than that
//! value, and the product of the two has to reach `PROOF` for every value that could be supposed.

use super::{Counts, Histogram, histogram::LONGEST_MS};

const PROOF: f64 = 200.0;

/// A search that has not decided after this many halvings counts as no proof.
const MAX_HALVINGS: u32 = 32;

/// A part of the stake, put on the odds of a bad request being `odds` times off the supposed ones.
/// The parts of each list sum to 1. The part at odds of 1 is held back.
struct Bet {
    odds: f64,
    part: f64,
}

const fn bet(odds: f64, part: f64) -> Bet {
    Bet { odds, part }
}

const ERROR_BETS: &[Bet] = &[
    bet(1.0, 0.1),
    bet(1.1, 0.05),
    bet(1.35, 0.15),
    bet(1.9, 0.25),
    bet(3.5, 0.2),
    bet(8.0, 0.15),
    bet(50.0, 0.1),
];

/// Only the tail says anything about a quantile, so its evidence comes slowly and is put on large gaps.
const LATENCY_BETS: &[Bet] = &[
    bet(1.0, 0.35),
    bet(1.25, 0.06),
    bet(2.0, 0.07),
    bet(5.0, 0.12),
    bet(200.0, 0.4),
];

/// Whether the candidate's error rate is proven to be more than `margin` above the serving one's, given
/// that the latter is at most `serving_at_most`.
pub(super) fn more_errors(
    candidate: &Counts,
    serving: &Counts,
    margin: f64,
    serving_at_most: f64,
) -> bool {
    let sample = |counts: &Counts| Sample {
        total: counts.requests as f64,
        bad: counts.errors.min(counts.requests) as f64,
    };
    let stakes = Stakes {
        candidate: |rate: f64| {
            sample(candidate).log_stake(ERROR_BETS, Side::Above, (rate + margin).min(1.0))
        },
        serving: |rate: f64| sample(serving).log_stake(ERROR_BETS, Side::Below, rate),
    };
    stakes.prove(0.0, serving_at_most, MAX_HALVINGS)
}

/// Whether the candidate's `quantile` is proven to be above the `limit` that follows from the serving
/// one's. `limit` must never fall as its argument rises.
pub(super) fn slower(
    candidate: &Histogram,
    serving: &Histogram,
    quantile: f64,
    limit: impl Fn(f64) -> f64,
) -> bool {
    let stake = |latency: &Histogram, side, millis| {
        let sample = Sample {
            total: latency.count() as f64,
            bad: latency.slower_than(millis),
        };
        sample.log_stake(LATENCY_BETS, side, 1.0 - quantile)
    };
    let stakes = Stakes {
        candidate: |millis| stake(candidate, Side::Above, limit(millis)),
        serving: |millis| stake(serving, Side::Below, millis),
    };
    stakes.prove(0.0, f64::from(LONGEST_MS), MAX_HALVINGS)
}

struct Sample {
    total: f64,
    bad: f64,
}

#[derive(Clone, Copy)]
enum Side {
    Above,
    Below,
}

impl Sample {
    /// The logarithm of the stake after betting that the share of bad requests is to one side of `rate`.
    fn log_stake(&self, bets: &[Bet], side: Side, rate: f64) -> f64 {
        let stakes = bets.iter().map(|bet| {
            let odds = match side {
                Side::Above => bet.odds,
                Side::Below => bet.odds.recip(),
            };
            bet.part.ln() + self.bad * odds.ln() - self.total * (rate * (odds - 1.0)).ln_1p()
        });
        // Adds the stakes without leaving logarithms, where they would overflow.
        stakes.fold(f64::NEG_INFINITY, |sum, stake| {
            sum.max(stake) + (-(sum - stake).abs()).exp().ln_1p()
        })
    }
}

/// The two log stakes, by the value supposed for the serving revision. As that value rises, the
/// candidate's never rises and the serving one's never falls.
struct Stakes<C, S> {
    candidate: C,
    serving: S,
}

impl<C: Fn(f64) -> f64, S: Fn(f64) -> f64> Stakes<C, S> {
    /// Whether the joint stake reaches `PROOF` for every value from `low` to `high`.
    fn prove(&self, low: f64, high: f64, halvings: u32) -> bool {
        if self.least_between(low, high) >= PROOF.ln() {
            return true;
        }
        let middle = low.midpoint(high);
        halvings > 0
            && self.least_between(middle, middle) >= PROOF.ln()
            && self.prove(low, middle, halvings - 1)
            && self.prove(middle, high, halvings - 1)
    }

    fn least_between(&self, low: f64, high: f64) -> f64 {
        (self.candidate)(high) + (self.serving)(low)
    }
}

#[test]
fn each_list_of_bets_stakes_exactly_one() {
    for bets in [ERROR_BETS, LATENCY_BETS] {
        assert!((bets.iter().map(|bet| bet.part).sum::<f64>() - 1.0).abs() < 1e-12);
    }
}
