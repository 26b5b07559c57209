//! A reference interpreter of pipelines, written from the manual. The test compares a real Envoy
//! with it on random pipelines and requests.

use std::collections::{BTreeMap, BTreeSet};

use super::backend::Backend;
use super::model::{
    self, Action, BEARER, By, Call, Clause, Credentials, GOOD_LOGIN, GOOD_ORIGIN, GOOD_TOKEN, Step,
};
use super::{access_log, gateway, pipeline};
use cutover_test_support::*;

#[derive(Debug, PartialEq)]
struct Observed {
    status: u16,
    /// `None` if Envoy writes the body, in which case it is not compared.
    body: Option<String>,
    stamp: String,
    allows_origin: bool,
}

/// What running one step does to the request.
enum Effect {
    Pass,
    /// A result, and the response that ends the pipeline unless the result has a jump.
    Result(&'static str, u16, Option<String>),
    End(&'static str, u16, String),
    Fail,
}

#[derive(Default)]
struct Interpreter {
    /// Requests so far, by pipeline, step and client.
    buckets: BTreeMap<(String, String, Option<String>), u32>,
}

impl Interpreter {
    /// Returns the response, and the outcome that the access log should show.
    fn run(&mut self, pipelines: &[(&str, &[Step])], mut call: Call) -> (Observed, String) {
        let mut observed = Observed {
            status: 0,
            body: None,
            stamp: String::new(),
            allows_origin: false,
        };
        for (name, steps) in pipelines {
            let mut at = 0;
            while let Some(step) = steps.get(at) {
                let (result, status, body) = match self.step(name, step, &mut call, &mut observed) {
                    Effect::Pass => {
                        at += 1;
                        continue;
                    }
                    Effect::Result(result, status, body) => {
                        let target = step
                            .jumps
                            .get(result)
                            .and_then(|to| steps.iter().position(|step| step.name == *to));
                        let is_sent_once = call.method == "POST"
                            && matches!(step.action, Action::Proxy { resend: false, .. });
                        match target.filter(|to| {
                            !(is_sent_once && matches!(steps[*to].action, Action::Proxy { .. }))
                        }) {
                            Some(to) => {
                                at = to;
                                continue;
                            }
                            None => (result, status, body),
                        }
                    }
                    Effect::End(result, status, body) => (result, status, Some(body)),
                    Effect::Fail => {
                        let names: Vec<_> = pipelines.iter().map(|(name, _)| *name).collect();
                        return (
                            Observed {
                                status: 500,
                                ..observed
                            },
                            format!("{}:stopped", names.join("+")),
                        );
                    }
                };
                return (
                    Observed {
                        status,
                        body,
                        ..observed
                    },
                    format!("{name}/{}:{result}", step.name),
                );
            }
        }
        unreachable!("a route's pipeline always answers")
    }

    fn step(
        &mut self,
        pipeline: &str,
        step: &Step,
        call: &mut Call,
        observed: &mut Observed,
    ) -> Effect {
        let sent = call.headers.clone();
        let header = |name: &str| sent.get(name).map_or("", String::as_str);
        let client = header("x-forwarded-for").rsplit(", ").next().unwrap();
        let unless = |passes: bool, result, status| match passes {
            true => Effect::Pass,
            false => Effect::Result(result, status, Some(format!("{result}\n"))),
        };
        match &step.action {
            Action::Validate {
                plans: Some(plans), ..
            } if !plans.contains(&header("x-plan")) => unless(false, "invalid", 400),
            Action::Validate { credentials, .. } => {
                let is_known = credentials.is_none_or(|credentials| match credentials {
                    Credentials::Jwt => {
                        header("authorization").strip_prefix(BEARER) == Some(&GOOD_TOKEN)
                    }
                    Credentials::Basic => header("authorization") == *GOOD_LOGIN,
                });
                unless(is_known, "invalid", 401)
            }
            Action::RateLimit { requests, by } => {
                let key = by.map(|by| {
                    if let By::Address = by {
                        client
                    } else {
                        header("x-plan")
                    }
                    .to_owned()
                });
                let count = self
                    .buckets
                    .entry((pipeline.to_owned(), step.name.clone(), key))
                    .or_default();
                *count += 1;
                unless(*count <= *requests, "rateLimited", 429)
            }
            Action::Access { allow, deny } => {
                let holds = |clause: &Clause| match clause {
                    Clause::Office => client.starts_with("10.1."),
                    Clause::AdminPath => call.path.ends_with("/admin"),
                    Clause::Debugging => call.query.starts_with("?debug"),
                    Clause::GoldInOffice => {
                        client.starts_with("10.1.") && header("x-plan").starts_with("go")
                    }
                };
                unless(
                    !deny.iter().any(holds) && (allow.is_empty() || allow.iter().any(holds)),
                    "blocked",
                    403,
                )
            }
            Action::Authorize => unless(header("x-judge").is_empty(), "denied", 403),
            Action::Cors if header("origin").is_empty() => Effect::Pass,
            Action::Cors => {
                let asked = Some(header("access-control-request-method"))
                    .filter(|asked| call.method == "OPTIONS" && !asked.is_empty());
                let is_allowed = header("origin") == GOOD_ORIGIN && asked != Some("DELETE");
                observed.allows_origin |= is_allowed;
                match asked {
                    Some(_) if is_allowed => Effect::End("preflight", 204, String::new()),
                    _ => unless(is_allowed, "rejected", 403),
                }
            }
            Action::Headers { plan } => {
                call.headers.insert("x-trail", step.name.clone());
                call.headers
                    .extend(plan.map(|plan| ("x-plan", plan.to_owned())));
                // A response passes the steps in reverse order, so the first step's value wins.
                if observed.stamp.is_empty() {
                    observed.stamp.clone_from(&step.name);
                }
                Effect::Pass
            }
            Action::Lua => match header("x-lua") {
                "" => Effect::Pass,
                "left" => unless(false, "left", 402),
                "right" => unless(false, "right", 451),
                _ => Effect::Fail,
            },
            Action::Respond { status } => Effect::End("ok", *status, step.name.clone()),
            Action::Proxy {
                service,
                for_gold,
                only_502_fails,
                ..
            } => {
                let service = for_gold
                    .filter(|_| header("x-plan") == "gold")
                    .unwrap_or(service);
                let body = format!("{service}|{}|{}", header("x-trail"), call.length);
                match (service, header(&format!("x-{service}"))) {
                    ("stuck", _) => Effect::Result("timeout", 504, None),
                    (_, "drop") => Effect::Result("unavailable", 503, None),
                    (_, asked) => match asked.parse().unwrap_or(200) {
                        status @ 500.. if status == 502 || !only_502_fails => {
                            Effect::Result("failureCode", status, Some(body))
                        }
                        status => Effect::End("ok", status, body),
                    },
                }
            }
        }
    }
}

const PIPELINES: usize = 25;
const CALLS: usize = 24;

/// Set `PIPELINE_ROUNDS=100` to try more random pipelines.
#[test]
fn envoy_agrees_with_the_reference_interpreter() {
    let host = Host::without_docker();
    let services: String = ["a", "b", "stuck", "judge"]
        .map(|name| Backend::start(name).service())
        .concat();
    let rounds = std::env::var("PIPELINE_ROUNDS").map_or(4, |rounds| rounds.parse().unwrap());
    let mut outcomes = BTreeMap::new();
    for round in 0..rounds {
        let rng = &mut fastrand::Rng::with_seed(round);
        let before =
            (round % 2 == 1).then(|| (format!("before{round}"), model::pipeline(rng, true)));
        let own: Vec<_> = (0..PIPELINES)
            .map(|index| (format!("p{round}-{index}"), model::pipeline(rng, false)))
            .collect();
        let routes: String = own
            .iter()
            .map(|(name, _)| format!("\n- {{hosts: {name}, pipeline: {name}}}"))
            .collect();
        let before_key = before
            .as_ref()
            .map(|(name, _)| format!("before: {name}\n"))
            .unwrap_or_default();
        let pipelines: String = before
            .iter()
            .chain(&own)
            .map(|(name, steps)| pipeline(name, model::to_manifest(steps)))
            .collect();
        host.write(
            gateway(format!(
                "trustedProxies: 127.0.0.1\n{before_key}routes:{routes}"
            )) + &pipelines
                + &services,
        );
        if round == 0 {
            host.start("--remove-after 0s");
        }
        host.wait().exits(0);

        let mut interpreter = Interpreter::default();
        for own in (0..CALLS).flat_map(|_| &own) {
            let call = model::call(rng, outcomes.len());
            let passed: Vec<_> = before
                .iter()
                .chain([own])
                .map(|(name, steps)| (name.as_str(), steps.as_slice()))
                .collect();
            let (expected, outcome) = interpreter.run(&passed, call.clone());

            let mut request =
                post(&format!("{}{}", call.path, call.query), call.length).host(&own.0);
            request.method = call.method;
            let response =
                host.send(call.headers.iter().fold(request, |request, (name, value)| {
                    request.header(name, value)
                }));
            let observed = Observed {
                status: response.status,
                body: expected.body.as_ref().map(|_| response.body.clone()),
                stamp: response.header("x-stamp").to_owned(),
                allows_origin: response.header("access-control-allow-origin") == GOOD_ORIGIN,
            };
            let steps: Vec<_> = passed
                .iter()
                .map(|(_, steps)| model::to_manifest(steps).to_string())
                .collect();
            assert_eq!(
                observed,
                expected,
                "{response:?}\nshould be {outcome}, for {call:?}\nin {}",
                steps.join("\nand ")
            );
            assert_eq!(response.header("x-cutover-outcome"), "");
            outcomes.insert(call.path, outcome);
        }
    }

    until("every request is in the access log", || {
        access_log(&host).len() >= outcomes.len()
    });
    for line in access_log(&host) {
        assert_eq!(
            line["pipeline"],
            outcomes[line["path"].as_str().unwrap()],
            "{line}"
        );
    }
    let results: BTreeSet<_> = outcomes
        .values()
        .filter_map(|outcome| outcome.split(':').nth(1))
        .collect();
    let all = "blocked denied failureCode invalid left ok preflight rateLimited rejected right stopped timeout unavailable";
    assert_eq!(
        Vec::from_iter(results).join(" "),
        all,
        "the generator should reach every result"
    );
}
