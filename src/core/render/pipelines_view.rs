//! What `pipelines.json.j2` sees.

use serde::Serialize;
use serde_json::{Value, json};

use super::{peers, relay_cluster, scripts, seconds};
use crate::{
    base::Secret,
    manifest::{Edits, LimitBy, Pattern, regex_literal},
    xds::{Filter, LIMITED_HEADER, Next, PipelinesFile, Stage, Test},
};

const HIDDEN: &str = "(hidden)";

#[derive(Serialize)]
pub struct View<'a> {
    serial: String,
    programs: Vec<(&'a str, Vec<StageView<'a>>)>,
}

#[derive(Serialize)]
struct StageView<'a> {
    label: &'a str,
    /// Its `kind` says which other fields it has, as does that of a test.
    filter: Option<Value>,
    branches: Vec<(Value, &'a str)>,
    otherwise: &'a str,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Secrets {
    Written,
    Hidden,
}

pub fn of(file: &PipelinesFile, secrets: Secrets) -> View<'_> {
    let mut programs: Vec<_> = file
        .filter_chains
        .iter()
        .map(|(id, part)| (id.as_str(), &part.content))
        .collect();
    programs.sort_by_key(|(_, program)| !program.is_before);
    let programs = programs.into_iter().map(|(id, program)| {
        (
            id,
            program
                .stages
                .iter()
                .map(|stage| secrets.stage(stage))
                .collect(),
        )
    });
    View {
        serial: file.config_version.0.to_string(),
        programs: programs.collect(),
    }
}

/// In the form of a substitution, which labels pass through unchanged.
fn next(next: &Next) -> &str {
    match next {
        Next::To(label) => label,
        Next::Onward => "%FILTER_STATE(cutover.onward:PLAIN)%",
        Next::Fail => "failed",
    }
}

impl Secrets {
    fn text(self, text: &str) -> &str {
        if self == Self::Hidden { HIDDEN } else { text }
    }

    fn stage(self, stage: &Stage) -> StageView<'_> {
        StageView {
            label: &stage.label,
            filter: stage
                .filter
                .as_ref()
                .map(|filter| self.filter(filter, &stage.label)),
            branches: stage
                .branches
                .iter()
                .map(|(test, to)| (self.test(test), next(to)))
                .collect(),
            otherwise: next(&stage.otherwise),
        }
    }

    fn test(self, test: &Test) -> Value {
        let each = |tests: &[Test]| Vec::from_iter(tests.iter().map(|test| self.test(test)));
        let text = |kind, name: &str, pattern: &Pattern| json!({"kind": kind, "name": name, "regex": self.text(pattern.expression())});
        match test {
            // Envoy wants at least two.
            Test::All(tests) | Test::Any(tests) if let [only] = tests.as_slice() => self.test(only),
            Test::All(tests) => json!({"kind": "all", "tests": each(tests)}),
            Test::Any(tests) => json!({"kind": "any", "tests": each(tests)}),
            Test::Not(test) => json!({"kind": "not", "test": self.test(test)}),
            Test::Header(name, pattern) => text("header", name, pattern),
            Test::Query(name, pattern) => text("query", name, pattern),
            Test::Path(pattern) => text("path", "", pattern),
            Test::Client(ranges) => {
                json!({"kind": "client", "ranges": Vec::from_iter(ranges.iter().flat_map(peers))})
            }
            Test::Said(result) => json!({"kind": "said", "result": result}),
            Test::Verified => json!({"kind": "verified"}),
        }
    }

    fn filter(self, filter: &Filter, label: &str) -> Value {
        let lua = |source: &str| json!({"kind": "lua", "source": source});
        match filter {
            Filter::NotePath => json!({"kind": "note_path"}),
            Filter::ThrowDice => lua(scripts::DICE),
            Filter::Forget(names) => {
                // To CGI and its heirs, `x_user` and `x-user` are one header.
                let spellings = |name: &String| {
                    Vec::from_iter(name.split(['-', '_']).map(regex_literal)).join("[-_]")
                };
                json!({"kind": "forget", "regex": Vec::from_iter(names.iter().map(spellings)).join("|")})
            }
            Filter::Jwt {
                jwks,
                issuer,
                audiences,
                cookie,
                claims,
            } => json!({
                "kind": "jwt", "jwks": self.text(jwks.expose()), "issuer": issuer, "audiences": audiences,
                "cookie": cookie, "claims": Vec::from_iter(claims),
            }),
            Filter::Limit(limit) => json!({
                "kind": "limit", "requests": limit.requests, "per": seconds(limit.per), "mark": LIMITED_HEADER,
                "by_address": limit.by == Some(LimitBy::Address),
                "by_header": if let Some(LimitBy::Header(name)) = &limit.by { Some(name) } else { None },
            }),
            Filter::Ask {
                relay,
                table,
                question,
            } => lua(&scripts::with_settings(
                scripts::AUTHORIZE,
                &[
                    ("label", label),
                    ("cluster", &relay_cluster(*table)),
                    ("relay", relay),
                    ("path", &question.path),
                    ("opa", &question.opa.to_string()),
                    (
                        "timeout_ms",
                        &question
                            .timeout
                            .as_millis()
                            .min(i32::MAX as u128)
                            .to_string(),
                    ),
                    ("copy", &question.copy_headers.join(" ")),
                ],
            )),
            Filter::Edit(edits) => {
                json!({"kind": "edit", "request": self.edits(&edits.request), "response": self.edits(&edits.response)})
            }
            Filter::AllowOrigin => json!({"kind": "allow_origin"}),
            Filter::Lua(source) => lua(&scripts::with_settings(
                scripts::STEP,
                &[("label", label), ("source", self.text(source.expose()))],
            )),
            Filter::Wasm { module, config } => {
                json!({"kind": "wasm", "module": self.text(module.expose()), "config": self.text(config.expose())})
            }
        }
    }

    fn edits(self, Edits { remove, set, add }: &Edits) -> Vec<Value> {
        let edit = |action, (name, value): (&String, &Secret)| json!({"action": action, "name": name, "value": self.text(value.expose())});
        let removals = remove
            .iter()
            .map(|name| json!({"action": "remove", "name": name}));
        removals
            .chain(set.iter().map(|one| edit("set", one)))
            .chain(add.iter().map(|one| edit("add", one)))
            .collect()
    }
}
