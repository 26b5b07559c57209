//! Reading the manifests once.

use std::{
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use clap::builder::{PathBufValueParser, TypedValueParser};
use cutover_core::{
    manifest::{HostFacts, Outline, Service},
    plan::Desired,
    yaml::Problem,
};
use serde_json::json;

use super::{args::Format, output};
use crate::controller::{Manifests, Source};

const WRITER_PATIENCE: Duration = Duration::from_secs(10);

/// Parses the value of `-f`. A flag that uses it should also have `ValueHint::AnyPath`, so that
/// shells complete paths for it.
pub fn source_parser() -> impl TypedValueParser<Value = Source> {
    PathBufValueParser::new().map(Source::parse)
}

/// Opens the source for a command that reads it only once. See [`Manifests::new`] for the arguments.
pub async fn open(
    source: &Source,
    stands_at: Option<&Path>,
    host: HostFacts,
    remove_after: Duration,
) -> anyhow::Result<Manifests> {
    let mut manifests = Manifests::new(source.clone(), stands_at, remove_after);
    manifests.set_host(host);
    manifests.fetch().await?;
    Ok(manifests)
}

/// Says whether all were accepted, and reports those that were not.
pub async fn accept(
    manifests: &mut Manifests,
    in_force: &[Arc<Service>],
    format: &Format,
) -> anyhow::Result<bool> {
    read_whole(manifests, in_force).await?;
    if !manifests.problems().is_empty() {
        report(manifests.problems(), format)?;
    }
    Ok(manifests.problems().is_empty())
}

/// For a sample host, reads them once for each value of `nodes`, so that no document goes unchecked.
/// Gives all that they define, if all were accepted.
pub async fn accept_every_role(
    manifests: &mut Manifests,
    format: &Format,
) -> anyhow::Result<Option<Desired>> {
    read_whole(manifests, &[]).await?;
    let mut hosts = vec![manifests.host().clone()];
    if manifests.is_partial() && manifests.host().is_sample() {
        hosts = Outline::of(&manifests.texts()).samples();
    }
    let mut all = Desired::default();
    for host in hosts {
        manifests.set_host(host);
        if !accept(manifests, &[], format).await? {
            return Ok(None);
        }
        all.services.extend(manifests.desired().services.clone());
        all.objects.extend(manifests.desired().objects.clone());
    }
    Ok(Some(all))
}

async fn read_whole(manifests: &mut Manifests, in_force: &[Arc<Service>]) -> anyhow::Result<()> {
    let deadline = Instant::now() + WRITER_PATIENCE;
    manifests.read(in_force);
    while let Some(file) = manifests.being_written().first() {
        anyhow::ensure!(
            Instant::now() < deadline,
            "{file} is still open for writing by another process"
        );
        tokio::time::sleep(Duration::from_millis(20)).await;
        manifests.read(in_force);
    }
    Ok(())
}

pub fn report(problems: &[Problem], format: &Format) -> anyhow::Result<()> {
    if format.json {
        return output::json(&json!({ "valid": false, "errors": problems }));
    }
    problems.iter().for_each(output::problem);
    output::note(&format!(
        "Rejected, with {}.",
        output::count(problems.len(), "error")
    ));
    Ok(())
}

pub fn refuse_stdin(source: &Source) -> anyhow::Result<()> {
    anyhow::ensure!(
        !source.is_stdin(),
        "only `validate` and `render` read standard input; give -f a file or a directory"
    );
    Ok(())
}
