//! `--wait`. It only looks on: the release goes the same way without it.

use std::time::{Duration, Instant};

use cutover_core::state::status::{Phase, printable};
use tokio::{sync::watch, time::sleep};

use super::Waiting;
use crate::{
    adapters::kv::Seen,
    cli::output,
    fleet::{
        DEFAULT_PATIENCE, Fleet, Head, HostReports, Member, Record, Stage, Stalls, stand_in,
        waves::Tickets,
    },
};

const BETWEEN_LOOKS: Duration = Duration::from_millis(50);
/// A line that differs from the last only in its detail is printed no more often.
const DETAILS_EVERY: Duration = Duration::from_secs(5);

/// Gives the number of live hosts. The error says why the release is not in force.
pub(super) async fn until_in_force(
    fleet: &Fleet,
    release: &Record,
    waiting: &Waiting,
) -> Result<usize, String> {
    let top = fleet.follow_head();
    tokio::select! {
        outcome = follow(fleet, top.clone(), release, waiting.patience.unwrap_or(DEFAULT_PATIENCE)) => outcome,
        // Polled all the time, as it shares the store's login with `follow`, and so may hold its lock.
        () = stand_in(fleet, top.clone()) => Err("the watch of the store has ended".to_owned()),
        () = sleep(waiting.timeout.unwrap_or(Duration::MAX)) => {
            Err(format!("timed out; release {} goes on, and `fleet status` shows it", release.number))
        }
    }
}

async fn follow(
    fleet: &Fleet,
    mut top: watch::Receiver<Seen>,
    release: &Record,
    patience: Duration,
) -> Result<usize, String> {
    let mut stalls = Stalls::default();
    let mut hosts = fleet.follow_hosts();
    let (mut census, mut tickets, mut printed) = (
        HostReports::default(),
        None,
        None::<(String, String, Instant)>,
    );
    loop {
        let (seen, reports) = (
            top.borrow_and_update().clone(),
            hosts.borrow_and_update().clone(),
        );
        if tickets.is_none() {
            tickets = fleet.tickets(release).await.ok();
        }
        let line = match (
            seen.trouble.as_ref().or(reports.trouble.as_ref()),
            &seen.listing,
            &reports.listing,
        ) {
            (Some(trouble), ..) => {
                Some(("waiting for the store".to_owned(), format!(": {trouble}")))
            }
            (None, Some(_), Some(listing)) => {
                census.update(listing);
                let head = Head::from_seen(&seen).map_err(|error| error.to_string())?;
                let head = head.ok_or("the release is gone from the store")?;
                let Some(line) = progress(release, &head, tickets.as_ref(), &census)? else {
                    return Ok(census.live().count());
                };
                // Until then it is for the conductor to give up on a host.
                if matches!(head.latest.stage, Stage::Finished { .. })
                    && let Some((name, stall)) = stalls
                        .overdue(release, census.hosts.iter(), patience, Instant::now())
                        .pop_first()
                {
                    return Err(format!(
                        "release {} is in force, but {name} {stall}",
                        release.number
                    ));
                }
                Some(line)
            }
            _ => None,
        };
        if let Some((summary, detail)) = line {
            let is_repeat = |(old, old_detail, at): &(String, String, Instant)| {
                *old == summary && (*old_detail == detail || at.elapsed() < DETAILS_EVERY)
            };
            if !printed.as_ref().is_some_and(is_repeat) {
                output::note(&printable(&format!("{summary}{detail}")));
                printed = Some((summary, detail, Instant::now()));
            }
        }
        sleep(BETWEEN_LOOKS).await;
        tokio::select! {
            _ = top.changed() => {}
            _ = hosts.changed() => {}
            () = sleep(DETAILS_EVERY) => {}
        }
    }
}

/// A summary and a detail, or `None` once there is nothing left to wait for.
fn progress(
    release: &Record,
    head: &Head,
    tickets: Option<&Tickets>,
    census: &HostReports,
) -> Result<Option<(String, String)>, String> {
    let (number, stage) = (release.number, &head.latest.stage);
    let rolling = match stage {
        _ if head.latest.id != release.id => {
            return Err(format!(
                "{} has published release {} in the meantime",
                head.latest.by, head.latest.number
            ));
        }
        Stage::Rolling(rolling) => Some(rolling),
        Stage::Finished { .. } => None,
        Stage::Failed { .. } | Stage::Superseded => {
            let back = head
                .good()
                .map(|good| format!("\nIts hosts return to release {}.", good.number));
            return Err(format!(
                "release {number} {stage}{}",
                back.unwrap_or_default()
            ));
        }
    };
    let is_due = |name: &String| {
        rolling
            .is_none_or(|rolling| tickets.is_some_and(|tickets| rolling.is_open_to(name, tickets)))
    };
    let due: Vec<_> = census
        .hosts
        .iter()
        .filter(|(name, member)| member.is_live && is_due(name))
        .collect();
    let is_at = |member: &Member, phase| member.runs(release) && member.report.phase == phase;
    if let Some((name, member)) = due
        .iter()
        .find(|(_, member)| rolling.is_none() && is_at(member, Phase::Failed))
    {
        return Err(format!(
            "release {number} {stage}, but has failed on {name}: {}",
            member.report.message
        ));
    }
    let awaited: Vec<_> = due
        .iter()
        .filter(|(_, member)| !is_at(member, Phase::Converged))
        .collect();
    let detail = awaited
        .iter()
        .max_by_key(|(_, member)| member.report.phase)
        .map(|(name, member)| {
            let message = if member.runs(release) {
                member.report.message.lines().next()
            } else {
                Some("has not taken it yet")
            };
            format!("; {name}: {}", message.unwrap_or("starting"))
        });
    let summary = format!(
        "release {number} {stage}: {} of {} converged",
        due.len() - awaited.len(),
        output::count(due.len(), "host")
    );
    Ok((rolling.is_some() || !awaited.is_empty()).then(|| (summary, detail.unwrap_or_default())))
}
