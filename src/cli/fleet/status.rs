//! `cutover fleet status` and `cutover fleet history`.

use std::collections::BTreeMap;

use cutover_core::state::status::{Phase, columns, printable, word};
use serde::Serialize;
use serde_json::json;

use super::{Target, open};
use crate::{
    cli::{Exit, Outcome, output},
    fleet::{Report, Stage, waves::Tickets},
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Host<'a> {
    name: &'a str,
    silent: bool,
    /// The release that it should be running.
    expected: Option<u64>,
    wrong_release: bool,
    wave: Option<u32>,
    reported_at: &'a str,
    #[serde(flatten)]
    report: &'a Report,
}

pub async fn status(target: &Target) -> Outcome {
    let fleet = open(&target.url)?;
    let (head, census) = (fleet.state().await?, fleet.host_reports().await?);
    let tickets = match &head {
        Some(head) => fleet.tickets(&head.latest).await?,
        None => Tickets::new(),
    };
    let hosts = census.hosts.iter().map(|(name, member)| {
        let wave = head
            .as_ref()
            .and_then(|head| head.latest.wave_of(name, tickets.get(name).copied()));
        let expected = head.as_ref().and_then(|head| head.assigned(wave));
        Host {
            name,
            silent: !member.is_live,
            expected: expected.map(|record| record.number),
            wrong_release: expected.is_some_and(|record| !member.runs(record)),
            wave,
            reported_at: &member.reported_at,
            report: &member.report,
        }
    });
    let hosts: Vec<_> = hosts.collect();
    let (latest, good) = (
        head.as_ref().map(|head| &head.latest),
        head.as_ref().and_then(|head| head.good()),
    );
    if target.format.json {
        let converged = latest.is_some_and(|latest| matches!(latest.stage, Stage::Finished { .. }))
            && hosts.iter().all(|host| {
                host.silent || (!host.wrong_release && host.report.phase == Phase::Converged)
            });
        let good = good.map(|record| record.number);
        output::json(
            &json!({ "converged": converged, "release": latest, "good": good, "hosts": hosts }),
        )?;
        return Ok(Exit::AsDesired);
    }
    let mut text = match latest {
        Some(latest) => format!("Release {} {}.\n", latest.number, latest.stage),
        None => "Nothing has been published.\n".to_owned(),
    };
    text.extend(
        good.filter(|_| good != latest)
            .map(|good| format!("The last good release is {}.\n", good.number)),
    );
    text += &match hosts.is_empty() {
        true => "No host has reported.\n".to_owned(),
        false => format!(
            "\n{}",
            table(
                ["HOST", "RELEASE", "WAVE", "PHASE", "TRAFFIC", "NOTE"],
                hosts.iter().map(row)
            )
        ),
    };
    output::text(&printable(&text))?;
    Ok(Exit::AsDesired)
}

fn row(host: &Host<'_>) -> [String; 6] {
    let or_dash = |text: Option<String>| {
        text.filter(|text| !text.is_empty())
            .unwrap_or_else(|| "-".to_owned())
    };
    let traffic = host.report.traffic.iter().map(|(service, shares)| {
        let shares = shares
            .iter()
            .map(|(version, share)| format!("{version} {}", share.0));
        format!("{service}: {}", shares.collect::<Vec<_>>().join(", "))
    });
    let notes = [
        host.silent
            .then(|| format!("last report at {}", seconds(host.reported_at))),
        host.expected
            .filter(|_| host.wrong_release)
            .map(|number| format!("should be on release {number}")),
        host.report.drained.then(|| "drained".to_owned()),
        host.report
            .message
            .lines()
            .next()
            .filter(|_| !host.silent)
            .map(str::to_owned),
    ];
    [
        host.name.to_owned(),
        or_dash(host.report.release.map(|number| number.to_string())),
        or_dash(host.wave.map(|wave| wave.to_string())),
        if host.silent {
            "SILENT".to_owned()
        } else {
            word(host.report.phase)
        },
        or_dash(Some(traffic.collect::<Vec<_>>().join("; "))),
        notes.into_iter().flatten().collect::<Vec<_>>().join("; "),
    ]
}

pub async fn history(target: &Target) -> Outcome {
    let history = open(&target.url)?.history().await?;
    if target.format.json {
        output::json(&json!({ "releases": history }))?;
        return Ok(Exit::AsDesired);
    }
    if history.is_empty() {
        output::line("Nothing has been published.")?;
        return Ok(Exit::AsDesired);
    }
    let rows = history.iter().map(|record| {
        let (outcome, reason) = match &record.stage {
            Stage::Rolling(_) => ("rolling", ""),
            Stage::Finished { .. } => ("finished", ""),
            Stage::Failed { reason } => ("failed", &**reason),
            Stage::Superseded => ("superseded", ""),
        };
        let what = [&*record.message, &record.changes, reason]
            .into_iter()
            .filter_map(|text| text.lines().next());
        let what = what.collect::<Vec<_>>().join("; ");
        [
            record.number.to_string(),
            seconds(&record.at),
            record.by.clone(),
            outcome.to_owned(),
            what,
        ]
    });
    output::text(&table(["RELEASE", "WHEN", "WHO", "OUTCOME", "WHAT"], rows))?;
    Ok(Exit::AsDesired)
}

pub fn waves_in_words(tickets: &Tickets) -> String {
    const NAMED: usize = 5;
    let mut waves: BTreeMap<_, Vec<_>> = BTreeMap::new();
    tickets
        .iter()
        .for_each(|(name, wave)| waves.entry(wave).or_default().push(name.as_str()));
    let lines = waves
        .iter()
        .map(|(wave, names)| match names.split_at_checked(NAMED) {
            Some((named, others @ [_, ..])) => {
                format!(
                    "  wave {wave}: {} and {} more\n",
                    named.join(", "),
                    others.len()
                )
            }
            _ => format!("  wave {wave}: {}\n", names.join(", ")),
        });
    if tickets.is_empty() {
        "It changes no live host, so it has no waves.\n".to_owned()
    } else {
        lines.collect()
    }
}

/// An RFC 3339 time without its fraction.
fn seconds(time: &str) -> String {
    time.split_once('.')
        .map_or_else(|| time.to_owned(), |(whole, _)| format!("{whole}Z"))
}

fn table<const N: usize>(headings: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let rows = rows.map(|row| row.map(|cell| printable(&cell.replace('\n', " "))));
    let rows: Vec<_> = [headings.map(str::to_owned)]
        .into_iter()
        .chain(rows)
        .collect();
    columns(&rows, |_, _| anstyle::Style::new())
}
