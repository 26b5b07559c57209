//! The `authorize` step: asks another service whether a request may pass.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::StepType;
use crate::{
    base::ServiceName,
    manifest::{
        requests::header_names,
        validator::{Validator, value},
    },
    yaml::finding::Span,
};

/// The keys as users write them. The doc comments become the descriptions in the JSON Schema.
pub mod raw {
    use schemars::JsonSchema;
    use serde::Deserialize;

    use crate::{
        manifest::values::{
            HeaderName, Name, OneOrMore, RequestPath, Timeout, accept, closed, is_word, scalar,
        },
        yaml::Field,
    };

    /// The service that decides.
    #[derive(Default, Deserialize, JsonSchema)]
    #[serde(default, rename_all = "camelCase")]
    #[schemars(transform = closed, extend("required" = ["service"]))]
    pub struct Authorize {
        /// An http Service.
        pub service: Field<Name>,
        /// Where it gets a GET with the request's headers (`/`). 2xx allows.
        pub path: Field<RequestPath>,
        /// In place of `path`: the OPA rule that must be true, like `shop/allow`.
        pub opa: Field<OpaRule>,
        /// No answer within this time denies (1s).
        pub timeout: Field<Timeout>,
        /// Headers of its answer that are put on the request.
        pub copy_headers: Field<OneOrMore<HeaderName>>,
    }

    scalar!(OpaRule(String) from String as String, |text| {
        accept(is_word(&text, "._-/", 255), text, "an OPA rule", "write it like `shop/allow`")
    });
}

/// The result for a request that the authorizer does not allow.
pub const DENIED: &str = "denied";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Authorize {
    pub service: ServiceName,
    pub path: String,
    /// The question is put to OPA's data API, rather than as a bare GET.
    pub opa: bool,
    pub timeout: Duration,
    /// The authorizer's headers that are put on the request.
    pub copy_headers: Vec<String>,
}

impl StepType for Authorize {
    type Raw = raw::Authorize;

    fn validate(
        validator: &mut Validator,
        step: &Self::Raw,
        at: Span,
        _pipeline: &str,
    ) -> Option<Self> {
        validator.one_of(
            &[("opa", step.opa.place()), ("path", step.path.place())],
            false,
            at,
        );
        validator.one_of(
            &[
                ("opa", step.opa.place()),
                ("copyHeaders", step.copy_headers.place()),
            ],
            false,
            at,
        );
        let rule = value!(step.opa).map(|rule| format!("/v1/data/{}", rule.replace('.', "/")));
        Some(Authorize {
            opa: rule.is_some(),
            path: rule.or(value!(step.path)).unwrap_or_else(|| "/".to_owned()),
            timeout: value!(step.timeout).unwrap_or(Duration::from_secs(1)),
            copy_headers: header_names(validator, &step.copy_headers),
            service: validator.needed_service(&step.service, at)?,
        })
    }

    fn results(&self) -> Vec<&str> {
        vec![DENIED]
    }

    fn services(&self) -> Vec<&ServiceName> {
        vec![&self.service]
    }

    fn needs_http_services(&self) -> bool {
        true
    }

    fn verified_headers(&self) -> Vec<&String> {
        self.copy_headers.iter().collect()
    }
}
