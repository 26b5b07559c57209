//! Random pipelines and requests, in a form that shares nothing with the product.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use fastrand::Rng;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

const JWT_SECRET: &str = "the-key-that-signs-tokens";
pub const BEARER: &str = "Bearer ";
pub static GOOD_TOKEN: LazyLock<String> =
    LazyLock::new(|| token(JWT_SECRET, json!({"sub": "ada"})));
pub static GOOD_LOGIN: LazyLock<String> =
    LazyLock::new(|| format!("Basic {}", BASE64_STANDARD.encode("ada:open")));
pub const GOOD_ORIGIN: &str = "https://a.shop.test";

#[derive(Clone, Debug)]
pub struct Step {
    pub name: String,
    pub action: Action,
    /// For each result, the name of the step that it jumps to, or `END`.
    pub jumps: BTreeMap<&'static str, String>,
}

#[derive(Clone, Debug)]
pub enum Action {
    Validate {
        plans: Option<&'static [&'static str]>,
        credentials: Option<Credentials>,
    },
    RateLimit {
        requests: u32,
        by: Option<By>,
    },
    Access {
        allow: Vec<Clause>,
        deny: Vec<Clause>,
    },
    Authorize,
    Cors,
    /// Sets `x-trail` on the request and `x-stamp` on the response to the step's name. May also set `x-plan`.
    Headers {
        plan: Option<&'static str>,
    },
    /// Gives the result that `x-lua` names.
    Lua,
    Respond {
        status: u16,
    },
    Proxy {
        service: &'static str,
        for_gold: Option<&'static str>,
        only_502_fails: bool,
        resend: bool,
    },
}

#[derive(Clone, Copy, Debug)]
pub enum Credentials {
    Jwt,
    Basic,
}

#[derive(Clone, Copy, Debug)]
pub enum By {
    Address,
    Plan,
}

#[derive(Clone, Copy, Debug)]
pub enum Clause {
    Office,
    AdminPath,
    Debugging,
    GoldInOffice,
}

impl Action {
    fn ends_the_pipeline(&self) -> bool {
        matches!(self, Self::Respond { .. } | Self::Proxy { .. })
    }

    fn results(&self) -> &'static [&'static str] {
        match self {
            Self::Validate { .. } => &["invalid"],
            Self::RateLimit { .. } => &["rateLimited"],
            Self::Access { .. } => &["blocked"],
            Self::Authorize => &["denied"],
            Self::Cors => &["rejected"],
            Self::Lua => &["left", "right"],
            Self::Proxy { .. } => &["failureCode", "timeout", "unavailable"],
            Self::Headers { .. } | Self::Respond { .. } => &[],
        }
    }
}

fn pick<T: Clone>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())].clone()
}

fn action(rng: &mut Rng, is_terminal: bool) -> Action {
    use {Clause::*, Credentials::*};
    let clauses = |rng: &mut Rng, least| {
        (0..rng.u8(least..3))
            .map(|_| pick(rng, &[Office, AdminPath, Debugging, GoldInOffice]))
            .collect()
    };
    match if is_terminal {
        rng.u8(9..12)
    } else {
        rng.u8(..9)
    } {
        0 => Action::Validate {
            plans: Some(&["gold", "silver"]),
            credentials: pick(rng, &[None, Some(Jwt)]),
        },
        1 => Action::Validate {
            plans: None,
            credentials: Some(pick(rng, &[Jwt, Basic])),
        },
        2 => Action::RateLimit {
            requests: rng.u32(2..12),
            by: pick(rng, &[None, Some(By::Address), Some(By::Plan)]),
        },
        3 if rng.bool() => Action::Access {
            allow: clauses(rng, 1),
            deny: clauses(rng, 0),
        },
        3 => Action::Access {
            allow: Vec::new(),
            deny: clauses(rng, 1),
        },
        4 => Action::Authorize,
        5 => Action::Cors,
        6 | 7 => Action::Headers {
            plan: pick(rng, &[None, Some("gold"), Some("tin")]),
        },
        8 => Action::Lua,
        9 => Action::Respond {
            status: pick(rng, &[200, 418, 503]),
        },
        _ => {
            let service = pick(rng, &["a", "a", "b", "b", "stuck"]);
            let for_gold = pick(rng, &[None, Some("b")]).filter(|_| service != "stuck");
            Action::Proxy {
                service,
                for_gold,
                only_502_fails: rng.bool(),
                resend: rng.bool(),
            }
        }
    }
}

/// A random pipeline. It is built from the last step to the first, so that the steps which a jump
/// may target already exist.
pub fn pipeline(rng: &mut Rng, falls_through: bool) -> Vec<Step> {
    let mut steps: Vec<Step> = Vec::new();
    let length = if falls_through {
        rng.usize(1..3)
    } else {
        rng.usize(3..9)
    };
    for number in (0..length).rev() {
        let is_terminal = !falls_through && (steps.is_empty() || rng.usize(..length) < number);
        let action = action(rng, is_terminal);
        let is_proxy = |step: &&Step| matches!(step.action, Action::Proxy { .. });
        let leads_to_proxy = |step: &Step| {
            steps
                .iter()
                .filter(is_proxy)
                .any(|to| step.jumps.values().any(|name| *name == to.name))
        };
        let second = steps
            .iter()
            .filter(is_proxy)
            .find(|step| !leads_to_proxy(step));
        let responds = steps
            .iter()
            .filter(|step| matches!(step.action, Action::Respond { .. }));
        let targets: Vec<_> = if is_terminal {
            responds.chain(second).collect()
        } else {
            steps.iter().collect()
        };
        let targets: Vec<_> = targets
            .iter()
            .map(|step| step.name.clone())
            .chain(["END".to_owned()])
            .collect();
        let jumps = action
            .results()
            .iter()
            .filter_map(|result| Some((*result, pick(rng, &targets))).filter(|_| rng.u8(..4) > 0));
        let step = Step {
            name: format!("s{number}"),
            jumps: jumps.collect(),
            action,
        };
        steps.insert(0, step);
    }
    let (mut reached, mut follows) = (BTreeSet::new(), true);
    steps.retain(|step| {
        let is_reached = follows || reached.contains(&step.name);
        follows = is_reached && !step.action.ends_the_pipeline();
        reached.extend(step.jumps.values().filter(|_| is_reached).cloned());
        is_reached
    });
    steps
}

/// The steps as a manifest has them. They are JSON, which is valid YAML.
pub fn to_manifest(steps: &[Step]) -> Value {
    let clause = |clause: &Clause| match clause {
        Clause::Office => json!("10.1.0.0/16"),
        Clause::AdminPath => json!({"path": {"regex": ".*/admin"}}),
        Clause::Debugging => json!({"query": {"debug": {"present": true}}}),
        Clause::GoldInOffice => {
            json!({"from": "10.1.0.0/16", "headers": {"x-plan": {"prefix": "go"}}})
        }
    };
    let step = |Step {
                    name,
                    action,
                    jumps,
                }: &Step| {
        let mut step = match action {
            Action::Validate { plans, credentials } => json!({"validate": {
                "headers": plans.map(|plans| json!({"x-plan": plans})),
                "jwt": matches!(credentials, Some(Credentials::Jwt)).then(|| json!({"secret": JWT_SECRET})),
                "basicAuth": matches!(credentials, Some(Credentials::Basic)).then(|| json!({"users": {"ada": "open", "bob": "shut"}})),
            }}),
            Action::RateLimit { requests, by } => {
                json!({"rateLimit": {"requests": requests, "per": "1000h", "by": by.map(|by| match by {
                    By::Address => json!("address"),
                    By::Plan => json!({"header": "x-plan"}),
                })}})
            }
            Action::Access { allow, deny } => {
                let list = |clauses: &[Clause]| {
                    (!clauses.is_empty()).then(|| Vec::from_iter(clauses.iter().map(clause)))
                };
                json!({"access": {"allow": list(allow), "deny": list(deny)}})
            }
            Action::Authorize => json!({"authorize": {"service": "judge", "timeout": "60s"}}),
            Action::Cors => json!({"cors": {"origins": "https://*.shop.test"}}),
            Action::Headers { plan } => json!({"headers": {
                "request": {"set": {"x-trail": name, "x-plan": plan}}, "response": {"set": {"x-stamp": name}},
            }}),
            Action::Lua => json!({"lua": {"results": {"left": 402, "right": 451}, "source":
                "function envoy_on_request(h) local r = h:headers():get('x-lua'); assert(r ~= 'crash'); return r end"}}),
            Action::Respond { status } => json!({"respond": {"status": status, "body": name}}),
            Action::Proxy {
                service,
                for_gold,
                only_502_fails,
                resend,
            } => json!({"proxy": {
                "service": service, "resend": resend, "timeout": (*service == "stuck").then_some("20ms"),
                "candidates": for_gold.map(|other| json!([{"service": other, "headers": {"x-plan": "gold"}}])),
                "failureCodes": only_502_fails.then_some(502),
            }}),
        };
        step["name"] = json!(name);
        step["jumpIf"] = json!(jumps);
        without_nulls(step)
    };
    steps.iter().map(step).collect()
}

fn without_nulls(value: Value) -> Value {
    let Value::Object(fields) = value else {
        return value;
    };
    Value::Object(
        fields
            .into_iter()
            .filter(|(_, value)| !value.is_null())
            .map(|(key, value)| (key, without_nulls(value)))
            .collect(),
    )
}

#[derive(Clone, Debug)]
pub struct Call {
    pub method: &'static str,
    pub path: String,
    pub query: &'static str,
    pub length: usize,
    pub headers: BTreeMap<&'static str, String>,
}

pub fn call(rng: &mut Rng, number: usize) -> Call {
    let bearer = |token: &str| format!("{BEARER}{token}");
    let (good, forged) = (
        bearer(&GOOD_TOKEN),
        bearer(&token("another key", json!({"sub": "ada"}))),
    );
    let expired = bearer(&token(JWT_SECRET, json!({"sub": "ada", "exp": 1000})));
    let choices: [(_, &[&str]); 12] = [
        ("x-plan", &["", "gold", "gold", "silver", "golden"]),
        (
            "authorization",
            &[
                "",
                &good,
                &good,
                &good,
                &GOOD_LOGIN,
                &GOOD_LOGIN,
                &forged,
                &expired,
                "Basic YWRhOnNodXQ=",
            ],
        ),
        (
            "x-forwarded-for",
            &["10.1.2.3", "10.1.2.3, 192.0.2.9", "192.0.2.9, 10.1.9.9"],
        ),
        (
            "origin",
            &[
                "",
                "",
                GOOD_ORIGIN,
                GOOD_ORIGIN,
                "https://a.shop.test.evil.test",
            ],
        ),
        ("access-control-request-method", &["", "POST", "DELETE"]),
        (
            "x-lua",
            &["", "", "", "", "left", "right", "crash", "undeclared"],
        ),
        ("x-judge", &["", "", "", "", "401", "drop"]),
        ("x-a", &["", "500", "502", "drop"]),
        ("x-b", &["", "", "404", "503", "drop"]),
        // Forged internal headers. None of them may change the outcome.
        ("x-cutover-host", &["", "relay|tracing-1", "exits|0"]),
        ("x-cutover-result", &["", "left"]),
        ("x-envoy-attempt-count", &["", "2"]),
    ];
    let headers = choices
        .into_iter()
        .map(|(name, values)| (name, pick(rng, values).to_owned()));
    let headers = headers.filter(|(_, value)| !value.is_empty()).collect();
    let method = pick(rng, &["GET", "GET", "POST", "PUT", "OPTIONS"]);
    Call {
        method,
        path: format!("/{number}/{}", pick(rng, &["admin", "shop"])),
        query: pick(rng, &["", "?debug=1", "?next=/admin"]),
        length: if method.starts_with('P') {
            pick(rng, &[7, 20_000])
        } else {
            0
        },
        headers,
    }
}

/// Signed with HS256.
pub fn token(secret: &str, claims: Value) -> String {
    let encode = |bytes: &[u8]| BASE64_URL_SAFE_NO_PAD.encode(bytes);
    let signed = format!(
        "{}.{}",
        encode(br#"{"alg":"HS256","typ":"JWT"}"#),
        encode(claims.to_string().as_bytes())
    );
    let pad = |with: u8| {
        Vec::from_iter(
            secret
                .bytes()
                .chain([0; 64])
                .take(64)
                .map(|byte| byte ^ with),
        )
    };
    let inner = Sha256::new()
        .chain_update(pad(0x36))
        .chain_update(&signed)
        .finalize();
    format!(
        "{signed}.{}",
        encode(
            &Sha256::new()
                .chain_update(pad(0x5c))
                .chain_update(inner)
                .finalize()
        )
    )
}
