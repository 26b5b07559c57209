//! The `rateLimit` step: limits the rate of requests with a token bucket.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::StepType;
use crate::{
    manifest::validator::{Validator, value},
    yaml::{ScalarOr, finding::Span},
};

/// The keys as users write them. The doc comments become the descriptions in the JSON Schema.
pub mod raw {
    use schemars::JsonSchema;
    use serde::Deserialize;

    use crate::{
        manifest::values::{HeaderName, Limit, Timeout, closed},
        yaml::{Field, ScalarOr},
    };

    /// A bucket of `requests` tokens that refills evenly over `per`.
    #[derive(Default, Deserialize, JsonSchema)]
    #[serde(default, rename_all = "camelCase")]
    #[schemars(transform = closed, extend("required" = ["requests"]))]
    pub struct RateLimit {
        /// How many may pass.
        pub requests: Field<Limit>,
        /// In how long (1s).
        pub per: Field<Timeout>,
        /// `address` or `{header: NAME}`, for a bucket to each client.
        pub by: Field<ScalarOr<ByAddress, ByHeader>>,
    }

    /// A bucket for each client address.
    #[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
    #[serde(rename_all = "camelCase")]
    pub enum ByAddress {
        Address,
    }

    /// A bucket for each value of a header.
    #[derive(Default, Deserialize, JsonSchema)]
    #[serde(default, rename_all = "camelCase")]
    #[schemars(transform = closed, extend("required" = ["header"]))]
    pub struct ByHeader {
        /// Requests without it share one bucket.
        pub header: Field<HeaderName>,
    }
}

/// The result for a request over the limit.
pub const RATE_LIMITED: &str = "rateLimited";

/// Envoy's limiter refills no more often.
const SHORTEST_PERIOD: Duration = Duration::from_millis(50);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RateLimit {
    pub requests: u32,
    pub per: Duration,
    pub by: Option<LimitBy>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum LimitBy {
    Address,
    Header(String),
}

impl StepType for RateLimit {
    type Raw = raw::RateLimit;

    fn validate(
        validator: &mut Validator,
        step: &Self::Raw,
        at: Span,
        _pipeline: &str,
    ) -> Option<Self> {
        let per = value!(step.per).unwrap_or(Duration::from_secs(1));
        if per < SHORTEST_PERIOD {
            validator.refuse(
                step.per.at(),
                "`per` is shorter than 50ms",
                "allow more requests in a longer time",
            );
        }
        let by = step.by.located().and_then(|(by, at)| match by {
            ScalarOr::Scalar(raw::ByAddress::Address) => Some(LimitBy::Address),
            ScalarOr::Other(by) => validator
                .need(&by.header, at, "header: x-api-key")
                .map(|name| LimitBy::Header(name.0.clone())),
        });
        Some(RateLimit {
            requests: validator.need(&step.requests, at, "requests: 100")?.0,
            per,
            by,
        })
    }

    fn results(&self) -> Vec<&str> {
        vec![RATE_LIMITED]
    }
}
