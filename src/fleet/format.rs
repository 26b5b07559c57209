//! The JSON envelope, `{"format": 1, "data": ...}`, around every value that a fleet stores.
//!
//! Hosts that run different versions of cutover share a store. So a new field needs a default, and
//! unknown fields are ignored.

use bytes::Bytes;
use serde::{
    Deserialize, Serialize,
    de::{DeserializeOwned, IgnoredAny},
};

use super::Error;

/// Raise this only for a change that an older host would misread. Older hosts then refuse the
/// value.
const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Envelope<T> {
    format: u32,
    data: T,
}

pub fn encode(data: &impl Serialize) -> Bytes {
    let envelope = Envelope {
        format: FORMAT,
        data,
    };
    // Serializing fails only for a map whose keys are not strings, and the fleet stores none.
    serde_json::to_vec(&envelope).unwrap_or_default().into()
}

/// `what` names the value in an error message.
pub fn decode<T: DeserializeOwned>(what: &str, bytes: &[u8]) -> Result<T, Error> {
    let damaged = |_| Error::Damaged(what.to_owned());
    // Read the format alone first, so that data of a newer format is not reported as damaged.
    let Envelope::<IgnoredAny> { format, .. } = serde_json::from_slice(bytes).map_err(damaged)?;
    if format > FORMAT {
        return Err(Error::NewerFormat {
            what: what.to_owned(),
            format,
        });
    }
    let envelope: Envelope<T> = serde_json::from_slice(bytes).map_err(damaged)?;
    Ok(envelope.data)
}
