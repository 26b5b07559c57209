//! The `headers` step: edits the headers of the request and of its response.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::StepType;
use crate::{
    base::Secret,
    manifest::{
        requests::{header_names, header_values},
        validator::Validator,
    },
    yaml::{Field, finding::Span},
};

/// The keys as users write them. The doc comments become the descriptions in the JSON Schema.
pub mod raw {
    use schemars::JsonSchema;
    use serde::Deserialize;

    use crate::{
        manifest::values::{HeaderName, Headers, OneOrMore, closed},
        yaml::Field,
    };

    /// Edits of headers.
    #[derive(Default, Deserialize, JsonSchema)]
    #[serde(default, rename_all = "camelCase")]
    #[schemars(transform = closed)]
    pub struct HeaderEdits {
        /// Seen by later steps and by the service.
        pub request: Field<Edits>,
        /// Made to whatever answers after this step.
        pub response: Field<Edits>,
    }

    /// Made in the order `remove`, `set`, `add`.
    #[derive(Default, Deserialize, JsonSchema)]
    #[serde(default, rename_all = "camelCase")]
    #[schemars(transform = closed)]
    pub struct Edits {
        /// Headers to take out.
        pub remove: Field<OneOrMore<HeaderName>>,
        /// Values that replace any others.
        pub set: Field<Headers>,
        /// Values that join any others.
        pub add: Field<Headers>,
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HeaderEdits {
    pub request: Edits,
    pub response: Edits,
}

/// Applied in this order.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Edits {
    pub remove: Vec<String>,
    pub set: BTreeMap<String, Secret>,
    pub add: BTreeMap<String, Secret>,
}

impl StepType for HeaderEdits {
    type Raw = raw::HeaderEdits;

    fn validate(
        validator: &mut Validator,
        step: &Self::Raw,
        _at: Span,
        _pipeline: &str,
    ) -> Option<Self> {
        Some(HeaderEdits {
            request: validate_edits(validator, &step.request),
            response: validate_edits(validator, &step.response),
        })
    }

    fn results(&self) -> Vec<&str> {
        Vec::new()
    }
}

fn validate_edits(validator: &mut Validator, field: &Field<raw::Edits>) -> Edits {
    field.get().map_or_else(Edits::default, |edits| Edits {
        remove: header_names(validator, &edits.remove),
        set: header_values(validator, &edits.set),
        add: header_values(validator, &edits.add),
    })
}
