//! The building blocks of the raw types, which describe what users write.
//!
//! serde has no notion of a position, and stops at the first error. These types get around both by
//! asking for a newtype named [`LOCATED`]. The deserializer responds with a sequence: line, column,
//! width, shape, and then the value. The value is missing if it has been reported as invalid.

use std::{borrow::Cow, fmt, marker::PhantomData};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{
    Deserialize, Deserializer,
    de::{Error, MapAccess, SeqAccess, Visitor},
};

use crate::yaml::finding::Span;

pub const LOCATED: &str = "$located";
pub const HIDDEN: &str = "Hidden";
pub const SCALAR: u32 = 0;
pub const LIST: u32 = 1;
pub const MAP: u32 = 2;

/// A value with its position. It is in one of three states: unset, valid, or set but invalid. An
/// invalid value has already been reported.
#[derive(Debug)]
pub struct Field<T> {
    at: Option<Span>,
    value: Option<T>,
}

pub type List<T> = Vec<Field<T>>;

/// A mapping whose keys the user chooses, in the order in which they were written.
#[derive(Debug)]
pub struct Entries<K, V>(pub Vec<(Field<K>, Field<V>)>);

/// A setting that has a short form, which is a scalar, and a long form.
#[derive(Debug, JsonSchema)]
#[schemars(untagged, inline)]
pub enum ScalarOr<S, T> {
    Scalar(S),
    Other(T),
}

/// A setting that is either a list or something else.
#[derive(Debug, JsonSchema)]
#[schemars(untagged, inline)]
pub enum ListOr<L, T> {
    List(L),
    Other(T),
}

/// Text that may be a secret, so that no error may show it.
#[derive(Deserialize)]
pub struct Hidden(pub String);

impl<T> Field<T> {
    /// The value, if it is set and valid.
    pub fn get(&self) -> Option<&T> {
        self.value.as_ref()
    }

    /// The position of the value, or `None` if it is not set.
    pub fn span(&self) -> Option<Span> {
        self.at
    }

    /// The position of the value. If it is not set, this is the position of the file as a whole.
    pub fn at(&self) -> Span {
        self.at.unwrap_or_default()
    }

    pub fn is_set(&self) -> bool {
        self.at.is_some()
    }

    /// Whether the value is set, and has been reported as invalid.
    pub fn is_invalid(&self) -> bool {
        self.is_set() && self.value.is_none()
    }

    /// This field if it is set, even to an invalid value, and otherwise `other`.
    pub fn or<'a>(&'a self, other: &'a Self) -> &'a Self {
        if self.is_set() { self } else { other }
    }

    /// The value and its position, if it is set and valid.
    pub fn located(&self) -> Option<(&T, Span)> {
        self.value.as_ref().zip(self.at)
    }
}

impl<T> Field<List<T>> {
    /// The valid items.
    pub fn items(&self) -> impl Iterator<Item = (&T, Span)> {
        self.value.iter().flatten().filter_map(Field::located)
    }
}

impl<T> Field<ScalarOr<T, List<T>>> {
    /// The valid items. A single scalar counts as a list of one.
    pub fn items(&self) -> Vec<(&T, Span)> {
        match &self.value {
            Some(ScalarOr::Scalar(item)) => vec![(item, self.at())],
            Some(ScalarOr::Other(items)) => items.iter().filter_map(Field::located).collect(),
            None => Vec::new(),
        }
    }

    /// Whether it was written as `[]`.
    pub fn is_empty_list(&self) -> bool {
        matches!(&self.value, Some(ScalarOr::Other(items)) if items.is_empty())
    }
}

impl<K, V> Entries<K, V> {
    /// The valid entries, with the position of each key.
    pub fn valid(&self) -> impl Iterator<Item = (&K, &V, Span)> {
        self.0
            .iter()
            .filter_map(|(key, value)| Some((key.get()?, value.get()?, key.at())))
    }
}

impl<K, V> Field<Entries<K, V>> {
    pub fn entries(&self) -> impl Iterator<Item = (&K, &V, Span)> {
        self.value.iter().flat_map(Entries::valid)
    }

    /// Whether it was written as `{}`.
    pub fn is_empty_mapping(&self) -> bool {
        self.value
            .as_ref()
            .is_some_and(|entries| entries.0.is_empty())
    }
}

impl<T> Default for Field<T> {
    fn default() -> Self {
        Self {
            at: None,
            value: None,
        }
    }
}

/// A type whose deserialization needs the position and the shape of its value.
trait Located<'de>: Sized {
    fn read<A: SeqAccess<'de>>(at: Span, shape: u32, rest: A) -> Result<Option<Self>, A::Error>;
}

struct LocatedVisitor<T>(PhantomData<T>);

impl<'de, T: Located<'de>> Visitor<'de> for LocatedVisitor<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a value with its position")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut seq: A) -> Result<T, A::Error> {
        let mut next = || seq.next_element::<u32>().map(Option::unwrap_or_default);
        let at = Span {
            line: next()?,
            column: next()?,
            width: next()?,
        };
        let shape = next()?;
        // An error with an empty message means that the real error has already been reported.
        T::read(at, shape, seq)?.ok_or_else(|| A::Error::custom(""))
    }
}

impl<'de, T: Deserialize<'de>> Located<'de> for Field<T> {
    fn read<A: SeqAccess<'de>>(at: Span, _: u32, mut rest: A) -> Result<Option<Self>, A::Error> {
        Ok(Some(Self {
            at: Some(at),
            value: rest.next_element()?,
        }))
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Field<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_newtype_struct(LOCATED, LocatedVisitor(PhantomData))
    }
}

macro_rules! chosen_by_shape {
    ($name:ident::$variant:ident if $shape:ident) => {
        impl<'de, S: Deserialize<'de>, T: Deserialize<'de>> Located<'de> for $name<S, T> {
            fn read<A: SeqAccess<'de>>(
                _: Span,
                shape: u32,
                mut rest: A,
            ) -> Result<Option<Self>, A::Error> {
                Ok(match shape {
                    $shape => rest.next_element()?.map(Self::$variant),
                    _ => rest.next_element()?.map(Self::Other),
                })
            }
        }

        impl<'de, S: Deserialize<'de>, T: Deserialize<'de>> Deserialize<'de> for $name<S, T> {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserializer.deserialize_newtype_struct(LOCATED, LocatedVisitor(PhantomData))
            }
        }
    };
}
chosen_by_shape!(ScalarOr::Scalar if SCALAR);
chosen_by_shape!(ListOr::List if LIST);

impl<'de, K: Deserialize<'de>, V: Deserialize<'de>> Visitor<'de> for Entries<K, V> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a mapping")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(entry) = map.next_entry()? {
            self.0.push(entry);
        }
        Ok(self)
    }
}

impl<'de, K: Deserialize<'de>, V: Deserialize<'de>> Deserialize<'de> for Entries<K, V> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

/// Implements `JsonSchema` with a schema that is inlined wherever the type is used.
macro_rules! inline_schema {
    ($type:ty, [$($generics:tt)*], |$generator:pat_param| $schema:expr) => {
        impl<$($generics)*> JsonSchema for $type {
            fn inline_schema() -> bool {
                true
            }

            fn schema_name() -> Cow<'static, str> {
                std::any::type_name::<Self>().into()
            }

            fn json_schema($generator: &mut SchemaGenerator) -> Schema {
                $schema
            }
        }
    };
}
inline_schema!(Field<T>, [T: JsonSchema], |generator| generator.subschema_for::<T>());
inline_schema!(
    Hidden,
    [],
    |_| json_schema!({"type": ["string", "number", "boolean"]})
);
inline_schema!(Entries<K, V>, [K, V: JsonSchema], |generator| {
    json_schema!({"type": "object", "additionalProperties": generator.subschema_for::<V>()})
});
