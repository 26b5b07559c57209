//! The `access` step: allows or blocks a request by its address, path, query and headers.

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::StepType;
use crate::{
    manifest::{
        requests::{Fields, Pattern, header_tests, path_pattern, refuse_empty_tests, text_pattern},
        validator::{Validator, values},
        values::Range,
    },
    yaml::{Field, List, ScalarOr, finding::Span},
};

/// The keys as users write them. The doc comments become the descriptions in the JSON Schema.
pub mod raw {
    use schemars::JsonSchema;
    use serde::Deserialize;

    use crate::{
        manifest::{
            requests::raw::{HeaderTests, TextTest},
            values::{Label, OneOrMore, Range, closed},
        },
        yaml::{Entries, Field, List, ScalarOr},
    };

    /// Lists of address ranges and rules.
    #[derive(Default, Deserialize, JsonSchema)]
    #[serde(default, rename_all = "camelCase")]
    #[schemars(transform = closed)]
    pub struct Access {
        /// If set, a request must match one of these.
        pub allow: Field<List<ScalarOr<Range, AccessRule>>>,
        /// A request that matches one of these is blocked, whatever `allow` says.
        pub deny: Field<List<ScalarOr<Range, AccessRule>>>,
    }

    /// Matches a request that passes all of its keys.
    #[derive(Default, Deserialize, JsonSchema)]
    #[serde(default, rename_all = "camelCase")]
    #[schemars(transform = closed)]
    pub struct AccessRule {
        /// The client's address ranges.
        pub from: Field<OneOrMore<Range>>,
        /// The path, without the query.
        pub path: Field<TextTest>,
        /// The first value of each of these parameters.
        pub query: Field<Entries<Label, TextTest>>,
        /// Headers.
        pub headers: Field<HeaderTests>,
    }
}

/// The result for a request that the rules do not allow.
pub const BLOCKED: &str = "blocked";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Access {
    /// Unless it is empty, a request must match one.
    pub allow: Vec<AccessRule>,
    pub deny: Vec<AccessRule>,
}

/// All that is set must match, and something is.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct AccessRule {
    pub from: Vec<IpNet>,
    pub path: Option<Pattern>,
    pub query: Fields,
    pub headers: Fields,
}

impl StepType for Access {
    type Raw = raw::Access;

    fn validate(
        validator: &mut Validator,
        step: &Self::Raw,
        at: Span,
        _pipeline: &str,
    ) -> Option<Self> {
        if !step.allow.is_set() && !step.deny.is_set() {
            validator.refuse(at, "this step checks nothing", "add `allow` or `deny`");
        }
        if step.allow.get().is_some_and(Vec::is_empty) {
            validator.refuse(
                step.allow.at(),
                "`allow` is empty",
                "add a range or a rule, or use `respond` to refuse all",
            );
        }
        Some(Access {
            allow: access_rules(validator, &step.allow),
            deny: access_rules(validator, &step.deny),
        })
    }

    fn results(&self) -> Vec<&str> {
        vec![BLOCKED]
    }
}

fn access_rules(
    validator: &mut Validator,
    field: &Field<List<ScalarOr<Range, raw::AccessRule>>>,
) -> Vec<AccessRule> {
    let (mut ranges, mut rules) = (Vec::new(), Vec::new());
    for (item, at) in field.items() {
        match item {
            ScalarOr::Scalar(range) => ranges.push(range.0),
            ScalarOr::Other(rule) => rules.push(access_rule(validator, rule, at)),
        }
    }
    validator.at_most(256, rules.len(), "rules", field.at());
    if !ranges.is_empty() {
        rules.push(AccessRule {
            from: ranges,
            ..AccessRule::default()
        });
    }
    rules
}

fn access_rule(validator: &mut Validator, written: &raw::AccessRule, at: Span) -> AccessRule {
    validator.refuse_empty_list(&written.from);
    refuse_empty_tests(validator, &written.query);
    refuse_empty_tests(validator, &written.headers);
    let query = written.query.entries();
    let rule = AccessRule {
        from: values!(written.from),
        query: query
            .filter_map(|(name, test, at)| {
                Some((name.0.clone(), text_pattern(validator, test, at)?))
            })
            .collect(),
        path: written
            .path
            .located()
            .and_then(|(test, at)| path_pattern(validator, test, at)),
        headers: header_tests(validator, &written.headers),
    };
    if !(written.from.is_set()
        || written.path.is_set()
        || written.query.is_set()
        || written.headers.is_set())
    {
        validator.refuse(
            at,
            "this rule tests nothing",
            "give it `from`, `path`, `query` or `headers`",
        );
    }
    rule
}
