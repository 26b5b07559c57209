//! The statistical test: is the candidate really over its limit, or was it just unlucky?
//!
//! # The problem
//!
//! The planner asks after every reading. An ordinary significance test allows a small chance of a
//! false alarm each time that it is run, so running it thousands of times makes a false alarm
//! likely. A *sequential* test limits that chance over all the runs together.
//!
//! # One revision, against a known rate
//!
//! Suppose that the limit is an error rate of 1%. Keep a score, the *evidence*, which starts at 1.
//! Pick an alternative, say that the odds of an error are 8 times higher, which is a rate of 7.5%.
//! For each request, multiply the evidence by how much more likely that outcome is under the
//! alternative than under the limit (the *likelihood ratio*). That is 7.5 for an error, and 0.93
//! for a success.
//!
//! If the true rate is 1%, the average factor is exactly 1, and if it is lower the average is less.
//! So the evidence is like a gambler's money in a fair game: the chance of ever turning 1 into 200
//! is at most 1 in 200, however long the game goes on. (This is Ville's inequality.) But if the
//! true rate is near the alternative, the evidence grows exponentially. So the test fails the
//! candidate when the evidence reaches [`EVIDENCE_THRESHOLD`].
//!
//! We do not know how bad a bad candidate will be, so the evidence is a weighted average over
//! several [`Alternative`]s. An average of fair games is still a fair game.
//!
//! # Two revisions
//!
//! The real limit is relative to the serving revision's true rate, of which we also have only a
//! sample. So take any supposed value for that rate, and multiply two scores:
//!
//! - the evidence that the candidate is worse than the limit that follows from this value, and
//! - the evidence that the serving revision is better than this value.
//!
//! The candidate fails only if the product reaches the threshold for *every* value. One of those
//! values is the true one, and there the product is again a fair game, so the guarantee holds.
//!
//! # Latency
//!
//! "The p95 is over 100 ms" means the same as "more than 5% of the requests take over 100 ms". So
//! latency uses the same test, with a slow request in place of an error.

use super::{Counts, Histogram, histogram::MAX_LATENCY_MS};

/// The evidence at which a candidate fails. A candidate that is within its limit reaches it with a
/// chance of at most 1 in this number.
const EVIDENCE_THRESHOLD: f64 = 200.0;

/// How often [`JointEvidence::reaches_threshold`] may halve a range. If it is still undecided then,
/// the candidate is not failed.
const MAX_HALVINGS: u32 = 32;

/// One guess at how far the true rate of bad requests is from the supposed rate.
struct Alternative {
    /// The odds of a bad request, `rate / (1 - rate)`, are this many times the supposed odds. A
    /// ratio of 1 has no evidence either way. It keeps the average from falling below its weight,
    /// so a long run of contrary requests on one revision cannot cancel the evidence from the
    /// other.
    odds_ratio: f64,
    /// Its weight in the average. The weights of a list must sum to 1, so that the evidence starts
    /// at 1.
    weight: f64,
}

const fn alternative(odds_ratio: f64, weight: f64) -> Alternative {
    Alternative { odds_ratio, weight }
}

/// The small ratios detect a slight regression eventually, and the large ones a severe regression
/// quickly.
const ERROR_ALTERNATIVES: &[Alternative] = &[
    alternative(1.0, 0.1),
    alternative(1.1, 0.05),
    alternative(1.35, 0.15),
    alternative(1.9, 0.25),
    alternative(3.5, 0.2),
    alternative(8.0, 0.15),
    alternative(50.0, 0.1),
];

/// Only the few slowest requests say anything about a high quantile, so its evidence grows slowly.
/// More of the weight is therefore on a large ratio.
const LATENCY_ALTERNATIVES: &[Alternative] = &[
    alternative(1.0, 0.35),
    alternative(1.25, 0.06),
    alternative(2.0, 0.07),
    alternative(5.0, 0.12),
    alternative(200.0, 0.4),
];

/// Whether the test shows that the candidate's error rate is more than `margin` above the serving
/// revision's. The serving revision's true rate is assumed to be at most `serving_at_most`. Both
/// are fractions from 0 to 1.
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
    let evidence = JointEvidence {
        candidate: |rate: f64| {
            sample(candidate).log_evidence(
                ERROR_ALTERNATIVES,
                Side::Above,
                (rate + margin).min(1.0),
            )
        },
        serving: |rate: f64| sample(serving).log_evidence(ERROR_ALTERNATIVES, Side::Below, rate),
    };
    evidence.reaches_threshold(0.0, serving_at_most, MAX_HALVINGS)
}

/// Whether the test shows that the candidate's latency at `quantile` is over its limit. `limit`
/// maps the serving revision's latency to the highest that the candidate may have. It must never
/// fall as its argument rises.
pub(super) fn slower(
    candidate: &Histogram,
    serving: &Histogram,
    quantile: f64,
    limit: impl Fn(f64) -> f64,
) -> bool {
    let log_evidence = |latency: &Histogram, side, millis| {
        let sample = Sample {
            total: latency.count() as f64,
            bad: latency.slower_than(millis),
        };
        sample.log_evidence(LATENCY_ALTERNATIVES, side, 1.0 - quantile)
    };
    let evidence = JointEvidence {
        candidate: |millis| log_evidence(candidate, Side::Above, limit(millis)),
        serving: |millis| log_evidence(serving, Side::Below, millis),
    };
    evidence.reaches_threshold(0.0, f64::from(MAX_LATENCY_MS), MAX_HALVINGS)
}

/// The requests of one revision, of which `bad` were errors or were too slow.
struct Sample {
    total: f64,
    bad: f64,
}

/// On which side of the supposed rate the alternatives lie.
#[derive(Clone, Copy)]
enum Side {
    Above,
    Below,
}

impl Sample {
    /// The logarithm of the evidence that the true rate of bad requests is on that `side` of
    /// `rate`.
    fn log_evidence(&self, alternatives: &[Alternative], side: Side, rate: f64) -> f64 {
        let terms = alternatives.iter().map(|alternative| {
            let odds_ratio = match side {
                Side::Above => alternative.odds_ratio,
                Side::Below => alternative.odds_ratio.recip(),
            };
            // The logarithm of `weight * odds_ratio^bad / (1 + rate * (odds_ratio - 1))^total`,
            // which is the weight times the product of every request's likelihood ratio.
            alternative.weight.ln() + self.bad * odds_ratio.ln()
                - self.total * (rate * (odds_ratio - 1.0)).ln_1p()
        });
        // Computes `ln(e^sum + e^term)` without either power, which could overflow.
        terms.fold(f64::NEG_INFINITY, |sum, term| {
            sum.max(term) + (-(sum - term).abs()).exp().ln_1p()
        })
    }
}

/// The logarithm of each revision's evidence, as a function of the value that is supposed for the
/// serving revision. As that value rises, the candidate's evidence never rises, and the serving
/// revision's never falls.
struct JointEvidence<C, S> {
    candidate: C,
    serving: S,
}

impl<C: Fn(f64) -> f64, S: Fn(f64) -> f64> JointEvidence<C, S> {
    /// Whether the product of the two reaches the threshold for every value from `low` to `high`.
    ///
    /// There are infinitely many values, so this bisects. A range passes if its lower bound reaches
    /// the threshold, and fails if its midpoint does not. Otherwise both of its halves must pass.
    fn reaches_threshold(&self, low: f64, high: f64, halvings: u32) -> bool {
        if self.lower_bound(low, high) >= EVIDENCE_THRESHOLD.ln() {
            return true;
        }
        let middle = low.midpoint(high);
        halvings > 0
            && self.lower_bound(middle, middle) >= EVIDENCE_THRESHOLD.ln()
            && self.reaches_threshold(low, middle, halvings - 1)
            && self.reaches_threshold(middle, high, halvings - 1)
    }

    /// A lower bound on the logarithm of the product over a range. It takes each factor at the end
    /// of the range where that factor is smallest.
    fn lower_bound(&self, low: f64, high: f64) -> f64 {
        (self.candidate)(high) + (self.serving)(low)
    }
}

#[test]
fn the_weights_of_each_list_of_alternatives_sum_to_one() {
    for alternatives in [ERROR_ALTERNATIVES, LATENCY_ALTERNATIVES] {
        assert!(
            (alternatives
                .iter()
                .map(|alternative| alternative.weight)
                .sum::<f64>()
                - 1.0)
                .abs()
                < 1e-12
        );
    }
}
