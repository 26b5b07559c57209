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
            values::{HostPath, SecretText, Status, closed},
        },
        yaml::{Entries, Field},
    };

    /// A script for Envoy's Lua filter. It has one of `source` and `file`.
    #[derive(Default, Deserialize, JsonSchema)]
    #[serde(default, rename_all = "camelCase")]
    #[schemars(transform = closed)]
    pub struct Lua {
        /// The script.
        pub source: Field<SecretText>,
        /// A file with the script.
        pub file: Field<HostPath>,
        /// What `envoy_on_request` may return, and the status of each.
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
            &[("source", step.source.place()), ("file", step.file.place())],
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
