//! When the next wave may open, and when a release has failed. All of it is pure.

use std::collections::{BTreeMap, BTreeSet};

use cutover_core::{manifest::Outline, state::status::Phase};

use super::{
    HostReports, Member, Stage,
    head::{Pace, Rolling},
    shorten,
    waves::Tickets,
};

pub struct Evidence<'a> {
    /// Of the release, as is the outline.
    pub id: &'a str,
    pub outline: &'a Outline,
    pub tickets: &'a Tickets,
    pub census: &'a HostReports,
    /// Until then, a silent host may only be slow to return after an outage, and is waited for.
    pub trusts_silence: bool,
    /// The hosts that have been stalled for too long, and how.
    pub overdue: BTreeMap<String, String>,
}

/// The stage that the release should move to, if any.
pub fn judge(rolling: &Rolling, evidence: &Evidence<'_>) -> Option<Stage> {
    let Evidence {
        id,
        tickets,
        census,
        trusts_silence,
        overdue,
        ..
    } = evidence;
    let failed = |reason: String| {
        Some(Stage::Failed {
            reason: shorten(&reason),
        })
    };
    let (mut is_complete, mut provers, mut skipped) = (true, Vec::new(), Vec::new());
    for name in tickets
        .keys()
        .filter(|name| rolling.is_open_to(name, tickets))
    {
        let member = census.hosts.get(name);
        let taken = member
            .map(|member| &member.report)
            .filter(|report| report.release_id.as_deref() == Some(*id));
        // It was taken out on purpose.
        let is_drained = member.is_some_and(|member| member.report.drained);
        match (member.is_some_and(|member| member.is_live), taken) {
            (_, Some(report)) if report.phase == Phase::Failed => {
                return failed(format!("{name}: {}", report.message));
            }
            (true, Some(report)) if report.phase == Phase::Converged => provers.push(name),
            (true, _) => match overdue.get(name) {
                Some(_) if is_drained => skipped.push(name),
                Some(stall) => return failed(format!("{name} {stall}")),
                None => is_complete = false,
            },
            (false, Some(_)) if is_drained => skipped.push(name),
            (false, _) if !trusts_silence => is_complete = false,
            (false, Some(_)) => return failed(format!("{name} went silent after taking it")),
            (false, None) => skipped.push(name),
        }
    }
    if !is_complete || rolling.pace == Pace::Paused {
        return None;
    }
    let called = substitutes(rolling, evidence, &provers, &skipped);
    if !called.is_empty() {
        let mut rolling = rolling.clone();
        let wave = rolling.wave;
        rolling
            .substitutes
            .extend(called.into_iter().map(|name| (name.clone(), wave)));
        return Some(Stage::Rolling(rolling));
    }
    if provers.is_empty() {
        return failed("no host was left to try it".to_owned());
    }
    Some(rolling.next_wave())
}

/// A wave whose hosts were skipped has proved nothing. So each role that is left with no host that
/// has converged gives its next host in line, rather than a whole wave.
fn substitutes<'a>(
    rolling: &Rolling,
    evidence: &Evidence<'a>,
    provers: &[&String],
    skipped: &[&String],
) -> Vec<&'a String> {
    let &Evidence {
        outline,
        tickets,
        census,
        ..
    } = evidence;
    let role = |name: &str| Some(outline.host_key(&census.hosts.get(name)?.facts(name)).0);
    let mut untried: BTreeSet<_> = skipped.iter().filter_map(|name| role(name)).collect();
    for proven in provers.iter().filter_map(|name| role(name)) {
        untried.remove(&proven);
    }
    let is_fit = |member: &Member| member.is_live && !member.report.drained;
    let mut line: Vec<_> = (tickets.keys())
        .filter(|name| {
            !rolling.is_open_to(name, tickets) && census.hosts.get(*name).is_some_and(is_fit)
        })
        .collect();
    line.sort_by_key(|name| tickets.get(*name));
    line.retain(|name| role(name).is_some_and(|role| untried.remove(&role)));
    line
}
