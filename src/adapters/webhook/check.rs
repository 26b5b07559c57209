//! Runs one of a rollout's `checks`.

use cutover_core::{
    analysis::CheckResult,
    manifest::{Check, CheckKind},
};
use reqwest::Method;
use serde::Serialize;

use super::{
    client::{CallError, Client, Endpoint},
    prometheus,
};

/// The rollout step that a check is run for. A webhook receives it as JSON.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Subject {
    pub service: String,
    pub version: String,
    pub revision: String,
    pub serving_revision: String,
    pub step: usize,
    /// The new revision's share of the traffic, in percent.
    pub weight: f64,
}

impl Client {
    /// Runs a check once. It is unreachable if it takes longer than the check's timeout.
    pub async fn check(&self, check: &Check, subject: &Subject) -> CheckResult {
        self.try_check(check, subject)
            .await
            .unwrap_or_else(|error| CheckResult::Unreachable(error.to_string()))
    }

    async fn try_check(&self, check: &Check, subject: &Subject) -> Result<CheckResult, CallError> {
        let endpoint = Endpoint::new(&check.url, &check.headers)?;
        match &check.kind {
            CheckKind::Prometheus { query, min, max } => {
                let mut api = endpoint.clone();
                prometheus::point_at_query_api(&mut api.url);
                let query = [("query", prometheus::expand_placeholders(query, subject))];
                let response = self
                    .call(Method::GET, &api, check.timeout, |get| get.query(&query))
                    .await?;
                Ok(prometheus::compare(&endpoint, &response, *min, *max))
            }
            CheckKind::Webhook => {
                let response = self
                    .call(Method::POST, &endpoint, check.timeout, |post| {
                        post.json(subject)
                    })
                    .await?;
                Ok(match response.status.as_u16() {
                    200..300 => CheckResult::Passed,
                    //  These statuses usually come from a proxy or an overloaded server, and say
                    // nothing about the rollout.
                    300..400 | 408 | 429 | 502..=504 => {
                        CheckResult::Unreachable(endpoint.describe(&response))
                    }
                    _ => CheckResult::Failed(endpoint.describe(&response)),
                })
            }
        }
    }
}
