//! Hosts that neither converge on a release nor fail it, and would hold it up for ever.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use cutover_core::state::status::Phase;
use humantime::format_duration;

use super::{Member, Record};

pub const DEFAULT_PATIENCE: Duration = Duration::from_secs(300);

/// Since when each has been seen stalled. It goes by one clock, as the hosts' clocks may differ.
#[derive(Default)]
pub struct Stalls(BTreeMap<String, Instant>);

impl Stalls {
    /// Takes in the hosts that should run `release` now. Gives those that have been stalled for
    /// `patience` without a break, each with words that follow its name.
    pub fn overdue<'a>(
        &mut self,
        release: &Record,
        hosts: impl Iterator<Item = (&'a String, &'a Member)>,
        patience: Duration,
        now: Instant,
    ) -> BTreeMap<String, String> {
        let (earlier, mut overdue) = (std::mem::take(&mut self.0), BTreeMap::new());
        let time = format_duration(patience);
        for (name, member) in hosts.filter(|(_, member)| member.is_live) {
            let stall = match member.report.phase {
                _ if !member.runs(release) => format!("has not taken it in {time}"),
                Phase::Degraded => {
                    format!("has been degraded for {time}: {}", member.report.message)
                }
                _ => continue,
            };
            let since = earlier.get(name).copied().unwrap_or(now);
            self.0.insert(name.clone(), since);
            if now.duration_since(since) >= patience {
                overdue.insert(name.clone(), stall);
            }
        }
        overdue
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
