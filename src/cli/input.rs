//! Reading the manifests once.

use std::{
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Context;
use cutover_core::{
    manifest::{HostFacts, Outline, Service},
    plan::Desired,
    yaml::Problem,
};
use serde_json::json;

use super::{args::Format, output};
use crate::{
    adapters::kv::StoreUrl,
    controller::Manifests,
    fleet::{Fleet, FleetSnapshot, FleetWatch},
};

const WRITER_PATIENCE: Duration = Duration::from_secs(10);

/// `None` for a source that is a path.
pub fn store_url(source: &Path) -> anyhow::Result<Option<StoreUrl>> {
    StoreUrl::of_source(source)
        .transpose()
        .map_err(anyhow::Error::msg)
}

/// The release for the host of this name, or with none, the latest.
pub async fn fetch(url: &StoreUrl, host: Option<&str>) -> anyhow::Result<FleetSnapshot> {
    FleetSnapshot::fetch(&Fleet::new(url)?, host)
        .await
        .with_context(|| format!("cannot get a release from {url}"))
}

/// Manifests for a command that reads them once.
pub async fn open(
    source: &Path,
    stands_at: Option<&Path>,
    host: HostFacts,
    remove_after: Duration,
) -> anyhow::Result<Manifests> {
    let mut manifests = Manifests::new(source, stands_at, remove_after);
    if let Some(url) = store_url(source)? {
        manifests.feed_from(FleetWatch::fixed(
            fetch(&url, (!host.is_sample()).then_some(&host.name)).await?,
        ));
        if host.is_sample() {
            manifests.skip_named_files();
        }
    }
    manifests.read_as(host);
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
    let mut hosts = vec![manifests.source().host().clone()];
    if manifests.is_partial() && manifests.source().host().is_sample() {
        hosts = Outline::of(&manifests.source().texts()).samples();
    }
    let mut all = Desired::default();
    for host in hosts {
        manifests.read_as(host);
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

pub fn refuse_stdin(source: &Path) -> anyhow::Result<()> {
    anyhow::ensure!(
        source != Path::new("-"),
        "only `validate` and `render` read standard input; give -f a file or a directory"
    );
    Ok(())
}
