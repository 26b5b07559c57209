//! The verdict on one step of a rollout.

use std::collections::BTreeMap;

use super::{Counts, histogram, sequential};
use crate::manifest::Analysis;

/// With fewer requests than this and no error, a serving revision is taken to fail at most
/// `UNSEEN_ERROR_RATE` of them. Otherwise nothing could be proven of a candidate that has all the traffic.
const FEW_REQUESTS: u64 = 30;
const UNSEEN_ERROR_RATE: f64 = 0.1;

/// Above this error rate, being no worse than the serving revision does not show that a candidate works.
const BROKEN_ERROR_RATE: f64 = 0.5;

/// Keeps a rate that is exactly at its limit from being rounded over it.
const ROUNDING: f64 = 1e-12;

/// What has been seen since the step began.
#[derive(Clone, Debug)]
pub struct Evidence<'a> {
    pub candidate: Counts,
    pub serving: Counts,
    /// Crashes of the candidate's instances.
    pub restarts: u32,
    /// The latest result of each check, by name.
    pub checks: &'a BTreeMap<String, CheckResult>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CheckResult {
    Passed,
    Failed(String),
    Unreachable(String),
}

/// Each holds one sentence, with no capital and no full stop, that gives the numbers or says what is missing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    Pass(String),
    Fail(String),
    TooLittleData(String),
}

/// May be asked as often as one likes: looking does not raise the chance of a false failure.
pub fn judge(analysis: &Analysis, evidence: &Evidence) -> Verdict {
    let findings = [
        crashes(evidence.restarts),
        volume(analysis, &evidence.candidate),
        Some(errors(analysis, &evidence.candidate, &evidence.serving)),
        latency(analysis, &evidence.candidate, &evidence.serving),
    ];
    let checks = analysis
        .checks
        .iter()
        .map(|each| check(&each.name, evidence.checks.get(&each.name)));

    let mut missing = None;
    let mut passed = Vec::new();
    for finding in findings.into_iter().flatten().chain(checks) {
        match finding {
            Verdict::Fail(_) => return finding,
            Verdict::TooLittleData(_) => missing = missing.or(Some(finding)),
            Verdict::Pass(numbers) => passed.push(numbers),
        }
    }
    missing.unwrap_or_else(|| Verdict::Pass(passed.join("; ")))
}

/// These count even where there is no analysis.
pub fn crashes(restarts: u32) -> Option<Verdict> {
    match restarts {
        0 => None,
        1 => Some(Verdict::Fail("the new revision crashed once".into())),
        _ => Some(Verdict::Fail(format!(
            "the new revision crashed {restarts} times"
        ))),
    }
}

fn volume(analysis: &Analysis, candidate: &Counts) -> Option<Verdict> {
    // Latencies arrive later than the counters, and a slow revision must not pass in between.
    let measured = candidate.requests.min(candidate.latency.count());
    let needed = analysis.min_requests;
    (measured < needed).then(|| {
        Verdict::TooLittleData(format!(
            "the new revision has answered {measured} of the {needed} requests needed"
        ))
    })
}

fn errors(analysis: &Analysis, candidate: &Counts, serving: &Counts) -> Verdict {
    let allowed = analysis.max_error_increase;
    let margin = allowed.percent() / 100.0;
    let numbers = match serving.requests {
        0 => format!(
            "the new revision failed {}, and the serving one had no requests",
            failures(candidate)
        ),
        _ => format!(
            "the new revision failed {} against the serving one's {}",
            failures(candidate),
            failures(serving)
        ),
    };

    if candidate.error_rate() > serving.error_rate() + margin + ROUNDING {
        let unseen = serving.requests < FEW_REQUESTS
            && serving.errors == 0
            && candidate.requests >= FEW_REQUESTS;
        let serving_at_most = if unseen { UNSEEN_ERROR_RATE } else { 1.0 };
        let proven = sequential::more_errors(candidate, serving, margin, serving_at_most);
        over_limit(
            proven,
            format!("{numbers}, over the allowed increase of {allowed}"),
        )
    } else if candidate.error_rate() > BROKEN_ERROR_RATE.max(margin) {
        Verdict::TooLittleData(format!(
            "{numbers}, and with both mostly failing nothing shows that it works"
        ))
    } else {
        Verdict::Pass(numbers)
    }
}

fn latency(analysis: &Analysis, candidate: &Counts, serving: &Counts) -> Option<Verdict> {
    let (quantile, ratio) = (analysis.latency_quantile, analysis.max_latency_ratio);
    let name = format!("p{}", rounded(quantile * 100.0, 4));
    let new = candidate.latency.quantile(quantile)?;
    let Some(old) = serving.latency.quantile(quantile) else {
        return Some(Verdict::Pass(format!(
            "its {name} latency is {}, with nothing to compare it to",
            time(new)
        )));
    };

    let floor = histogram::round_up(analysis.latency_floor.as_micros() as f64 / 1000.0);
    let limit = |serving: f64| floor.max(serving * ratio);
    if new <= limit(old) {
        return Some(Verdict::Pass(format!(
            "its {name} latency is {} against {}",
            time(new),
            time(old)
        )));
    }
    Some(over_limit(
        sequential::slower(&candidate.latency, &serving.latency, quantile, limit),
        format!(
            "the new revision's {name} latency is {} in {} requests against the serving one's {} in {}, \
             over both {ratio} times that and the floor of {}",
            time(new),
            candidate.latency.count(),
            time(old),
            serving.latency.count(),
            time(floor),
        ),
    ))
}

fn check(name: &str, result: Option<&CheckResult>) -> Verdict {
    match result {
        Some(CheckResult::Passed) => Verdict::Pass(format!("check {name} passed")),
        Some(CheckResult::Failed(why)) => Verdict::Fail(format!("check {name} failed: {why}")),
        Some(CheckResult::Unreachable(why)) => {
            Verdict::TooLittleData(format!("check {name} has no result: {why}"))
        }
        None => Verdict::TooLittleData(format!("check {name} has no result yet")),
    }
}

fn over_limit(proven: bool, numbers: String) -> Verdict {
    if proven {
        Verdict::Fail(numbers)
    } else {
        Verdict::TooLittleData(format!(
            "{numbers}, but it takes more requests to rule out chance"
        ))
    }
}

fn failures(counts: &Counts) -> String {
    format!(
        "{} of {} requests ({}%)",
        counts.errors,
        counts.requests,
        rounded(counts.error_rate() * 100.0, 2)
    )
}

fn time(millis: f64) -> String {
    if millis < 1000.0 {
        format!("{millis:.0}ms")
    } else {
        format!("{}s", rounded(millis / 1000.0, 1))
    }
}

fn rounded(value: f64, places: i32) -> f64 {
    let scale = 10_f64.powi(places);
    (value * scale).round() / scale
}
