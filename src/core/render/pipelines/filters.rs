//! Renders each [`Filter`] as the config of an Envoy HTTP filter.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use serde_json::{Value, json};

use super::{predicates::PATH_STATE, secrets::Secrets};
use crate::{
    base::Secret,
    manifest::{Authorize, Edits, LimitBy, RateLimit, regex_literal},
    render::{
        envoy::{
            HeaderMutation, HeaderValueOption, StringMatcher, escape_format, filter_state_value,
            header_mutation_filter, internal_cluster, lua_filter, seconds, set_filter_state_filter,
            typed,
        },
        scripts,
    },
    xds::{Filter, LIMITED_HEADER, TableId},
};

/// How many clients have a token bucket of their own. Envoy forgets the least recent ones.
const MAX_RATE_LIMITED_CLIENTS: u32 = 100_000;

/// A filter that reports a result does so under `label`, where the predicates look for it.
pub fn config(filter: &Filter, label: &str, secrets: Secrets) -> Value {
    match filter {
        Filter::SavePath => save_path(),
        Filter::RandomBucket => lua_filter(scripts::RANDOM_BUCKET),
        Filter::RemoveHeaders(names) => remove_headers(names),
        Filter::JwtAuthn {
            jwks,
            issuer,
            audiences,
            cookie,
            claims,
        } => jwt_authn(JwtProvider {
            local_jwks: json!({"inline_string": secrets.text(jwks.expose())}),
            issuer: issuer.as_deref(),
            audiences,
            location: token_location(cookie.as_deref()),
            claim_to_headers: claim_to_headers(claims),
            forward: true,
            payload_in_metadata: label,
        }),
        Filter::LocalRateLimit(limit) => local_rate_limit(limit, label),
        Filter::Authorize {
            internal_route,
            table,
            settings,
        } => authorize(settings, internal_route, *table, label),
        Filter::HeaderMutation(edits) => header_mutation_filter(json!({"mutations": {
            "request_mutations": mutations(&edits.request, secrets),
            "response_mutations": mutations(&edits.response, secrets),
        }})),
        Filter::AllowOrigin => allow_origin(),
        Filter::Lua(source) => lua(secrets.text(source.expose()), label),
        Filter::Wasm { module, config } => wasm(
            secrets.text(module.expose()),
            secrets.text(config.expose()),
            label,
        ),
    }
}

fn save_path() -> Value {
    let path = filter_state_value(PATH_STATE, "envoy.string", "%PATH(NQ:PATH)%");
    set_filter_state_filter(json!({"on_request_headers": [path]}))
}

fn remove_headers(names: &BTreeSet<String>) -> Value {
    // CGI, and the frameworks that follow it, treat `x_user` and `x-user` as the same header.
    let any_spelling = |name: &String| {
        let words: Vec<_> = name.split(['-', '_']).map(regex_literal).collect();
        words.join("[-_]")
    };
    let regex = names.iter().map(any_spelling).collect::<Vec<_>>().join("|");
    let removal = HeaderMutation::RemoveOnMatch {
        key_matcher: StringMatcher::SafeRegex { regex },
    };
    header_mutation_filter(json!({"mutations": {"request_mutations": [removal]}}))
}

#[derive(Serialize)]
struct JwtProvider<'a> {
    local_jwks: Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    issuer: Option<&'a str>,
    audiences: &'a [String],
    #[serde(flatten)]
    location: Value,
    claim_to_headers: Vec<Value>,
    /// Whether the token stays in the request.
    forward: bool,
    payload_in_metadata: &'a str,
}

fn token_location(cookie: Option<&str>) -> Value {
    match cookie {
        Some(name) => json!({"from_cookies": [name]}),
        None => json!({"from_headers": [{"name": "authorization", "value_prefix": "Bearer "}]}),
    }
}

fn claim_to_headers(claims: &BTreeMap<String, String>) -> Vec<Value> {
    claims
        .iter()
        .map(|(header, claim)| json!({"header_name": header, "claim_name": claim}))
        .collect()
}

/// Lets every request pass. Only a verified token leaves its payload in the metadata.
fn jwt_authn(provider: JwtProvider<'_>) -> Value {
    let requirements = json!([{"provider_name": "keys"}, {"allow_missing_or_failed": {}}]);
    typed(
        "envoy.extensions.filters.http.jwt_authn.v3.JwtAuthentication",
        json!({
            "providers": {"keys": provider},
            "rules": [{
                "match": {"prefix": "/"},
                "requires": {"requires_any": {"requirements": requirements}},
            }],
        }),
    )
}

/// The limit is enabled for all requests and enforced for none. So Envoy only marks a request that
/// is over the limit, and the branch that follows decides what happens to it.
fn local_rate_limit(limit: &RateLimit, label: &str) -> Value {
    let bucket = json!({
        "max_tokens": limit.requests,
        "tokens_per_fill": limit.requests,
        "fill_interval": seconds(limit.per),
    });
    let mut config = json!({
        "stat_prefix": "pipeline",
        "token_bucket": bucket,
        "filter_enabled": {"default_value": {"numerator": 100}},
        "filter_enforced": {"default_value": {"numerator": 0}},
        "request_headers_to_add_when_not_enforced": [HeaderValueOption::set(LIMITED_HEADER, label)],
    });
    if let Some(by) = &limit.by {
        let (key, action) = match by {
            LimitBy::Address => ("remote_address", json!({"remote_address": {}})),
            LimitBy::Header(name) => (
                "header",
                json!({"request_headers": {"header_name": name, "descriptor_key": "header"}}),
            ),
        };
        config["rate_limits"] = json!([{"actions": [action]}]);
        // A descriptor with a key and no value makes Envoy keep one bucket for each value.
        config["descriptors"] = json!([{"entries": [{"key": key}], "token_bucket": bucket}]);
        config["always_consume_default_token_bucket"] = json!(false);
        config["max_dynamic_descriptors"] = json!(MAX_RATE_LIMITED_CLIENTS);
    }
    typed(
        "envoy.extensions.filters.http.local_ratelimit.v3.LocalRateLimit",
        config,
    )
}

fn authorize(settings: &Authorize, internal_route: &str, table: TableId, label: &str) -> Value {
    let timeout_ms = settings.timeout.as_millis().min(i32::MAX as u128);
    lua_filter(&scripts::with_settings(
        scripts::AUTHORIZE,
        &[
            ("label", label),
            ("cluster", &internal_cluster(table)),
            ("relay", internal_route),
            ("path", &settings.path),
            ("opa", &settings.opa.to_string()),
            ("timeout_ms", &timeout_ms.to_string()),
            ("copy", &settings.copy_headers.join(" ")),
        ],
    ))
}

fn mutations(edits: &Edits, secrets: Secrets) -> Vec<HeaderMutation> {
    let text = |value: &Secret| escape_format(secrets.text(value.expose()));
    let mut mutations = Vec::new();
    for name in &edits.remove {
        mutations.push(HeaderMutation::remove(name));
    }
    for (name, value) in &edits.set {
        mutations.push(HeaderMutation::set(name, &text(value)));
    }
    for (name, value) in &edits.add {
        mutations.push(HeaderMutation::Append(HeaderValueOption::append(
            name,
            &text(value),
        )));
    }
    mutations
}

fn allow_origin() -> Value {
    let mutation = HeaderMutation::set("access-control-allow-origin", "%REQ(origin)%");
    header_mutation_filter(json!({"mutations": {"response_mutations": [mutation]}}))
}

fn lua(source: &str, label: &str) -> Value {
    let settings = [("label", label), ("source", source)];
    lua_filter(&scripts::with_settings(scripts::STEP, &settings))
}

/// `module` is in Base64.
fn wasm(module: &str, config: &str, label: &str) -> Value {
    typed(
        "envoy.extensions.filters.http.wasm.v3.Wasm",
        json!({"config": {
            "name": label,
            "failure_policy": "FAIL_RELOAD",
            "configuration": typed("google.protobuf.StringValue", json!({"value": config})),
            "vm_config": {
                "runtime": "envoy.wasm.runtime.v8",
                "vm_id": label,
                "code": {"local": {"inline_bytes": module}},
            },
        }}),
    )
}
