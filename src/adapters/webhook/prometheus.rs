//! The Prometheus check: builds an instant query, and compares its result with the check's bounds.

use std::collections::BTreeMap;

use cutover_core::analysis::CheckResult;
use reqwest::Url;
use serde::{Deserialize, de::IgnoredAny};

use super::{
    Subject,
    client::{Endpoint, MAX_BODY_BYTES, Response},
};

const QUERY_API: &str = "/api/v1/query";

/// Adds the path of the query API to a URL, unless it already has it. A manifest may give either
/// the server's URL, with or without a path prefix, or the URL of the API itself.
pub(super) fn point_at_query_api(url: &mut Url) {
    let path = url.path().trim_end_matches('/');
    let path = format!(
        "{}{QUERY_API}",
        path.strip_suffix(QUERY_API).unwrap_or(path)
    );
    url.set_path(&path);
}

/// Replaces `{{service}}`, `{{version}}` and `{{revision}}`, which may have spaces inside the braces.
pub(super) fn expand_placeholders(query: &str, subject: &Subject) -> String {
    let mut pieces = query.split("{{");
    let mut filled = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let (value, rest) = match piece
            .split_once("}}")
            .map(|(name, rest)| (name.trim(), rest))
        {
            Some(("service", rest)) => (escape(&subject.service), rest),
            Some(("version", rest)) => (escape(&subject.version), rest),
            Some(("revision", rest)) => (escape(&subject.revision), rest),
            _ => ("{{".to_owned(), piece),
        };
        filled.extend([&value, rest]);
    }
    filled
}

/// Escapes a value for a PromQL string. It uses hex escapes, because they are valid inside both
/// single and double quotes.
fn escape(value: &str) -> String {
    let escape_char = |each: char| match each {
        '"' | '\'' | '`' | '\\' | '\0'..' ' => format!("\\x{:02x}", u32::from(each)),
        _ => each.to_string(),
    };
    value.chars().map(escape_char).collect()
}

/// Fails the check if any series is out of bounds. Otherwise, a response with no series, or with a
/// value that is not a number, makes the check unreachable.
pub(super) fn compare(
    endpoint: &Endpoint,
    response: &Response,
    min: Option<f64>,
    max: Option<f64>,
) -> CheckResult {
    let series = match parse_series(endpoint, response) {
        Ok(series) => series,
        Err(reason) => return CheckResult::Unreachable(reason),
    };
    let mut result = CheckResult::Passed;
    for Series {
        metric,
        value: (_, value),
    } in series
    {
        let Some(value) = value.parse::<f64>().ok().filter(|value| !value.is_nan()) else {
            let reason = format!(
                "the query gave {}{}, not a number",
                endpoint.quote(&value),
                labels(endpoint, &metric)
            );
            result = CheckResult::Unreachable(reason);
            continue;
        };
        let breach = match (min, max) {
            (Some(min), _) if value < min => format!("below the minimum of {min}"),
            (_, Some(max)) if value > max => format!("above the maximum of {max}"),
            _ => continue,
        };
        return CheckResult::Failed(format!(
            "the query gave {value}{}, {breach}",
            labels(endpoint, &metric)
        ));
    }
    result
}

#[derive(Deserialize)]
#[serde(tag = "status", rename_all = "lowercase")]
enum Reply {
    Success { data: Data },
    Error { error: String },
}

#[derive(Deserialize)]
#[serde(tag = "resultType", content = "result", rename_all = "lowercase")]
enum Data {
    Vector(Vec<Series>),
    Scalar(Sample),
    Matrix(IgnoredAny),
    String(IgnoredAny),
}

#[derive(Deserialize)]
struct Series {
    #[serde(default)]
    metric: BTreeMap<String, String>,
    value: Sample,
}

/// A time and a value.
type Sample = (IgnoredAny, String);

/// Returns at least one series, or a message that says why the response has none.
fn parse_series(endpoint: &Endpoint, response: &Response) -> Result<Vec<Series>, String> {
    let host = endpoint.host();
    match serde_json::from_slice(&response.body) {
        Ok(Reply::Error { error }) => Err(format!(
            "{host} refused the query: {}",
            endpoint.quote(&error)
        )),
        _ if !response.status.is_success() => Err(endpoint.describe(response)),
        Ok(Reply::Success { data }) => match data {
            Data::Vector(series) if series.is_empty() => {
                Err(format!("the query matched no series on {host}"))
            }
            Data::Vector(series) => Ok(series),
            Data::Scalar(value) => Ok(vec![Series {
                metric: BTreeMap::new(),
                value,
            }]),
            Data::Matrix(_) | Data::String(_) => {
                Err("the query must give an instant vector or a scalar".into())
            }
        },
        Err(_) if response.body.len() >= MAX_BODY_BYTES => Err(format!(
            "{host} answered with more than {} MiB; aggregate the query",
            MAX_BODY_BYTES >> 20
        )),
        Err(_) => Err(format!(
            "{}, which is not a query's numeric result",
            endpoint.describe(response)
        )),
    }
}

fn labels(endpoint: &Endpoint, metric: &BTreeMap<String, String>) -> String {
    let pairs: Vec<_> = metric
        .iter()
        .map(|(name, value)| format!("{name}={value}"))
        .collect();
    if pairs.is_empty() {
        String::new()
    } else {
        format!(" for {}", endpoint.quote(&pairs.join(", ")))
    }
}
