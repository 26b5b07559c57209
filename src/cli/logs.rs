//! `cutover logs`.

use std::{collections::BTreeSet, sync::Arc};

use anstyle::AnsiColor;
use cutover_core::{
    base::ServiceName,
    state::{
        layout::Layout,
        observed::{ContainerState, ObservedContainer},
        status::printable,
        stored::{Crash, ServiceState},
    },
};
use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::sync::Notify;

use super::{Exit, Outcome, args::Logs, output, require_history};
use crate::adapters::{
    docker::{self, Engine, Inventory, LogStream},
    os::system,
    store,
};

/// A longer line is printed in parts, so that memory stays bounded.
const LONGEST_LINE: usize = 1 << 20;

pub async fn logs(layout: &Layout, args: &Logs) -> Outcome {
    require_history(layout)?;
    let engine = Engine::new(layout);
    let is_wanted = |seen: &&ObservedContainer| {
        let identity = &seen.identity;
        identity.service.as_str() == args.service
            && args
                .version
                .as_ref()
                .is_none_or(|version| identity.version.as_str() == version)
            && seen.state != ContainerState::Created
    };
    let containers = engine.list().await?;
    let mut wanted: Vec<_> = containers.iter().filter(is_wanted).collect();
    let memory = store::load(layout)?
        .state
        .services
        .remove(&ServiceName::from(args.service.as_str()));
    let losses = memory
        .as_deref()
        .map(|memory| losses(memory, args))
        .unwrap_or_default();
    if wanted.is_empty() && losses.is_empty() {
        anyhow::ensure!(memory.is_some(), "there is no service {}", args.service);
        let version = args
            .version
            .as_ref()
            .map(|version| format!(" of version {version}"))
            .unwrap_or_default();
        anyhow::ensure!(args.follow, "{} has no container{version}", args.service);
    }
    if !args.follow {
        wanted.sort_by_key(|seen| seen.since);
        for &seen in &wanted {
            if let Err(error) = print_log(&engine, seen.clone(), args, args.tail).await {
                // In a crash loop, containers are removed while their logs are read.
                let runs = |now: &ObservedContainer| {
                    now.id == seen.id && now.state == ContainerState::Running
                };
                if !error.is::<docker::Error>() || engine.list().await?.iter().any(runs) {
                    return Err(error);
                }
                tracing::warn!("{error:#}");
            }
        }
    }
    losses.iter().for_each(|loss| output::note(loss));
    if !args.follow {
        return Ok(Exit::AsDesired);
    }

    let wake = Arc::new(Notify::new());
    let inventory = Inventory::watch(engine.clone(), wake.clone());
    let mut followed: BTreeSet<_> = wanted.iter().map(|seen| seen.id.clone()).collect();
    let mut streams: FuturesUnordered<_> = wanted
        .into_iter()
        .map(|seen| print_log(&engine, seen.clone(), args, args.tail))
        .collect();
    loop {
        tokio::select! {
            Some(ended) = streams.next() => ended?,
            () = wake.notified() => {
                let containers = inventory.snapshot().containers.unwrap_or_default();
                let new = containers.iter().filter(is_wanted).filter(|seen| followed.insert(seen.id.clone()));
                streams.extend(new.map(|seen| print_log(&engine, seen.clone(), args, None)));
            }
        }
    }
}

/// The latest instance that each revision has lost. Its container is removed, and its log with it.
fn losses(memory: &ServiceState, args: &Logs) -> Vec<String> {
    let revisions = (memory.revisions.values()).filter(|revision| {
        args.version
            .as_ref()
            .is_none_or(|version| revision.version.as_str() == version)
    });
    revisions
        .filter_map(|revision| Some((&revision.version, revision.run.crash.as_ref()?)))
        .map(
            |(
                version,
                Crash {
                    instance,
                    at,
                    description: account,
                    ..
                },
            )| {
                printable(&format!(
                    "At {}, {instance} of {version} {account}",
                    system::rfc3339(*at)
                ))
            },
        )
        .collect()
}

async fn print_log(
    engine: &Engine,
    seen: ObservedContainer,
    args: &Logs,
    tail: Option<u32>,
) -> anyhow::Result<()> {
    let mut chunks = engine.logs(&seen.id, args.follow, tail);
    let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
    while let Some(chunk) = chunks.next().await {
        let chunk = match chunk {
            // One container that goes must not end the others' logs.
            Err(error) if args.follow => {
                tracing::warn!("{}", crate::adapters::os::errors::causes(&error));
                break;
            }
            chunk => chunk?,
        };
        let pending = if chunk.stream == LogStream::Stdout {
            &mut stdout
        } else {
            &mut stderr
        };
        for part in chunk.bytes.split_inclusive(|byte| *byte == b'\n') {
            pending.extend_from_slice(part);
            if part.ends_with(b"\n") || pending.len() > LONGEST_LINE {
                print_line(&seen, chunk.stream, &std::mem::take(pending), args)?;
            }
        }
    }
    let unfinished = [(LogStream::Stdout, stdout), (LogStream::Stderr, stderr)];
    unfinished
        .iter()
        .filter(|(_, line)| !line.is_empty())
        .try_for_each(|(stream, line)| print_line(&seen, *stream, line, args))
}

fn print_line(
    seen: &ObservedContainer,
    stream: LogStream,
    line: &[u8],
    args: &Logs,
) -> anyhow::Result<()> {
    let (line, version) = (String::from_utf8_lossy(line), &seen.identity.version);
    let line = line.trim_end_matches(['\r', '\n']);
    if args.format.json {
        let stream = if stream == LogStream::Stdout {
            "stdout"
        } else {
            "stderr"
        };
        return output::json_line(
            &serde_json::json!({ "version": version, "instance": seen.id, "stream": stream, "line": line }),
        );
    }
    let (cyan, cells) = (
        AnsiColor::Cyan.on_default(),
        line.split('\t').map(printable).collect::<Vec<_>>(),
    );
    output::line(&format!(
        "{cyan}{} {} |{cyan:#} {}",
        printable(version.as_str()),
        seen.id,
        cells.join("\t")
    ))
}
