//! `cutover publish` and `cutover fleet rollback`.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use anyhow::Context;
use clap::{Args, ValueHint};
use cutover_core::{
    manifest::{Outline, Texts},
    state::status::printable,
};
use serde_json::json;
use similar::TextDiff;

use super::{Target, Waiting, open, require_head, secrets, status::waves_in_words, wait, whoami};
use crate::{
    adapters::source::Reader,
    cli::{Exit, Outcome, args::Format, input, output},
    controller::{Manifests, Source},
    fleet::{Fleet, Head, HostReports, Proposal, Publication, Record, Stage, waves::Waves},
};

#[derive(Args)]
pub struct Publish {
    /// A manifest, or a directory of *.yaml and *.yml
    #[arg(short, long, value_name = "PATH", default_value = "desired.yaml", value_parser = input::source_parser(), value_hint = ValueHint::AnyPath)]
    file: Source,
    /// etcd://HOST:PORT/PREFIX or consul://HOST:PORT/PREFIX
    #[arg(long, value_name = "URL")]
    to: String,
    /// How many of each role's hosts have the release after each wave, as in 1,25%,100%
    #[arg(long, value_name = "WAVES", default_value = "100%")]
    waves: Waves,
    /// Show the difference from the current release and the waves, and store nothing
    #[arg(long)]
    dry_run: bool,
    /// A note for the history
    #[arg(short, long, value_name = "TEXT")]
    message: Option<String>,
    #[command(flatten)]
    waiting: Waiting,
    #[command(flatten)]
    format: Format,
}

#[derive(Args)]
pub struct Rollback {
    /// A number from `fleet history` [default: the last good release before the latest]
    release: Option<u64>,
    /// Go in waves, and turn back on failure [default: every host at once, skipping rollout steps]
    #[arg(long, value_name = "WAVES")]
    waves: Option<Waves>,
    #[command(flatten)]
    waiting: Waiting,
    #[command(flatten)]
    target: Target,
}

pub async fn publish(args: &Publish) -> Outcome {
    input::refuse_stdin(&args.file)?;
    if let Some(fleet) = args.file.as_fleet() {
        fleet.url()?;
    }
    let path = args
        .file
        .as_path()
        .context("-f names the manifests, and --to the store")?;
    let fleet = open(&args.to)?;
    let mut manifests = Manifests::new(args.file.clone(), None, Duration::ZERO);
    manifests.skip_named_files();
    if input::accept_every_role(&mut manifests, &args.format)
        .await?
        .is_none()
    {
        return Ok(Exit::Refused);
    }
    let (texts, waves) = (Arc::new(manifests.texts()), Some(args.waves.clone()));
    let (patience, message) = (
        args.waiting.patience,
        args.message.clone().unwrap_or_default(),
    );
    let proposal = Proposal {
        texts,
        waves,
        patience,
        restores: None,
        by: whoami(),
        message,
    };
    let folder = if path.is_dir() {
        Some(path)
    } else {
        path.parent()
    };
    let census = fleet.host_reports().await?;
    if !suits_every_host(
        &proposal.texts,
        &folder.unwrap_or(path).display().to_string(),
        &census,
        &args.format,
    )? {
        return Ok(Exit::Refused);
    }
    if args.dry_run {
        return preview(&fleet, &proposal, &census, &args.format).await;
    }
    store(&fleet, &proposal, &census, &args.waiting, &args.format).await
}

pub async fn rollback(args: &Rollback) -> Outcome {
    let (fleet, format) = (open(&args.target.url)?, &args.target.format);
    let (head, history) = (require_head(&fleet).await?, fleet.history().await?);
    let record = match args.release {
        Some(number) => (history.iter().find(|record| record.number == number))
            .with_context(|| format!("release {number} is not in `fleet history`"))?,
        None => previous(&head, &history)?,
    };
    anyhow::ensure!(
        matches!(record.stage, Stage::Finished { .. }) || args.waves.is_some(),
        "release {} never finished, so it is no good release to return to; give --waves to try it again",
        record.number
    );
    let texts = fleet.release(record).await?.texts;
    let census = fleet.host_reports().await?;
    if !suits_every_host(
        &texts,
        &format!("release {}", record.number),
        &census,
        format,
    )? {
        return Ok(Exit::Refused);
    }
    let message = format!("rollback to release {}", record.number);
    let (waves, patience, restores) = (
        args.waves.clone(),
        args.waiting.patience,
        Some(record.number),
    );
    let proposal = Proposal {
        texts,
        waves,
        patience,
        restores,
        by: whoami(),
        message,
    };
    store(&fleet, &proposal, &census, &args.waiting, format).await
}

fn previous<'a>(
    Head { latest, before }: &Head,
    history: &'a [Record],
) -> anyhow::Result<&'a Record> {
    if let (Stage::Failed { .. }, Some(good)) = (&latest.stage, before) {
        anyhow::bail!(
            "release {} has failed, and its hosts return to release {} by themselves; name a release to go further back",
            latest.number,
            good.number
        );
    }
    // Two people may be answering the same incident, and the second would undo what the first did.
    if let Some(restored) = latest.restores {
        anyhow::bail!(
            "release {} is already a rollback, to release {restored}; name a release to go to another",
            latest.number
        );
    }
    let is_good = |record: &&Record| {
        matches!(record.stage, Stage::Finished { .. }) && record.digest != latest.digest
    };
    history
        .iter()
        .find(is_good)
        .context("the history has no earlier good release")
}

/// Reads the very text that will be stored, once for each kind of live host, and reports what the
/// first to reject it would.
fn suits_every_host(
    texts: &Arc<Texts>,
    shown: &str,
    census: &HostReports,
    format: &Format,
) -> anyhow::Result<bool> {
    let (outline, mut checked, mut warnings) =
        (Outline::of(texts), BTreeSet::new(), BTreeSet::new());
    let mut source = Reader::for_texts(texts.clone(), shown.to_owned());
    source.skip_named_files();
    let hosts = outline
        .samples()
        .into_iter()
        .chain(census.live().map(|(host, _)| host));
    for host in hosts.filter(|host| checked.insert((host.is_sample(), outline.host_key(host)))) {
        source.set_host(host.clone());
        let reading = source.read(&[]);
        warnings.extend(secrets::likely(&reading));
        let mut problems = [secrets::certain(&reading), reading.problems].concat();
        if !problems.is_empty() {
            for problem in problems.iter_mut().filter(|_| !host.is_sample()) {
                problem.message = format!("on {}: {}", host.name, problem.message);
            }
            input::report(&problems, format)?;
            return Ok(false);
        }
    }
    warnings
        .iter()
        .for_each(|warning| output::note(&printable(warning)));
    Ok(true)
}

async fn preview(
    fleet: &Fleet,
    proposal: &Proposal,
    census: &HostReports,
    format: &Format,
) -> Outcome {
    let draft = fleet.draft(proposal, census).await?;
    let current = match draft.current() {
        Some(record) => fleet.release(record).await?.texts,
        None => Arc::default(),
    };
    let diff = difference(&current, &proposal.texts);
    if format.json {
        let base = draft.current().map(|record| record.number);
        output::json(
            &json!({ "differs": !diff.is_empty(), "current": base, "diff": diff, "waves": draft.tickets }),
        )?;
    } else if diff.is_empty() {
        output::line("No difference from the current release.")?;
    } else {
        let Record {
            number, changes, ..
        } = &draft.head.latest;
        output::text(&printable(&format!(
            "{diff}\nRelease {number} {changes}.\n{}",
            waves_in_words(&draft.tickets)
        )))?;
    }
    Ok(if diff.is_empty() {
        Exit::AsDesired
    } else {
        Exit::Differs
    })
}

fn difference(old: &Texts, new: &Texts) -> String {
    let names: BTreeSet<_> = old.keys().chain(new.keys()).collect();
    let diff = |name: &String| {
        let [old, new] = [old, new].map(|texts| texts.get(name).map_or("", String::as_str));
        TextDiff::from_lines(old, new)
            .unified_diff()
            .header(&format!("current/{name}"), &format!("new/{name}"))
            .to_string()
    };
    names.into_iter().map(diff).collect()
}

async fn store(
    fleet: &Fleet,
    proposal: &Proposal,
    census: &HostReports,
    waiting: &Waiting,
    format: &Format,
) -> Outcome {
    let (latest, is_new, words) = match fleet.publish(proposal, census).await? {
        Publication::New(Head { latest, .. }, tickets) => {
            let waves = if proposal.waves.is_some() {
                waves_in_words(&tickets)
            } else {
                String::new()
            };
            let again = latest
                .restores
                .map(|number| format!(" It is release {number} again."));
            let again = again.unwrap_or_default();
            let words = format!(
                "Published release {}, which {}.{again}\n{waves}",
                latest.number, latest.changes
            );
            (latest, true, words)
        }
        Publication::Already(Head { latest, .. }) => {
            let words = format!(
                "Nothing to publish: release {} is the same, and {}.\n",
                latest.number, latest.stage
            );
            (latest, false, words)
        }
    };
    if !format.json {
        output::text(&printable(&words))?;
    }
    let (live, failure) = match waiting.wait {
        true => match wait::until_in_force(fleet, &latest, waiting).await {
            Ok(live) => (Some(live), None),
            Err(failure) => (None, Some(failure)),
        },
        false => (None, None),
    };
    if format.json {
        let converged = waiting.wait.then_some(failure.is_none());
        output::json(
            &json!({ "release": latest.number, "published": is_new, "converged": converged, "hosts": live, "message": failure }),
        )?;
    } else if let Some(failure) = &failure {
        output::error(failure);
    } else if live == Some(0) {
        output::line(&format!(
            "No host is live, so release {} runs nowhere yet.",
            latest.number
        ))?;
    } else if waiting.wait {
        output::line(&format!(
            "Every live host has converged on release {}.",
            latest.number
        ))?;
    }
    Ok(if failure.is_some() {
        Exit::Differs
    } else {
        Exit::AsDesired
    })
}
