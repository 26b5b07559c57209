//! The `proxy` step: ends the pipeline by sending the request to a service.

use std::{collections::BTreeSet, time::Duration};

use serde::{Deserialize, Serialize};

use super::StepType;
use crate::{
    base::{ServiceName, Weight},
    manifest::{
        requests::{Fields, header_tests, refuse_empty_tests},
        service::{Retry, validate_retry},
        validator::{Validator, value, values},
    },
    yaml::{ScalarOr, finding::Span},
};

/// The keys as users write them. The doc comments become the descriptions in the JSON Schema.
pub mod raw {
    use schemars::JsonSchema;
    use serde::Deserialize;

    use crate::{
        manifest::{
            requests::raw::HeaderTests,
            service::raw::Retry,
            values::{Flag, Name, OneOrMore, Percent, StatusRange, Timeout, closed},
        },
        yaml::{Field, List, ScalarOr},
    };

    /// Where a request is sent.
    #[derive(Default, Deserialize, JsonSchema)]
    #[serde(default, rename_all = "camelCase")]
    #[schemars(transform = closed, extend("required" = ["service"]))]
    pub struct ProxyStep {
        /// The Service for requests that no candidate takes.
        pub service: Field<Name>,
        /// The first that matches picks another service.
        pub candidates: Field<List<ProxyCandidate>>,
        /// A service that gets copies, whose answers are discarded.
        pub mirror: Field<ScalarOr<Name, ProxyMirror>>,
        /// Replaces the service's `timeout`.
        pub timeout: Field<Timeout>,
        /// Replaces the service's `retry`.
        pub retry: Field<ScalarOr<Flag, Retry>>,
        /// The statuses that give `failureCode` (5xx).
        pub failure_codes: Field<OneOrMore<StatusRange>>,
        /// Lets a request that is not idempotent jump to another `proxy`.
        pub resend: Field<Flag>,
    }

    /// Another service for some requests. It has one of `headers` and `share`.
    #[derive(Default, Deserialize, JsonSchema)]
    #[serde(default, rename_all = "camelCase")]
    #[schemars(transform = closed, extend("required" = ["service"]))]
    pub struct ProxyCandidate {
        /// The Service.
        pub service: Field<Name>,
        /// Headers that must all match.
        pub headers: Field<HeaderTests>,
        /// A percentage of the requests.
        pub share: Field<Percent>,
    }

    /// Where copies go.
    #[derive(Default, Deserialize, JsonSchema)]
    #[serde(default, rename_all = "camelCase")]
    #[schemars(transform = closed, extend("required" = ["service"]))]
    pub struct ProxyMirror {
        /// The Service.
        pub service: Field<Name>,
        /// The percentage of requests that are copied (100).
        pub share: Field<Percent>,
    }
}

/// The result for a response whose status is in `failureCodes`.
pub const FAILURE_CODE: &str = "failureCode";

/// The result for a service that does not respond in time.
pub const TIMEOUT: &str = "timeout";

/// The result for a service that cannot be reached.
pub const UNAVAILABLE: &str = "unavailable";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ProxyStep {
    pub service: ServiceName,
    pub candidates: Vec<ProxyCandidate>,
    pub mirror: Option<(ServiceName, Weight)>,
    /// These two replace the service's own.
    pub timeout: Option<Duration>,
    pub retry: Option<Retry>,
    /// Inclusive ranges.
    pub failure_codes: BTreeSet<(u16, u16)>,
    /// A jump to another `proxy` is taken by any request, and not only an idempotent one.
    pub resend: bool,
}

/// It has either headers or a share.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProxyCandidate {
    pub service: ServiceName,
    pub headers: Fields,
    pub share: Option<Weight>,
}

impl StepType for ProxyStep {
    type Raw = raw::ProxyStep;

    fn validate(
        validator: &mut Validator,
        step: &Self::Raw,
        at: Span,
        _pipeline: &str,
    ) -> Option<Self> {
        let candidates: Vec<_> = step
            .candidates
            .items()
            .filter_map(|(item, at)| validate_candidate(validator, item, at))
            .collect();
        validator.at_most(32, candidates.len(), "candidates", step.candidates.at());
        let shares: u64 = candidates
            .iter()
            .filter_map(|item| item.share)
            .map(|share| u64::from(share.hundredths()))
            .sum();
        if shares > Weight::ALL.hundredths().into() {
            let message = format!(
                "the candidates' shares add up to {}%",
                shares as f64 / 100.0
            );
            validator.refuse(step.candidates.at(), message, "they may take 100% at most");
        }
        let mirror = step.mirror.located().and_then(|(mirror, at)| match mirror {
            ScalarOr::Scalar(name) => Some((validator.service(name, at), Weight::ALL)),
            ScalarOr::Other(to) => Some((
                validator.needed_service(&to.service, at)?,
                value!(to.share).unwrap_or(Weight::ALL),
            )),
        });
        validator.refuse_empty_list(&step.failure_codes);
        let failure_codes: BTreeSet<_> = values!(step.failure_codes);
        let timeout = value!(step.timeout);
        Some(ProxyStep {
            retry: step
                .retry
                .is_set()
                .then(|| validate_retry(validator, &step.retry, timeout)),
            failure_codes: if failure_codes.is_empty() {
                [(500, 599)].into()
            } else {
                failure_codes
            },
            resend: value!(step.resend) == Some(true),
            service: validator.needed_service(&step.service, at)?,
            candidates,
            mirror,
            timeout,
        })
    }

    fn results(&self) -> Vec<&str> {
        vec![FAILURE_CODE, TIMEOUT, UNAVAILABLE]
    }

    fn answers(&self) -> bool {
        true
    }

    fn services(&self) -> Vec<&ServiceName> {
        let candidates = self.candidates.iter().map(|candidate| &candidate.service);
        candidates
            .chain([&self.service])
            .chain(self.mirror.iter().map(|(service, _)| service))
            .collect()
    }
}

fn validate_candidate(
    validator: &mut Validator,
    candidate: &raw::ProxyCandidate,
    at: Span,
) -> Option<ProxyCandidate> {
    validator.one_of(
        &[
            ("headers", candidate.headers.place()),
            ("share", candidate.share.place()),
        ],
        true,
        at,
    );
    refuse_empty_tests(validator, &candidate.headers);
    Some(ProxyCandidate {
        headers: header_tests(validator, &candidate.headers),
        share: value!(candidate.share),
        service: validator.needed_service(&candidate.service, at)?,
    })
}
