//! Which requests on a port go where.
//!
//! A [`Rule`] names services and never their revisions. What a service does with a request is its
//! [`ServiceRoute`](super::Door), so a release changes no rule, and a rule follows every release.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use serde::{Deserialize, Serialize};

use super::{FilterChainId, Label, Listener};
use crate::{
    base::{ServiceName, Timestamp, Weight},
    manifest::{Fields, Match, ObjectName, Redirect, Response, Retry},
};

/// One port of a gateway.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GatewayListener {
    pub gateway: ObjectName,
    pub listener: Listener,
    pub rules: Vec<Rule>,
    #[serde(rename = "relays")]
    pub internal_routes: BTreeMap<InternalRouteKey, InternalRoute>,
}

impl GatewayListener {
    pub fn filter_chains(&self) -> impl Iterator<Item = &FilterChainId> {
        self.rules
            .iter()
            .filter_map(Rule::passage)
            .flat_map(|passage| &passage.programs)
    }

    /// The services that a new request or connection can reach.
    pub fn services(&self) -> BTreeSet<&ServiceName> {
        let endings = self.rules.iter().flat_map(Rule::endings);
        let direct = endings.filter_map(|ending| {
            if let RuleAction::Forward(to) = ending {
                Some(&**to)
            } else {
                None
            }
        });
        let relayed = self
            .internal_routes
            .values()
            .filter(|relay| relay.retired.is_none())
            .flat_map(|relay| &relay.attempts);
        direct
            .chain(relayed)
            .flat_map(Forward::services)
            .chain(self.listener.tcp_service())
            .collect()
    }

    /// Those, and the ones that a request from before the last edits may yet reach.
    pub fn reachable_services(&self) -> BTreeSet<&ServiceName> {
        let relayed = self
            .internal_routes
            .values()
            .flat_map(|relay| &relay.attempts)
            .flat_map(Forward::services);
        relayed.chain(self.services()).collect()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Rule {
    pub matches: Match,
    pub rewrite: Option<String>,
    pub max_body: Option<u64>,
    pub handling: Handling,
}

impl Rule {
    pub fn new(matches: Match, ending: RuleAction) -> Self {
        Self {
            matches,
            rewrite: None,
            max_body: None,
            handling: Handling::Direct(ending),
        }
    }

    pub fn passage(&self) -> Option<&PipelineRoute> {
        match &self.handling {
            Handling::Piped(passage) => Some(passage),
            Handling::Direct(_) => None,
        }
    }

    fn endings(&self) -> Vec<&RuleAction> {
        match &self.handling {
            Handling::Direct(ending) => vec![ending],
            Handling::Piped(passage) => passage.exits.iter().map(|exit| &exit.ending).collect(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Handling {
    Direct(RuleAction),
    Piped(PipelineRoute),
}

/// A rule's way through pipelines. A request that reaches none of the exits gets 500.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PipelineRoute {
    pub programs: Vec<FilterChainId>,
    pub start: Label,
    /// Where the gateway's `before` leaves a request that it has not answered.
    pub onward: Label,
    pub exits: Vec<TerminalRoute>,
    /// For a request that a step has answered by itself, or has failed on.
    pub stopped: Outcome,
}

/// How a pipeline ended, for the access log: `PIPELINE/STEP:RESULT`.
pub type Outcome = String;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TerminalRoute {
    pub label: Label,
    /// Unless it depends on a service's answer.
    pub outcome: Option<Outcome>,
    pub ending: RuleAction,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum RuleAction {
    Forward(Box<Forward>),
    Hop(InternalForward),
    Answer(Response),
    Redirect(Redirect),
    /// To the controller, which knows the answers to ACME's challenges.
    Challenge,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Forward {
    /// The first that matches takes the request, and the last matches all.
    pub choices: Vec<Choice>,
    pub mirror: Option<(InternalRouteKey, Weight)>,
    /// These two replace the service's own.
    pub timeout: Option<Duration>,
    pub retry: Option<Retry>,
    pub verdict: Option<ResultRule>,
}

impl Forward {
    pub fn to(service: &ServiceName) -> Self {
        let choice = Choice {
            service: service.clone(),
            headers: Fields::new(),
            dice: None,
        };
        Self {
            choices: vec![choice],
            mirror: None,
            timeout: None,
            retry: None,
            verdict: None,
        }
    }

    fn services(&self) -> impl Iterator<Item = &ServiceName> {
        self.choices.iter().map(|choice| &choice.service)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Choice {
    pub service: ServiceName,
    pub headers: Fields,
    /// The throws, of 0 to 9999, that it takes; the second is the first that it does not.
    pub dice: Option<(u32, u32)>,
}

/// How a service's answer becomes the result of a `proxy` step.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ResultRule {
    /// `PIPELINE/STEP`.
    pub step: String,
    pub failure_codes: BTreeSet<(u16, u16)>,
    /// The outcomes that jump to a `respond`, with its own outcome and answer.
    pub answers: BTreeMap<Outcome, (Outcome, Response)>,
}

pub type InternalRouteKey = String;

/// A second pass through Envoy, by way of a private listener.
///
/// A filter can name only a cluster, which would not follow a release, and a route cannot retry
/// at another route. Both can name a relay, behind which a service has its ordinary routes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct InternalRoute {
    /// One or two.
    pub attempts: Vec<Forward>,
    /// Since when no rule leads here. A request that one had taken by then may still come.
    pub retired: Option<Timestamp>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct InternalForward {
    pub relay: InternalRouteKey,
    /// The outcomes of the first attempt that lead to the second.
    pub again_on: Vec<Outcome>,
    /// Even for a request that is not idempotent.
    pub resend: bool,
}
