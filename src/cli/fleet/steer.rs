//! `cutover fleet promote`, `abort`, `pause` and `resume`.

use std::collections::BTreeMap;

use cutover_core::state::status::{Phase, printable};
use serde_json::json;

use super::{Target, open, require_head};
use crate::{
    cli::{Exit, Outcome, output},
    fleet::{Fleet, Head, HostReports, Instruction, Record, Stage},
};

pub async fn instruct(target: &Target, instruction: Instruction) -> Outcome {
    let fleet = open(&target.url)?;
    conclude(
        target,
        &fleet
            .steer(&require_head(&fleet).await?, &instruction)
            .await?,
        "",
    )
}

/// Goes by the host that is furthest behind, so that no step is approved unseen.
pub async fn promote(target: &Target) -> Outcome {
    let fleet = open(&target.url)?;
    let (head, census) = (require_head(&fleet).await?, fleet.host_reports().await?);
    let mut steps = BTreeMap::new();
    for (_, member) in census
        .live()
        .filter(|(_, member)| member.runs(&head.latest))
    {
        for (service, step) in &member.report.steps {
            steps
                .entry(service.clone())
                .and_modify(|lowest: &mut usize| *lowest = *step.min(lowest))
                .or_insert(*step);
        }
    }
    if steps.is_empty() {
        require_trial(&fleet, &head.latest, &census).await?;
    }
    let words: String = steps
        .iter()
        .map(|(service, step)| format!("Promoted {service} past step {step}. "))
        .collect();
    conclude(
        target,
        &fleet.steer(&head, &Instruction::Promote(steps)).await?,
        &words,
    )
}

/// A `promote` that is meant for a rollout may come before the rollout has begun. It must not then
/// open a wave for a release that no host has run.
async fn require_trial(fleet: &Fleet, latest: &Record, census: &HostReports) -> anyhow::Result<()> {
    let Stage::Rolling(rolling) = &latest.stage else {
        return Ok(());
    };
    let (tickets, mut starting) = (fleet.tickets(latest).await?, None);
    for (host, member) in census
        .live()
        .filter(|(host, _)| rolling.is_open_to(&host.name, &tickets))
    {
        match member.runs(latest).then_some(member.report.phase) {
            Some(Phase::Converged) => return Ok(()),
            Some(Phase::Progressing) | None => starting = Some(host.name),
            Some(_) => {}
        }
    }
    let Some(name) = starting else { return Ok(()) };
    anyhow::bail!(
        "{name} is still starting release {}, so there is nothing to promote yet; --full puts it in force untried",
        latest.number
    )
}

fn conclude(target: &Target, Head { latest, .. }: &Head, preface: &str) -> Outcome {
    let message = format!("{preface}Release {} {}.", latest.number, latest.stage);
    if target.format.json {
        output::json(&json!({ "message": message, "release": latest }))?;
    } else {
        output::line(&printable(&message))?;
    }
    Ok(Exit::AsDesired)
}
