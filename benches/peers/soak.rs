//! Whether anything grows, or any request fails, over many changes under load.

use crate::figures::{descriptors, resident_megabytes};
use crate::harness::{Host, Missing, web};

const RELEASES: usize = 200;
const WEIGHTS_IN_EACH: usize = 5;
/// The releases of months come in minutes here, so an hour must pass sooner too.
const EVICTION_SECONDS: u32 = 5;

pub fn measure() -> Result<(), Missing> {
    let host = Host::new()?;
    let manifest = |release: usize, weight: usize| {
        web(&format!("v{release} v{}", release + 1)).with(format!("canary: {{v{}: {weight}}}", release + 1))
    };
    host.write(manifest(0, 1));
    host.start(host.evicting_every(EVICTION_SECONDS));
    host.wait().exits(0);
    let load = host.load();
    println!("\n{RELEASES} releases and {} changes of weight under load", RELEASES * WEIGHTS_IN_EACH);
    println!("  Envoy looks for idle stats every {EVICTION_SECONDS} s here, and not every hour");
    println!(
        "  releases  controller MB  descriptors  Envoy MB  descriptors  stats  state KB, without logs and events"
    );
    for release in 1..=RELEASES {
        (0..=WEIGHTS_IN_EACH).for_each(|step| host.deploy(manifest(release, 1 + step * 15)));
        if release % 50 == 0 {
            print_use(&host, release);
        }
    }
    let report = load.finish();
    println!(
        "  {} requests, {} failed, {} connections closed",
        report.sent,
        report.failures.len(),
        report.closed
    );
    assert!(report.failures.is_empty() && report.closed == 0, "{report:?}");
    Ok(())
}

fn print_use(host: &Host, releases: usize) {
    let (controller, envoy) = (host.controller_pid(), host.envoy_pid());
    let state = host.shell("du -sk --exclude logs --exclude 'events.*' state | cut -f1").stdout;
    println!(
        "  {releases:>8}  {:>13.1}  {:>11}  {:>8.1}  {:>11}  {:>5}  {:>8}",
        resident_megabytes(controller),
        descriptors(controller),
        resident_megabytes(envoy),
        descriptors(envoy),
        host.envoy_stats(".").len(),
        state.trim(),
    );
}
