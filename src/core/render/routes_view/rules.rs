//! From rules to routes.

use std::collections::BTreeSet;

use super::{
    Doors, HostView, doors,
    route::{HeaderTest, HopView, PassageView, Rewrite, RouteView},
};
use crate::{
    manifest::{
        FAILURE_CODE, Match, NO_RESULT, PathMatch, TIMEOUT, UNAVAILABLE, path_literal,
        regex_literal,
    },
    render::{ACME_CLUSTER, IDEMPOTENT, relay_cluster},
    xds::{
        Forward, GatewayListener, Handling, InternalForward, InternalRoute, ListenerKey,
        PipelineRoute, ResultRule, Rule, RuleAction, TableId,
    },
};

const ATTEMPT_HEADER: &str = "x-envoy-attempt-count";
const DICE_HEADERS: [&str; 2] = ["x-cutover-dice-0", "x-cutover-dice-1"];
/// What a request carries from a gateway to its relay.
const RELAY_HEADERS: [&str; 5] = [
    "x-cutover-to",
    "x-cutover-peer",
    "x-cutover-client",
    "x-cutover-via",
    ATTEMPT_HEADER,
];
/// What Envoy holds of a body unless told to hold more.
const DEFAULT_BUFFER: u64 = 1 << 20;

/// The rules of one gate, with the doors to which they can lead.
pub struct Rules<'a> {
    pub table: TableId,
    pub doors: Doors<'a>,
}

impl Rules<'_> {
    pub fn site(&self, gate: &ListenerKey, site: &GatewayListener) -> Vec<HostView> {
        let (mut entries, mut hosts) = (Vec::new(), Vec::new());
        let programs: BTreeSet<_> = site.filter_chains().collect();
        for (index, rule) in site.rules.iter().enumerate() {
            let exits = format!("exits|{}|{index}", gate.host_prefix());
            let others = |passage: &PipelineRoute| {
                programs
                    .iter()
                    .copied()
                    .filter(|id| !passage.programs.contains(id))
                    .cloned()
                    .collect()
            };
            let unneeded: Vec<_> = rule.passage().map(others).unwrap_or_default();
            let routes = self.entry(rule, &exits).into_iter();
            entries.extend(routes.map(|route| RouteView {
                unneeded: unneeded.clone(),
                ..route
            }));
            hosts.extend(
                rule.passage()
                    .map(|passage| self.exits(rule, passage, exits)),
            );
        }
        hosts.extend(
            site.internal_routes
                .iter()
                .map(|(key, relay)| self.relay(key, relay)),
        );
        hosts.insert(0, HostView::catch_all(gate, entries));
        hosts
    }

    /// The routes that a request meets first. `exits` names the virtual host for after its pipelines.
    pub fn entry(&self, rule: &Rule, exits: &str) -> Vec<RouteView> {
        let Match {
            hosts,
            path,
            headers,
        } = &rule.matches;
        let base = RouteView {
            path: path.into(),
            headers: host_test(hosts)
                .into_iter()
                .chain(HeaderTest::all_of(headers))
                .collect(),
            body_limit: rule.max_body,
            ..common(rule)
        };
        match &rule.handling {
            Handling::Direct(ending) => self.ending(&base, ending),
            Handling::Piped(passage) => {
                let (start, onward) = (passage.start.clone(), passage.onward.clone());
                let view = PassageView {
                    start,
                    onward,
                    exits: exits.to_owned(),
                    stopped: passage.stopped.clone(),
                };
                vec![RouteView {
                    passage: Some(view),
                    ..stopped(base, passage)
                }]
            }
        }
    }

    fn exits(&self, rule: &Rule, passage: &PipelineRoute, name: String) -> HostView {
        let routes = passage.exits.iter().flat_map(|exit| {
            let base = RouteView {
                label: Some(exit.label.clone()),
                outcome: exit.outcome.clone(),
                ..common(rule)
            };
            self.ending(&base, &exit.ending)
        });
        let counts_attempts = passage
            .exits
            .iter()
            .any(|exit| matches!(exit.ending, RuleAction::Hop(_)));
        HostView {
            counts_attempts,
            ..HostView::named(
                name,
                routes.chain([stopped(common(rule), passage)]).collect(),
            )
        }
    }

    fn relay(&self, key: &str, relay: &InternalRoute) -> HostView {
        let routes = relay
            .attempts
            .iter()
            .enumerate()
            .rev()
            .flat_map(|(attempt, forward)| {
                let later =
                    (attempt > 0).then(|| HeaderTest::new(ATTEMPT_HEADER, "exact", attempt + 1));
                self.forward(
                    &RouteView {
                        headers: Vec::from_iter(later),
                        ..RouteView::default()
                    },
                    forward,
                    attempt,
                )
            });
        HostView {
            private_headers: &RELAY_HEADERS,
            ..HostView::named(format!("relay|{key}"), routes.collect())
        }
    }

    fn ending(&self, base: &RouteView, ending: &RuleAction) -> Vec<RouteView> {
        let hop = |cluster, relay, again_on| RouteView {
            hop: Some(HopView {
                cluster,
                relay,
                again_on,
            }),
            ..base.clone()
        };
        match ending {
            RuleAction::Forward(forward) => self.forward(base, forward, 0),
            RuleAction::Answer(response) => vec![RouteView {
                fixed: Some(response.into()),
                ..base.clone()
            }],
            RuleAction::Redirect(redirect) => {
                vec![RouteView {
                    redirect: Some(redirect.clone()),
                    ..base.clone()
                }]
            }
            RuleAction::Challenge => vec![hop(ACME_CLUSTER.to_owned(), None, Vec::new())],
            RuleAction::Hop(InternalForward {
                relay,
                again_on,
                resend,
            }) => {
                let relayed =
                    |again_on| hop(relay_cluster(self.table), Some(relay.clone()), again_on);
                let mut routes = vec![relayed(again_on.clone())];
                if !resend && !again_on.is_empty() {
                    routes.iter_mut().for_each(|route| {
                        route.headers.push(HeaderTest::new(
                            ":method",
                            "regex",
                            IDEMPOTENT.join("|"),
                        ))
                    });
                    routes.push(relayed(Vec::new()));
                }
                routes
            }
        }
    }

    fn forward(&self, base: &RouteView, forward: &Forward, attempt: usize) -> Vec<RouteView> {
        let mut base = base.clone();
        if let Some(verdict) = &forward.verdict {
            base.outcome = Some(outcome(verdict));
            base.private_headers = &DICE_HEADERS;
            let answers = verdict.answers.iter();
            base.replacements = answers
                .map(|(on, (then, answer))| (on.clone(), then.clone(), answer.into()))
                .collect();
        }
        let routes = forward.choices.iter().flat_map(|choice| {
            let mut base = base.clone();
            let dice = DICE_HEADERS
                .get(attempt)
                .zip(choice.dice)
                .map(|(name, range)| HeaderTest::range(name, range));
            base.headers
                .extend(HeaderTest::all_of(&choice.headers).chain(dice));
            doors::routes(
                &base,
                &choice.service,
                self.doors.get(&choice.service).copied(),
                forward,
                self.table,
            )
        });
        routes.collect()
    }
}

/// What all routes of a rule have.
fn common(rule: &Rule) -> RouteView {
    let rewrite = rule.rewrite.clone().map(|substitution| {
        let regex = match &rule.matches.path {
            // With `/api` rewritten to `/`, `/api/x` is to become `/x`.
            PathMatch::Under(top) => format!("^{}/?", path_literal(top)),
            PathMatch::Prefix(prefix) if prefix.ends_with('/') && !substitution.ends_with('/') => {
                return Rewrite {
                    regex: format!("^{}", path_literal(prefix)),
                    substitution: substitution + "/",
                };
            }
            PathMatch::Prefix(prefix) => format!("^{}", path_literal(prefix)),
            PathMatch::Exact(path) => format!("^{}$", path_literal(path)),
            PathMatch::Regex(pattern) => format!("^(?:{})$", pattern.expression()),
        };
        Rewrite {
            regex,
            substitution,
        }
    });
    RouteView {
        rewrite,
        buffer: rule.max_body.filter(|limit| *limit > DEFAULT_BUFFER),
        ..RouteView::default()
    }
}

/// What a request gets if its pipelines lead it to no exit.
fn stopped(base: RouteView, passage: &PipelineRoute) -> RouteView {
    RouteView {
        fails: true,
        outcome: Some(passage.stopped.clone()),
        ..base
    }
}

fn host_test(hosts: &[String]) -> Option<HeaderTest> {
    let one = |host: &String| match host.strip_prefix('*') {
        Some(suffix) => format!(".+{}", regex_literal(suffix)),
        None => regex_literal(host),
    };
    let pattern = format!(
        r"(?i)(?:{})\.?(:[0-9]*)?",
        hosts.iter().map(one).collect::<Vec<_>>().join("|")
    );
    (!hosts.is_empty()).then(|| HeaderTest::new(":authority", "regex", pattern))
}

/// An answer of Envoy's own has its details by the time that a route adds headers, and a service's has not.
fn outcome(
    ResultRule {
        step,
        failure_codes,
        ..
    }: &ResultRule,
) -> String {
    let range =
        |(first, last): &(u16, u16)| format!("response.code >= {first} && response.code <= {last}");
    let is_failure = failure_codes
        .iter()
        .map(range)
        .collect::<Vec<_>>()
        .join(" || ");
    let is_own = "has(response.code_details) && response.code_details != 'via_upstream'";
    let own = format!("response.code_details.endsWith('_timeout') ? '{TIMEOUT}' : '{UNAVAILABLE}'");
    format!("{step}:%CEL({is_own} ? ({own}) : {is_failure} ? '{FAILURE_CODE}' : '{NO_RESULT}')%")
}
