//! A modelled host for the unit tests of the stages.
//!
//! A test brings the host into the situation that it is about, changes what is observed or stored,
//! and then calls one stage and looks at that stage's result and effects.

use std::{collections::BTreeMap, path::Path, sync::Arc, time::Duration};

use super::{
    Desired, Plan,
    effects::{Collected, Effects},
    input::Input,
    plan,
    service::Decided,
    specs,
};
use crate::{
    base::Timestamp,
    dry_run::Forecast,
    manifest::{objects_from, services_from},
    state::{
        observed::{EnvoyProcess, Observed},
        stored::StoredState,
    },
};

const MAX_PASSES: usize = 100;

pub struct TestHost {
    pub desired: Desired,
    /// Has the observed state, the stored state and the time.
    pub model: Forecast,
}

impl TestHost {
    /// A host on which nothing runs, with these manifests in its source.
    pub fn new(manifests: &str) -> Self {
        let mut observed = Observed {
            containers: Some(Arc::default()),
            ..Observed::default()
        };
        observed.envoy.process = EnvoyProcess::Absent;
        let model = Forecast::new(
            observed,
            StoredState::default(),
            &BTreeMap::new(),
            Path::new("/sock"),
            Timestamp(1 << 40),
        );
        let mut host = Self {
            desired: Desired::default(),
            model,
        };
        host.edit(manifests);
        host
    }

    /// A host that has converged on these manifests.
    pub fn converged(manifests: &str) -> Self {
        let mut host = Self::new(manifests);
        let preview = host.model.run(&host.desired);
        assert!(preview.is_converged, "{:#?}", preview.services);
        host
    }

    /// Replaces the source's manifests. No pass runs.
    pub fn edit(&mut self, manifests: &str) {
        let services = services_from(manifests).unwrap_or_else(|problems| panic!("{problems:#?}"));
        self.desired = Desired {
            services: services
                .into_iter()
                .map(|service| (service.name.clone(), Arc::new(service)))
                .collect(),
            objects: objects_from(manifests),
            is_complete: true,
            remove_after: Duration::from_secs(10),
        };
    }

    pub fn advance_time(&mut self, duration: Duration) {
        self.model.now = self.model.now + duration;
    }

    /// The next plan, which is not carried out.
    pub fn plan(&self) -> Plan {
        plan(
            &self.desired,
            &self.model.observed,
            &self.model.stored,
            self.model.now,
        )
    }

    /// Runs passes in which everything succeeds and no time goes by. Stops before it carries out the
    /// first plan that `is_goal` accepts, and returns that plan.
    #[track_caller]
    pub fn run_until(&mut self, is_goal: impl Fn(&Plan) -> bool) -> Plan {
        for _ in 0..MAX_PASSES {
            let plan = self.plan();
            if is_goal(&plan) {
                return plan;
            }
            self.model.execute(&plan);
            self.model.observe();
        }
        panic!("no plan was the goal; the last is {:#?}", self.plan());
    }

    /// Calls `stage` with the input of the next pass. Returns its result and its effects.
    pub fn run_stage<T>(
        &self,
        stage: impl for<'a> FnOnce(&'a Input<'a>, &mut Effects<'a>) -> T,
    ) -> (T, Collected) {
        let input = Input::new(
            &self.desired,
            &self.model.observed,
            &self.model.stored,
            self.model.now,
        );
        let mut effects = Effects::new(&input);
        let result = stage(&input, &mut effects);
        (result, effects.finish())
    }

    /// Decides every service, and calls `stage` with the one named `name`. Returns the result and
    /// the effects of `stage` alone.
    pub fn after_decide<T>(
        &self,
        name: &str,
        stage: impl for<'a> FnOnce(Decided<'a>, &mut Effects<'a>) -> T,
    ) -> (T, Collected) {
        self.run_stage(|input, effects| {
            let mut host = specs::load_host_state(input);
            let services = super::decide_services(input, &mut host, &mut Effects::new(input));
            let service = services
                .into_iter()
                .find(|service| service.name().as_str() == name);
            stage(service.expect("no service has that name"), effects)
        })
    }
}
