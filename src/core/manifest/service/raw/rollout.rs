//! A service's `rollout` as users write it.
//!
//! The doc comments here become the descriptions in the JSON Schema, which users read in their
//! editors.

use schemars::JsonSchema;
use serde::Deserialize;

use crate::{
    manifest::values::{
        Bound, Count, Delay, Flag, Headers, Interval, Name, Percent, Quantile, Ratio, Text,
        Timeout, Url, closed,
    },
    yaml::{Field, List, ScalarOr},
};

/// Moves to a new default in judged steps.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = closed)]
pub struct Rollout {
    /// With none, a healthy revision takes over at once.
    pub steps: Field<List<Step>>,
    /// How each step is judged, or `false`.
    pub analysis: Field<ScalarOr<Flag, Analysis>>,
    /// How long the previous revision keeps running without traffic (10m).
    pub standby: Field<Delay>,
    /// How long past its hold a step may lack the data for a verdict (30m).
    pub deadline: Field<Timeout>,
    /// Webhooks to tell of progress.
    pub notify: Field<List<Notify>>,
}

/// One step of a rollout.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = closed, extend("required" = ["weight"]))]
pub struct Step {
    /// The new revision's percentage: above zero, and no less than in the step before.
    pub weight: Field<Percent>,
    /// The least time to stay at this step (0s).
    pub hold: Field<Delay>,
    /// Waits for `cutover promote` before going on.
    pub approve: Field<Flag>,
}

/// How the new revision is judged against the serving one.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = closed)]
pub struct Analysis {
    /// Requests that it must have answered in each step (100).
    pub min_requests: Field<Count>,
    /// Percentage points by which its error rate may be higher (1%).
    pub max_error_increase: Field<Percent>,
    /// How many times slower it may be (1.5).
    pub max_latency_ratio: Field<Ratio>,
    /// The quantile at which latency is compared (0.95).
    pub latency_quantile: Field<Quantile>,
    /// A latency up to this is never too slow (50ms).
    pub latency_floor: Field<Delay>,
    /// Outside opinions.
    pub checks: Field<List<Check>>,
}

/// An outside opinion. Set either `prometheus` or `webhook`.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = closed, extend("required" = ["name"]))]
pub struct Check {
    /// Unique within the service.
    pub name: Field<Name>,
    /// How often to ask (10s).
    pub interval: Field<Interval>,
    /// The limit for an answer (5s).
    pub timeout: Field<Timeout>,
    /// A query whose result must stay within bounds.
    pub prometheus: Field<Prometheus>,
    /// A URL that gives the verdict.
    pub webhook: Field<Webhook>,
}

/// A PromQL threshold. Set `min`, `max` or both.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = closed, extend("required" = ["url", "query"]))]
pub struct Prometheus {
    /// The server's address.
    pub url: Field<Url>,
    /// An instant query.
    pub query: Field<Text>,
    /// The lowest result that passes.
    pub min: Field<Bound>,
    /// The highest result that passes.
    pub max: Field<Bound>,
    /// Headers of the request.
    pub headers: Field<Headers>,
}

/// A URL that gives a verdict.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = closed, extend("required" = ["url"]))]
pub struct Webhook {
    /// Where to ask.
    pub url: Field<Url>,
    /// Headers of the request.
    pub headers: Field<Headers>,
}

/// A webhook to tell of progress.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = closed, extend("required" = ["url"]))]
pub struct Notify {
    /// Where to post.
    pub url: Field<Url>,
    /// The default is `json`.
    pub format: Field<Format>,
    /// Headers of the request.
    pub headers: Field<Headers>,
}

/// The form of a notification.
#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum Format {
    /// The event as JSON.
    Json,
    /// A message for a Slack incoming webhook.
    Slack,
}
