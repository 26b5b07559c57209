//! Runs one of a rollout's `checks`.

use cutover_core::{
    analysis::CheckResult,
    manifest::{Check, CheckKind},
};
use reqwest::Method;
use serde::Serialize;

use super::{
    client::{Client, Endpoint, Failure},
    prometheus,
};

/// The step that a check is asked about. A webhook receives it as JSON.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Subject {
    pub service: String,
    pub version: String,
    pub revision: String,
    pub serving_revision: String,
    pub step: usize,
    /// In percent.
    pub weight: f64,
}

impl Client {
    /// Gives up after the check's timeout.
    pub async fn check(&self, check: &Check, subject: &Subject) -> CheckResult {
        self.ask(check, subject)
            .await
            .unwrap_or_else(|failure| CheckResult::Unreachable(failure.to_string()))
    }

    async fn ask(&self, check: &Check, subject: &Subject) -> Result<CheckResult, Failure> {
        let endpoint = Endpoint::new(&check.url, &check.headers)?;
        match &check.kind {
            CheckKind::Prometheus { query, min, max } => {
                let mut api = endpoint.clone();
                prometheus::point_at_query_api(&mut api.url);
                let query = [("query", prometheus::fill_in(query, subject))];
                let answer = self
                    .call(Method::GET, &api, check.timeout, |get| get.query(&query))
                    .await?;
                Ok(prometheus::compare(&endpoint, &answer, *min, *max))
            }
            CheckKind::Webhook => {
                let answer = self
                    .call(Method::POST, &endpoint, check.timeout, |post| {
                        post.json(subject)
                    })
                    .await?;
                Ok(match answer.status.as_u16() {
                    200..300 => CheckResult::Passed,
                    300..400 | 408 | 429 | 502..=504 => {
                        CheckResult::Unreachable(endpoint.describe(&answer))
                    }
                    _ => CheckResult::Failed(endpoint.describe(&answer)),
                })
            }
        }
    }
}
