//! Renders each [`Predicate`] for Envoy's unified matcher API.

use serde_json::{Value, json};

use super::secrets::Secrets;
use crate::{
    manifest::Pattern,
    render::{
        envoy::{LABEL_STATE, cidr_ranges, extension, typed},
        scripts,
    },
    xds::Predicate,
};

/// The filter state key under which [`SavePath`](crate::xds::Filter::SavePath) saves the path.
pub const PATH_STATE: &str = "cutover.path";

/// `label` is that of the filter whose result the predicate may test.
pub fn predicate(source: &Predicate, label: &str, secrets: Secrets) -> Value {
    let render = |inner: &Predicate| predicate(inner, label, secrets);
    let matches = |input: Value, pattern: &Pattern| {
        let regex = json!({"google_re2": {}, "regex": secrets.text(pattern.expression())});
        json!({"single_predicate": {"input": input, "value_match": {"safe_regex": regex}}})
    };
    match source {
        // Envoy rejects a list of fewer than two predicates.
        Predicate::And(list) | Predicate::Or(list) if let [only] = list.as_slice() => render(only),
        Predicate::And(list) => and(list.iter().map(render).collect()),
        Predicate::Or(list) => {
            json!({"or_matcher": {"predicate": list.iter().map(render).collect::<Vec<_>>()}})
        }
        Predicate::Not(inner) => json!({"not_matcher": render(inner)}),
        Predicate::Header(name, pattern) => {
            let input = typed(
                "envoy.type.matcher.v3.HttpRequestHeaderMatchInput",
                json!({"header_name": name}),
            );
            matches(extension("header", input), pattern)
        }
        Predicate::Query(name, pattern) => {
            let input = typed(
                "envoy.type.matcher.v3.HttpRequestQueryParamMatchInput",
                json!({"query_param": name}),
            );
            matches(extension("query", input), pattern)
        }
        Predicate::Path(pattern) => matches(filter_state_input(PATH_STATE), pattern),
        Predicate::SourceIp(networks) => {
            let input = typed(
                "envoy.extensions.matching.common_inputs.network.v3.SourceIPInput",
                json!({}),
            );
            let matcher = typed(
                "envoy.extensions.matching.input_matchers.ip.v3.Ip",
                json!({"stat_prefix": "access", "cidr_ranges": cidr_ranges(networks)}),
            );
            custom_match(extension("client", input), extension("ip", matcher))
        }
        Predicate::ScriptResult(result) => metadata_matches(
            scripts::RESULT_NAMESPACE,
            label,
            json!({"string_match": {"exact": result}}),
        ),
        Predicate::JwtVerified => metadata_matches(
            "envoy.filters.http.jwt_authn",
            label,
            json!({"present_match": true}),
        ),
    }
}

pub fn and(predicates: Vec<Value>) -> Value {
    json!({"and_matcher": {"predicate": predicates}})
}

pub fn has_label(label: &str) -> Value {
    let input = filter_state_input(LABEL_STATE);
    json!({"single_predicate": {"input": input, "value_match": {"exact": label}}})
}

fn filter_state_input(key: &str) -> Value {
    let input = typed(
        "envoy.extensions.matching.common_inputs.network.v3.FilterStateInput",
        json!({"key": key}),
    );
    extension("state", input)
}

/// Tests the value that a filter has left in the request's dynamic metadata.
fn metadata_matches(namespace: &str, key: &str, value: Value) -> Value {
    let input = typed(
        "envoy.extensions.matching.common_inputs.network.v3.DynamicMetadataInput",
        json!({"filter": namespace, "path": [{"key": key}]}),
    );
    let matcher = typed(
        "envoy.extensions.matching.input_matchers.metadata.v3.Metadata",
        json!({"value": value}),
    );
    custom_match(extension("metadata", input), extension("metadata", matcher))
}

fn custom_match(input: Value, matcher: Value) -> Value {
    json!({"single_predicate": {"input": input, "custom_match": matcher}})
}
