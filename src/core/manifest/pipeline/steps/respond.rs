//! The `respond` step: ends the pipeline with a fixed response.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::StepType;
use crate::{
    manifest::{
        requests::header_values,
        validator::{Validator, value},
    },
    yaml::finding::Span,
};

/// The keys as users write them. The doc comments become the descriptions in the JSON Schema.
pub mod raw {
    use schemars::JsonSchema;
    use serde::Deserialize;

    use crate::{
        manifest::values::{Body, Headers, Status, deny_unknown_keys},
        yaml::Field,
    };

    /// A fixed response.
    #[derive(Default, Deserialize, JsonSchema)]
    #[serde(default, rename_all = "camelCase")]
    #[schemars(transform = deny_unknown_keys)]
    pub struct Respond {
        /// The status of the response. The default is 200.
        pub status: Field<Status>,
        /// The headers of the response. If `content-type` is not among them, it is inferred from
        /// the body.
        pub headers: Field<Headers>,
        /// The body of the response, of at most 64 KiB.
        pub body: Field<Body>,
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Response {
    pub status: u16,
    pub headers: BTreeMap<String, String>,
    pub body: String,
}

impl StepType for Response {
    type Raw = raw::Respond;

    fn validate(
        validator: &mut Validator,
        step: &Self::Raw,
        _at: Span,
        _pipeline: &str,
    ) -> Option<Self> {
        let status = value!(step.status).unwrap_or(200);
        let body = value!(step.body).unwrap_or_default();
        if [204, 304].contains(&status) && !body.is_empty() {
            validator.report(
                step.body.at(),
                format!("a response with the status {status} has no body"),
                "remove it",
            );
        }
        let headers = header_values(validator, &step.headers).into_iter();
        Some(Response {
            status,
            body,
            headers: headers
                .map(|(name, value)| (name, value.expose().to_owned()))
                .collect(),
        })
    }

    fn results(&self) -> Vec<&str> {
        Vec::new()
    }

    fn is_terminal(&self) -> bool {
        true
    }
}
