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
        manifest::values::{Body, Headers, Status, closed},
        yaml::Field,
    };

    /// A fixed answer.
    #[derive(Default, Deserialize, JsonSchema)]
    #[serde(default, rename_all = "camelCase")]
    #[schemars(transform = closed)]
    pub struct Respond {
        /// The default is 200.
        pub status: Field<Status>,
        /// Without `content-type`, that is told from the body.
        pub headers: Field<Headers>,
        /// At most 64 KiB.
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
        let (status, body) = (
            value!(step.status).unwrap_or(200),
            value!(step.body).unwrap_or_default(),
        );
        if [204, 304].contains(&status) && !body.is_empty() {
            validator.refuse(
                step.body.at(),
                format!("an answer with the status {status} has no body"),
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

    fn answers(&self) -> bool {
        true
    }
}
