//! Conditions on a request, as users write them.
//!
//! The doc comments here become the descriptions in the JSON Schema, which users read in their
//! editors.

use schemars::JsonSchema;
use serde::Deserialize;

use super::Pattern;
use crate::{
    manifest::values::{Flag, HeaderName, HeaderValue, accept, closed, is_word, scalar},
    yaml::{Entries, Field, Hidden, List, ListOr, ScalarOr},
};

/// One value, any of several, or a test.
pub type TextTest = ScalarOr<HeaderValue, ListOr<List<HeaderValue>, TextKeys>>;

pub type HeaderTests = Entries<HeaderName, TextTest>;

/// A test of a value. It has one of these keys.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = closed)]
pub struct TextKeys {
    /// The start of the value.
    pub prefix: Field<HeaderValue>,
    /// A regular expression for the whole value.
    pub regex: Field<Regex>,
    /// `true`: any value will do.
    pub present: Field<Flag>,
}

/// Whether a request's path can begin so once it is normalised.
pub fn is_normal_path(text: &str) -> bool {
    text.starts_with('/')
        && !["//", "/./", "/../", "?", "#"]
            .iter()
            .any(|part| text.contains(part))
}

scalar!(Regex(Pattern) from Hidden as String, |Hidden(text)| Pattern::parse(&text));
scalar!(Method(String) from String as String, |text| {
    let is_valid = is_word(&text, "-", 32) && text == text.to_ascii_uppercase();
    accept(is_valid, text, "a method", "write it in capitals, like `GET`")
});
