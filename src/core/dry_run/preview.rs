//! Runs the planner forward from a real observation, as if all goes well.

use std::{collections::BTreeMap, path::Path, sync::Arc, time::Duration};

use super::{envoy::Envoy, host::Host};
use crate::{
    base::{ImageId, Timestamp},
    plan::{
        Command, Desired, Executor, Job, Notice, Plan, Probe, Step, apply_command, commit, plan,
    },
    state::{
        observed::{
            Certificate, CertificateOrder, ContainerRole, ContainerState, DockerHealth,
            EnvoyProcess, Jobs, Observed, ObservedEnvoy, ProbeState,
        },
        status::{Role, ServiceStatus},
        stored::{StoredState, Update},
    },
    xds::{File, KeyPair, Published},
};

/// Time jumps from one deadline to the next this many times, and then in growing strides, so that
/// many services with deadlines of their own do not each cost a pass.
const EXACT_JUMPS: u32 = 100;
const FIRST_STRIDE: Duration = Duration::from_millis(250);
/// What has not happened within a stride of this length never will.
const LONGEST_STRIDE: Duration = Duration::from_secs(366 * 24 * 3600);
/// Only a fault in the planner would use these up.
const MOST_PASSES: usize = 100_000;

#[derive(Debug)]
pub struct Preview {
    pub steps: Vec<Step>,
    /// As it is at the end, like `services`.
    pub published: Published,
    pub services: Vec<ServiceStatus>,
    pub is_converged: bool,
}

/// `images` are the local ones, by reference. New containers are found at `link_dir/<id>`.
pub fn preview(
    desired: &Desired,
    observed: Observed,
    stored: StoredState,
    images: &BTreeMap<String, ImageId>,
    link_dir: &Path,
    now: Timestamp,
) -> Preview {
    Forecast::new(observed, stored, images, link_dir, now).run(desired)
}

/// The first release on an empty host that has every image. The result depends on `desired` alone.
pub fn from_nothing(desired: &Desired, link_dir: &Path) -> Preview {
    let made_up = |reference: &String| (reference.clone(), super::host::made_up_id(reference));
    let images = desired.images().into_iter().map(made_up).collect();
    let envoy = ObservedEnvoy {
        process: EnvoyProcess::Absent,
        ..ObservedEnvoy::default()
    };
    let observed = Observed {
        containers: Some(Arc::default()),
        envoy,
        ..Observed::default()
    };
    preview(
        desired,
        observed,
        StoredState::default(),
        &images,
        link_dir,
        Timestamp(1),
    )
}

pub struct Forecast {
    pub host: Host,
    pub observed: Observed,
    pub stored: StoredState,
    pub now: Timestamp,
}

impl Forecast {
    pub fn new(
        mut observed: Observed,
        stored: StoredState,
        images: &BTreeMap<String, ImageId>,
        link_dir: &Path,
        now: Timestamp,
    ) -> Self {
        observed.jobs = Jobs::default();
        let envoy = Envoy::new(observed.envoy.process, observed.published.clone());
        let containers = observed
            .containers
            .as_deref()
            .map_or(&[][..], Vec::as_slice);
        let host = Host::new(containers, images.clone(), envoy, link_dir);
        Self {
            host,
            observed,
            stored,
            now,
        }
    }

    pub fn run(&mut self, desired: &Desired) -> Preview {
        let (mut steps, mut last) = (Vec::new(), Plan::default());
        let (mut jumps, mut stride) = (0, Duration::ZERO);
        for _ in 0..MOST_PASSES {
            self.observe();
            last = plan(desired, &self.observed, &self.stored, self.now);
            steps.append(&mut last.steps);
            if !last.files.is_empty() && jumps < EXACT_JUMPS {
                stride = Duration::ZERO;
            }
            if self.carry_out(&last) || self.pass_rollout_steps(&last, desired) {
                continue;
            }
            match last
                .wake_at
                .filter(|_| !last.is_converged() && stride < LONGEST_STRIDE)
            {
                Some(wake_at) => self.now = wake_at.max(self.now + stride),
                None => break,
            }
            (jumps, stride) = (jumps + 1, FIRST_STRIDE.max(stride * 2));
        }
        let is_converged = last.is_converged();
        Preview {
            steps,
            published: self.observed.published.clone(),
            services: last.services,
            is_converged,
        }
    }

    /// Hooks succeed, workers come up, Envoy loads what is written, and no request lingers.
    fn observe(&mut self) {
        for seen in self
            .host
            .containers
            .values_mut()
            .filter(|seen| seen.state == ContainerState::Running)
        {
            if seen.identity.role == ContainerRole::PreStart {
                seen.state = ContainerState::Exited {
                    code: 0,
                    out_of_memory: false,
                };
            } else if seen.docker_health == Some(DockerHealth::Starting) {
                seen.docker_health = Some(DockerHealth::Healthy);
            }
        }
        // A Docker that has never answered stays unknown.
        if let Some(containers) = &mut self.observed.containers {
            *containers = Arc::new(self.host.listing());
        }
        self.host.envoy.load_all();
        self.observed.envoy = ObservedEnvoy {
            process: self.host.envoy.process,
            loaded: self.host.envoy.loaded().map(Arc::new),
            in_flight: Some(Arc::default()),
            admin_error: None,
        };
    }

    /// Says whether anything has changed.
    fn carry_out(&mut self, plan: &Plan) -> bool {
        commit(plan, self);
        let answered = self.observed.lookups.len();
        for source in &plan.lookups {
            self.observed
                .lookups
                .entry(source.clone())
                .or_insert_with(|| Host::look_up(source));
        }
        self.certify(&plan.orders) | self.probe(&plan.probes)
            || self.observed.lookups.len() > answered
            || !plan.files.is_empty()
            || !plan.updates.is_empty()
            || !plan.jobs.is_empty()
    }

    /// Every authority issues at once, and for good. Says whether any did.
    fn certify(&mut self, orders: &[CertificateOrder]) -> bool {
        let pair = KeyPair {
            chain: "".into(),
            key: "".into(),
        };
        let before = self.observed.certificates.clone();
        for order in orders {
            let state = Arc::make_mut(&mut self.observed.certificates)
                .entry(order.key())
                .or_default();
            if state
                .certificate
                .as_ref()
                .is_none_or(|certificate| certificate.expires <= self.now)
            {
                state.certificate = Some(Certificate {
                    pair: pair.clone(),
                    expires: Timestamp(u64::MAX),
                });
            }
        }
        before != self.observed.certificates
    }

    /// The end of a standby is no part of a release, however far time jumps for another service.
    fn prolong_standbys(&mut self) {
        const NEVER: Timestamp = Timestamp(u64::MAX);
        for memory in self.stored.services.values_mut() {
            if memory
                .standby
                .as_ref()
                .is_some_and(|standby| standby.until != NEVER)
            {
                Arc::make_mut(memory)
                    .standby
                    .iter_mut()
                    .for_each(|standby| standby.until = NEVER);
            }
        }
    }

    /// Every instance passes, unless it was really failing. Says whether any verdict is new.
    fn probe(&mut self, probes: &[Probe]) -> bool {
        let verdict = |probe: &Probe| match self.observed.probes.get(&probe.instance) {
            Some(ProbeState::Starting { .. }) | None => ProbeState::Ready {
                address: self.host.address(probe),
            },
            Some(known) => known.clone(),
        };
        let conditions = Arc::new(
            probes
                .iter()
                .map(|probe| (probe.instance.clone(), verdict(probe)))
                .collect(),
        );
        std::mem::replace(&mut self.observed.probes, conditions) != self.observed.probes
    }

    /// Promotes each healthy candidate that holds a step, which stands for the hold, the analysis
    /// and the approval, and takes no time. Says whether there was any.
    fn pass_rollout_steps(&mut self, plan: &Plan, desired: &Desired) -> bool {
        let is_holding = |service: &&ServiceStatus| {
            let progress = self
                .stored
                .services
                .get(&service.name)
                .and_then(|memory| memory.rollout.as_ref());
            progress.is_some_and(|progress| progress.hold.is_some())
                && service
                    .revisions
                    .iter()
                    .any(|revision| revision.role == Role::Candidate && revision.ready > 0)
        };
        let promotions = plan
            .services
            .iter()
            .filter(is_holding)
            .filter_map(|service| {
                let command = Command::Promote {
                    service: service.name.clone(),
                    full: false,
                };
                apply_command(&command, &self.stored, &desired.services, self.now).ok()
            });
        let updates: Vec<Update> = promotions.flat_map(|steered| steered.updates).collect();
        updates
            .iter()
            .for_each(|update| self.stored.apply(update.clone()));
        !updates.is_empty()
    }
}

/// Every write and every job succeeds at once.
impl Executor for Forecast {
    fn write_file(&mut self, file: &File) -> bool {
        self.observed.published.record(file.clone());
        self.host.envoy.disk.record(file.clone());
        true
    }

    /// [`Forecast::run`] has already collected the steps.
    fn record_events(&mut self, _: &[Notice], _: &[&Step]) {}

    fn store(&mut self, updates: &[Update]) {
        for update in updates {
            self.stored.apply(update.clone());
        }
        self.prolong_standbys();
    }

    fn jobs(&mut self) -> &mut Jobs {
        &mut self.observed.jobs
    }

    fn start_job(&mut self, job: &Job) {
        let output = self.host.perform(job, self.now);
        self.observed
            .jobs
            .end(job.key(), Ok(output), (self.now, self.now), 0);
        if let Job::Unpause(instance) = job {
            Arc::make_mut(&mut self.observed.probes).remove(instance);
        }
    }
}
