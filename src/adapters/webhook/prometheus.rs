//! A Prometheus instant query, and its answer held against bounds.

use std::collections::BTreeMap;

use cutover_core::analysis::CheckResult;
use reqwest::Url;
use serde::{Deserialize, de::IgnoredAny};

use super::{
    Subject,
    client::{Answer, Endpoint, MAX_BODY_BYTES},
};

const QUERY_API: &str = "/api/v1/query";

/// The manifest may name the server, with or without a path prefix, or the API itself.
pub(super) fn point_at_query_api(url: &mut Url) {
    let path = url.path().trim_end_matches('/');
    let path = format!(
        "{}{QUERY_API}",
        path.strip_suffix(QUERY_API).unwrap_or(path)
    );
    url.set_path(&path);
}

/// Replaces `{{service}}`, `{{version}}` and `{{revision}}`, which may have spaces inside the braces.
pub(super) fn fill_in(query: &str, subject: &Subject) -> String {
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

/// Hex escapes mean the same between single and double quotes.
fn escape(value: &str) -> String {
    let escape_char = |each: char| match each {
        '"' | '\'' | '`' | '\\' | '\0'..' ' => format!("\\x{:02x}", u32::from(each)),
        _ => each.to_string(),
    };
    value.chars().map(escape_char).collect()
}

pub(super) fn compare(
    endpoint: &Endpoint,
    answer: &Answer,
    min: Option<f64>,
    max: Option<f64>,
) -> CheckResult {
    let series = match read(endpoint, answer) {
        Ok(series) => series,
        Err(why) => return CheckResult::Unreachable(why),
    };
    let mut result = CheckResult::Passed;
    for Series {
        metric,
        value: (_, value),
    } in series
    {
        let Some(value) = value.parse::<f64>().ok().filter(|value| !value.is_nan()) else {
            let why = format!(
                "the query gave {}{}, not a number",
                endpoint.quote(&value),
                labels(endpoint, &metric)
            );
            result = CheckResult::Unreachable(why);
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

/// At least one series, or why there is none.
fn read(endpoint: &Endpoint, answer: &Answer) -> Result<Vec<Series>, String> {
    let host = endpoint.host();
    match serde_json::from_slice(&answer.body) {
        Ok(Reply::Error { error }) => Err(format!(
            "{host} refused the query: {}",
            endpoint.quote(&error)
        )),
        _ if !answer.status.is_success() => Err(endpoint.describe(answer)),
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
        Err(_) if answer.body.len() >= MAX_BODY_BYTES => Err(format!(
            "{host} answered with more than {} MiB; aggregate the query",
            MAX_BODY_BYTES >> 20
        )),
        Err(_) => Err(format!(
            "{}, which is not a query's numeric result",
            endpoint.describe(answer)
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
