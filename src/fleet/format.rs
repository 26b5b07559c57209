//! The envelope of everything that a fleet stores. Hosts of different versions share a store, so a
//! new field needs a default, and unknown fields are ignored.

use bytes::Bytes;
use serde::{
    Deserialize, Serialize,
    de::{DeserializeOwned, IgnoredAny},
};

use super::Error;

/// Raise it only for a change that an older host must not misread.
const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Envelope<T> {
    format: u32,
    data: T,
}

pub fn encode(data: &impl Serialize) -> Bytes {
    // It fails only for a map whose keys are not text.
    serde_json::to_vec(&Envelope {
        format: FORMAT,
        data,
    })
    .unwrap_or_default()
    .into()
}

/// `what` names it in an error.
pub fn decode<T: DeserializeOwned>(what: &str, bytes: &[u8]) -> Result<T, Error> {
    let damaged = |_| Error::Damaged(what.to_owned());
    match serde_json::from_slice::<Envelope<IgnoredAny>>(bytes)
        .map_err(damaged)?
        .format
    {
        format if format > FORMAT => Err(Error::Newer {
            what: what.to_owned(),
            format,
        }),
        _ => Ok(serde_json::from_slice::<Envelope<T>>(bytes)
            .map_err(damaged)?
            .data),
    }
}
