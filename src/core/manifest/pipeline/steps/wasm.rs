//! The `wasm` step: runs a proxy-wasm module.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{Results, StepType, script_results};
use crate::{
    base::Secret,
    manifest::{
        attachment::FileKind,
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

    /// A proxy-wasm module.
    #[derive(Default, Deserialize, JsonSchema)]
    #[serde(default, rename_all = "camelCase")]
    #[schemars(transform = deny_unknown_keys, extend("required" = ["file"]))]
    pub struct Wasm {
        /// The path of the compiled module.
        pub file: Field<HostPath>,
        /// Text that the module gets as its configuration.
        pub config: Field<SecretText>,
        /// The results that the module may put in the request header `x-cutover-result`, each with
        /// the status of its response.
        pub results: Field<Entries<ResultName, Status>>,
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wasm {
    pub module: PathBuf,
    pub config: Secret,
    pub results: Results,
}

impl StepType for Wasm {
    type Raw = raw::Wasm;

    fn validate(
        validator: &mut Validator,
        step: &Self::Raw,
        at: Span,
        _pipeline: &str,
    ) -> Option<Self> {
        validator.require(&step.file, at, "file: filter.wasm");
        Some(Wasm {
            module: validator.file(&step.file, FileKind::Wasm)?,
            config: value!(step.config).unwrap_or_else(|| "".into()),
            results: script_results(&step.results),
        })
    }

    fn results(&self) -> Vec<&str> {
        self.results.keys().map(String::as_str).collect()
    }
}
