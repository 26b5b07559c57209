//! The `cors` step: responds to browsers' preflight requests, and checks the origin of the others.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::StepType;
use crate::{
    manifest::{
        requests::{Pattern, header_names, regex_literal},
        validator::{Validator, value, values},
    },
    yaml::finding::Span,
};

/// The keys as users write them. The doc comments become the descriptions in the JSON Schema.
pub mod raw {
    use schemars::JsonSchema;
    use serde::Deserialize;

    use crate::{
        manifest::{
            requests::raw::Method,
            values::{
                Flag, HeaderName, OneOrMore, Timeout, accept, deny_unknown_keys, is_word, scalar,
            },
        },
        yaml::{Field, finding::ValueError},
    };

    /// Which web pages may make cross-origin requests.
    #[derive(Default, Deserialize, JsonSchema)]
    #[serde(default, rename_all = "camelCase")]
    #[schemars(transform = deny_unknown_keys, extend("required" = ["origins"]))]
    pub struct Cors {
        /// The allowed origins. Each may be a wildcard such as `https://*.example.com`, or `*` for
        /// any origin.
        pub origins: Field<OneOrMore<Origin>>,
        /// The methods that a preflight request may ask for. The default is GET, HEAD and POST.
        pub methods: Field<OneOrMore<Method>>,
        /// The request headers that a page may send.
        pub headers: Field<OneOrMore<HeaderName>>,
        /// The response headers that a page may read.
        pub expose: Field<OneOrMore<HeaderName>>,
        /// Whether a page may send cookies.
        pub credentials: Field<Flag>,
        /// How long a browser may cache the response to a preflight request.
        pub max_age: Field<Timeout>,
    }

    fn origin(text: String) -> Result<String, ValueError> {
        let name = text.to_ascii_lowercase();
        let is_origin = name.split_once("://").is_some_and(|(scheme, host)| {
            is_word(scheme, "+-.", 32)
                && is_word(host.strip_prefix("*.").unwrap_or(host), "-_.:[]", 260)
        });
        let hint =
            "write `https://shop.example.com`, `https://*.example.com` or `\"*\"`, with no path";
        accept(is_origin || name == "*", name, "an origin", hint)
    }

    scalar!(Origin(String) from String as String, |text| origin(text));
}

/// The result for a request from an origin that is not allowed.
pub const REJECTED: &str = "rejected";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Cors {
    pub origins: Pattern,
    pub methods: Vec<String>,
    pub headers: Vec<String>,
    pub expose: Vec<String>,
    pub credentials: bool,
    pub max_age: Option<Duration>,
}

impl StepType for Cors {
    type Raw = raw::Cors;

    fn validate(
        validator: &mut Validator,
        step: &Self::Raw,
        at: Span,
        _pipeline: &str,
    ) -> Option<Self> {
        validator.require(&step.origins, at, "origins: [https://shop.example.com]");
        validator.reject_empty_list(&step.origins);
        validator.reject_empty_list(&step.methods);
        let (origins, methods): (Vec<String>, Vec<String>) =
            (values!(step.origins), values!(step.methods));
        validator.at_most(100, origins.len(), "origins", step.origins.at());
        let credentials = value!(step.credentials) == Some(true);
        if credentials && origins.iter().any(|origin| origin == "*") {
            validator.report(
                step.credentials.at(),
                "any site could act as your users",
                "list the origins in place of `*`",
            );
        }
        let expression = |origin: &String| match origin.split_once('*') {
            Some(("", "")) => Pattern::REST.to_owned(),
            Some((scheme, domain)) => {
                format!(
                    "{}[a-z0-9_.-]+{}",
                    regex_literal(scheme),
                    regex_literal(domain)
                )
            }
            None => regex_literal(origin),
        };
        Some(Cors {
            origins: Pattern::trusted(
                &origins.iter().map(expression).collect::<Vec<_>>().join("|"),
            ),
            methods: if methods.is_empty() {
                ["GET", "HEAD", "POST"].map(str::to_owned).into()
            } else {
                methods
            },
            headers: header_names(validator, &step.headers),
            expose: header_names(validator, &step.expose),
            credentials,
            max_age: value!(step.max_age),
        })
    }

    fn results(&self) -> Vec<&str> {
        vec![REJECTED]
    }
}
