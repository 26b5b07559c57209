//! Situations and results for the unit tests of one service's stages. The service is always `web`.
//!
//! Each revision in these tests has a version of its own, so a test names a revision by its version.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use super::{
    input::ServiceInput,
    release::Release,
    revisions::{Revisions, Run, Runs},
    state::StateParts,
    warming::Warming,
};
pub use crate::plan::testing::{TestHost, seconds};
use crate::{
    base::{InstanceId, RevisionId, Timestamp},
    manifest::Discover,
    plan::{
        Action, Command, Condition, NoticeKind,
        effects::{Collected, Effects, ServiceEffects},
        input::Input,
        specs::{self, ServiceSpec},
        testing::{MAX_PASSES, web},
    },
    state::{
        observed::{ContainerRole, ContainerState, JobKey, ProbeState},
        status::Role,
        stored::ServiceState,
    },
};

pub const ROLLOUT: &str =
    "rollout: {steps: [{weight: 10, hold: 1m}, {weight: 50, hold: 1m}], standby: 5m}";
pub const HOOK: &str = "hooks: {preStart: {command: [migrate], timeout: 1m}}";
pub const START_TIMEOUT: Duration = Duration::from_secs(30);
pub const CRASHED: ContainerState = ContainerState::Exited {
    code: 1,
    out_of_memory: false,
};

/// The manifest of `web`, with a start timeout of [`START_TIMEOUT`] and these further keys.
pub fn web_with(keys: &str) -> String {
    let health = format!("health: {{startTimeout: {}s}}", START_TIMEOUT.as_secs());
    web(&[&health, keys])
}

/// The manifest of `web`, whose only version runs the image `web:<version>`.
pub fn manifest(version: &str, replicas: u32, keys: &str) -> String {
    web_with(&format!(
        "versions: {{{version}: {{image: 'web:{version}', replicas: {replicas}}}}}\n{keys}"
    ))
}

/// One instance of `v1` serves.
pub fn serving(keys: &str) -> TestHost {
    TestHost::converged(&manifest("v1", 1, keys))
}

/// `v1` serves, and the next pass is the first to know the revision of the new default `v2`.
pub fn releasing(replicas: u32, keys: &str) -> TestHost {
    let mut host = TestHost::converged(&manifest("v1", replicas, keys));
    host.edit(&manifest("v2", replicas, keys));
    run_until(&mut host, |next| next.revisions.specs.len() == 2);
    host
}

/// `v2` holds at the first step of [`ROLLOUT`].
pub fn rolling_out() -> TestHost {
    let mut host = releasing(1, ROLLOUT);
    settle(&mut host);
    host
}

/// The rollout of `v2` has just been aborted.
pub fn aborted() -> TestHost {
    let mut host = rolling_out();
    host.run_command(&Command::Abort("web".into())).unwrap();
    host
}

/// `v2` was released, and has just been rolled back to `v1`, which no longer runs.
pub fn pinned(keys: &str) -> TestHost {
    let mut host = releasing(1, keys);
    converge(&mut host);
    let service = "web".into();
    host.run_command(&Command::Rollback { service, to: None })
        .unwrap();
    host
}

pub fn stored(host: &mut TestHost) -> &mut ServiceState {
    let state = host.model.stored.services.get_mut(&"web".into());
    Arc::make_mut(state.unwrap())
}

/// Runs passes until the version has a container, and returns it before it has been probed.
pub fn await_container(host: &mut TestHost, version: &str) -> InstanceId {
    while host.containers_of(version).is_empty() {
        assert!(host.run_pass(), "no container of {version} was started");
    }
    host.instance_of(version)
}

pub fn set_container_state(host: &mut TestHost, id: &InstanceId, state: ContainerState) {
    let model = &mut host.model;
    model.host.containers.get_mut(id).unwrap().state = state;
    model.observed.containers = Some(Arc::new(model.host.listing()));
}

/// The instance has failed every probe so far, with the finding `503`.
pub fn never_pass_probe(host: &mut TestHost, id: &InstanceId) {
    let finding = Some("503".to_owned());
    let probes = Arc::make_mut(&mut host.model.observed.probes);
    probes.insert(id.clone(), ProbeState::Starting { finding });
}

/// Runs passes for as long as they change anything. No time goes by.
#[track_caller]
pub fn settle(host: &mut TestHost) {
    assert!(
        (0..MAX_PASSES).any(|_| !host.run_pass()),
        "the host did not settle"
    );
}

/// Carries out one pass, in which no instance begins to pass its probe.
pub fn step_without_probes(host: &mut TestHost) {
    let probes = host.model.observed.probes.clone();
    host.run_pass();
    host.model.observed.probes = probes;
}

/// Carries out one pass. If that only waits, moves the clock to its deadline.
fn step_or_wait(host: &mut TestHost) {
    if !host.run_pass() {
        host.model.now = host.plan().wake_at.unwrap_or(host.model.now);
    }
}

/// Stops before the first pass whose outcome `is_goal` accepts, and returns that outcome.
#[track_caller]
pub fn run_until(host: &mut TestHost, is_goal: impl Fn(&Outcome) -> bool) -> Outcome {
    for _ in 0..MAX_PASSES {
        let next = next_pass(host);
        if is_goal(&next) {
            return next;
        }
        step_or_wait(host);
    }
    panic!("no pass was the goal: {:#?}", next_pass(host).effects);
}

/// Runs passes until the host has converged, and returns the outcome of each.
#[track_caller]
pub fn converge(host: &mut TestHost) -> Vec<Outcome> {
    let mut passes = Vec::new();
    for _ in 0..MAX_PASSES {
        passes.push(next_pass(host));
        if host.plan().is_converged() {
            host.run_pass();
            return passes;
        }
        step_or_wait(host);
    }
    panic!("the host did not converge: {:#?}", next_pass(host).effects);
}

/// The effects of a stage, without their messages.
#[derive(Debug, Default, PartialEq)]
pub struct Emitted {
    pub conditions: Vec<Condition>,
    pub jobs: Vec<JobKey>,
    pub notices: Vec<NoticeKind>,
    pub actions: Vec<Action>,
    pub lookups: BTreeSet<Discover>,
    pub wake_at: Option<Timestamp>,
}

impl From<Collected> for Emitted {
    fn from(collected: Collected) -> Self {
        Self {
            jobs: collected.job_keys(),
            notices: collected.notice_kinds(),
            actions: collected.step_actions(),
            conditions: collected
                .service_conditions
                .into_values()
                .flatten()
                .collect(),
            lookups: collected.plan.lookups,
            wake_at: collected.plan.wake_at,
        }
    }
}

fn select_web<'a>(input: &'a Input<'a>) -> ServiceSpec {
    let host = specs::load_host_state(input);
    let effects = &mut Effects::new(input);
    specs::select_service(input, &host, &"web".into(), &BTreeMap::new(), effects)
}

/// Calls `stage` on the stored state. Returns its result, the state that it leaves, and its effects.
pub fn run_on_stored<T>(
    host: &TestHost,
    stage: impl FnOnce(&ServiceInput<'_>, &mut StateParts, &mut ServiceEffects<'_, '_>) -> T,
) -> (T, StateParts, Emitted) {
    let ((result, state), collected) = host.run_stage(|input, effects| {
        let input = ServiceInput::new(input, select_web(input));
        let mut state = StateParts::load(input.stored);
        let result = stage(
            &input,
            &mut state,
            &mut effects.for_service(&input.spec.name),
        );
        (result, state)
    });
    (result, state, collected.into())
}

/// The results and the effects of [`decide`](super::decide).
pub struct Outcome {
    pub revisions: Revisions,
    pub runs: Runs,
    pub warming: Warming,
    pub release: Release,
    pub kept: Vec<InstanceId>,
    pub stopping: Vec<InstanceId>,
    pub awaits_lookup: bool,
    pub effects: Emitted,
}

/// What the next pass decides. It is not carried out.
pub fn next_pass(host: &TestHost) -> Outcome {
    let (outcome, collected) = host.run_stage(|input, effects| {
        let decided = super::decide(input, select_web(input), effects);
        Outcome {
            revisions: decided.revisions,
            runs: decided.runs,
            warming: decided.warming,
            release: decided.release,
            kept: decided.kept.into_iter().collect(),
            stopping: decided.stopping.into_iter().collect(),
            awaits_lookup: decided.awaits_lookup,
            effects: Emitted::default(),
        }
    });
    Outcome {
        effects: collected.into(),
        ..outcome
    }
}

/// The one revision of `version`.
#[track_caller]
pub fn revision_of(revisions: &Revisions, version: &str) -> RevisionId {
    let mut ids = Vec::from_iter(revisions.specs.keys());
    ids.retain(|id| revisions.specs[*id].version.as_str() == version);
    assert_eq!(ids.len(), 1, "the revisions of {version}");
    ids[0].clone()
}

impl Outcome {
    pub fn id(&self, version: &str) -> RevisionId {
        revision_of(&self.revisions, version)
    }

    pub fn run(&self, version: &str) -> &Run {
        self.runs.get(&self.id(version))
    }

    fn version(&self, id: &RevisionId) -> &str {
        self.revisions.specs[id].version.as_str()
    }

    pub fn versions(&self, ids: &[RevisionId]) -> Vec<&str> {
        ids.iter().map(|id| self.version(id)).collect()
    }

    /// The replicas and the role of each revision that should run.
    pub fn targets(&self) -> Vec<(&str, u32, Role)> {
        let targets = self.release.targets.iter();
        targets
            .map(|(id, target)| (self.version(id), target.replicas, target.role))
            .collect()
    }

    /// The percentage of the default's traffic of each revision that gets any, by version.
    pub fn split(&self) -> Vec<(&str, u32)> {
        let mut split = Vec::new();
        for (id, weight) in &self.release.default_split {
            if weight.hundredths() > 0 {
                split.push((self.version(id), weight.hundredths() / 100));
            }
        }
        split.sort_unstable();
        split
    }

    /// The containers that the pass starts.
    pub fn starts(&self) -> Vec<(&str, ContainerRole)> {
        let starts = self.effects.jobs.iter().filter_map(|job| match job {
            JobKey::Start(_, id, role) => Some((self.version(id), *role)),
            _ => None,
        });
        starts.collect()
    }
}

pub fn slot(slot: u32) -> ContainerRole {
    ContainerRole::Instance { slot }
}
