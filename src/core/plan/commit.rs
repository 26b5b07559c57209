//! Carries a plan out, in the one order that is safe across a crash.
//!
//! The controller, `cutover plan` and the simulation all call [`commit`]. They differ only in their
//! [`Executor`], so the order that the simulation tests is the order that runs in production.

use super::{Job, Notice, Plan, Step};
use crate::{
    state::{observed::Jobs, stored::Update},
    xds::File,
};

/// The effects that [`commit`] needs: real ones in the controller, and modelled ones elsewhere.
pub trait Executor {
    /// Writes one of Envoy's files. Returns false if it was not written; the next plan will ask again.
    fn write_file(&mut self, file: &File) -> bool;

    /// Adds to the event log. The stored state is still the one that the plan was made from.
    fn record_events(&mut self, notices: &[Notice], steps: &[&Step]);

    /// Applies updates to the stored state. They may reach the disk later.
    fn store(&mut self, updates: &[Update]);

    /// The records of the jobs, which the next plan will observe.
    fn jobs(&mut self) -> &mut Jobs;

    /// Starts a job in the background. If [`Job::needs_saved_state`], it must have no effect until
    /// all earlier updates are on disk.
    fn start_job(&mut self, job: &Job);
}

/// What a commit has done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Committed {
    /// No write of a file failed or was put off.
    pub wrote_all_files: bool,
    /// A file or the stored state has changed, so planning again may give more to do.
    pub has_changed: bool,
}

/// Writes the plan's files in order, stores its updates, and then starts its jobs.
pub fn commit(plan: &Plan, executor: &mut impl Executor) -> Committed {
    let committed = commit_switch(plan, executor);
    executor.jobs().retain_in_use(&plan.jobs_in_use);
    for job in &plan.jobs {
        executor.jobs().begin(job.key());
        executor.start_job(job);
    }
    committed
}

/// The part of [`commit`] that applies to the result of [`plan_switch`](super::plan_switch). That
/// plan covers one service, so it cannot tell which job records are still in use.
pub fn commit_switch(plan: &Plan, executor: &mut impl Executor) -> Committed {
    // A file may refer to what is in the files before it, so the first failure ends the writing.
    let mut written = Vec::new();
    for file in &plan.files {
        if !executor.write_file(file) {
            break;
        }
        written.push(file.id());
    }
    let was_taken = |step: &&Step| step.file.is_none_or(|file| written.contains(&file));
    let steps: Vec<_> = plan.steps.iter().filter(was_taken).collect();
    executor.record_events(&plan.notices, &steps);
    executor.store(&plan.updates);
    Committed {
        wrote_all_files: written.len() == plan.files.len(),
        has_changed: !written.is_empty() || !plan.updates.is_empty(),
    }
}
