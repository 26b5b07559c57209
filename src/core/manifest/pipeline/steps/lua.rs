//! The `lua` step: runs a script in Envoy's Lua filter.

use serde::{Deserialize, Serialize};

use super::{Results, StepType, script_results};
use crate::{
    manifest::{
        attachment::{Content, FileKind},
        validator::{Validator, value},
    },
    yaml::finding::Span,
};

/// The keys as users write them. The doc comments become the descriptions in the JSON Schema.
pub mod raw {
    use schemars::JsonSchema;
    use serde::Deserialize;

    use crate::{
        manifest::{
            pipeline::steps::ResultName,
            values::{HostPath, SecretText, Status, deny_unknown_keys},
        },
        yaml::{Entries, Field},
    };

    /// A script for Envoy's Lua filter. Set either `source` or `file`.
    #[derive(Default, Deserialize, JsonSchema)]
    #[serde(default, rename_all = "camelCase")]
    #[schemars(transform = deny_unknown_keys)]
    pub struct Lua {
        /// The text of the script.
        pub source: Field<SecretText>,
        /// The path of a file that holds the script.
        pub file: Field<HostPath>,
        /// The results that `envoy_on_request` may return, each with the status of its response.
        pub results: Field<Entries<ResultName, Status>>,
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lua {
    pub source: Content,
    pub results: Results,
}

impl StepType for Lua {
    type Raw = raw::Lua;

    fn validate(
        validator: &mut Validator,
        step: &Self::Raw,
        at: Span,
        _pipeline: &str,
    ) -> Option<Self> {
        validator.one_of(
            &[("source", step.source.span()), ("file", step.file.span())],
            true,
            at,
        );
        let file = validator.file(&step.file, FileKind::Lua).map(Content::File);
        Some(Lua {
            source: value!(step.source).map(Content::Inline).or(file)?,
            results: script_results(&step.results),
        })
    }

    fn results(&self) -> Vec<&str> {
        self.results.keys().map(String::as_str).collect()
    }
}
