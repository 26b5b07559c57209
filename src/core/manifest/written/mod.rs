//! What users write. The doc comments here are the descriptions in the JSON Schema.
//!
//! A value that can be judged alone is judged by its type. What depends on other values is left
//! to `check`.

/// Declares a type that is parsed from a scalar's text. `from Hidden` keeps the text out of errors.
macro_rules! scalar {
    ($(#[$doc:meta])* $name:ident($inner:ty) from $source:ty as $schema:ty, |$text:pat_param| $parse:expr) => {
        $(#[$doc])*
        #[derive(Clone, serde::Deserialize)]
        #[serde(try_from = "crate::manifest::written::Typed<Self>")]
        pub struct $name(pub $inner);

        impl crate::manifest::written::Scalar for $name {
            type Source = $source;
        }

        impl TryFrom<crate::manifest::written::Typed<$name>> for $name {
            type Error = crate::yaml::finding::Refusal;

            fn try_from(typed: crate::manifest::written::Typed<Self>) -> Result<Self, Self::Error> {
                let parse = |$text: $source| -> Result<$inner, Self::Error> { $parse };
                parse(typed.0).map(Self)
            }
        }

        impl schemars::JsonSchema for $name {
            fn inline_schema() -> bool {
                true
            }

            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
                generator.subschema_for::<$schema>()
            }
        }
    };
}

mod container;
mod docker;
mod gateway;
mod network;
mod pipeline;
mod quantities;
mod remote;
mod requests;
mod rollout;
mod service;
mod words;

pub use container::*;
pub use docker::*;
pub use gateway::*;
pub use network::*;
pub use pipeline::*;
pub use quantities::*;
pub use remote::*;
pub use requests::*;
pub use rollout::*;
pub use service::*;
pub use words::*;

use crate::yaml::{ScalarOr, finding::Refusal};

pub trait Scalar {
    type Source: serde::de::DeserializeOwned;
}

/// The text from which a `T` is parsed.
#[derive(serde::Deserialize)]
#[serde(transparent, bound = "")]
pub struct Typed<T: Scalar>(T::Source);

impl<T: Scalar> Typed<T> {
    pub fn new(text: T::Source) -> Self {
        Self(text)
    }
}

/// In the schema: a number, which may be quoted or have a unit.
type Numeric = ScalarOr<f64, String>;

/// Whether `text` is 1 to `longest` ASCII letters, digits and characters of `others`.
pub fn is_word(text: &str, others: &str, longest: usize) -> bool {
    (1..=longest).contains(&text.len())
        && text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || others.contains(c))
}

/// Passes on `text` if it `is_valid` as `what`.
fn accept(is_valid: bool, text: String, what: &str, hint: &str) -> Result<String, Refusal> {
    if is_valid {
        Ok(text)
    } else {
        Err(Refusal::not(&text, what, hint))
    }
}

/// Admits only the known keys to a schema, and those that start with `x-`.
fn closed(schema: &mut schemars::Schema) {
    schema.insert("additionalProperties".into(), false.into());
    schema.insert("patternProperties".into(), serde_json::json!({"^x-": true}));
}
