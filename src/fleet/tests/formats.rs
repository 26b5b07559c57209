//! Format 1, as it exists in stores and state directories. Every later version must still read
//! these texts.

use cutover_core::manifest::Texts;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use crate::fleet::{
    Error, FleetState, Presence, Release, Stage,
    agent::HookResult,
    format::{decode, encode},
    leader::Leader,
    report::StoredReport,
};

const STATE: &str = r#"{
    "latest": {"number": 8, "id": "8-00c0ffee0008", "by": "ci@build", "at": "2026-03-01T10:00:00.000Z",
               "message": "faster search", "changes": "changes web", "digest": "9f86", "chunks": 1,
               "stage": "rolling", "wave": 2, "waves": 3, "pace": "paused", "promoted": {"web": {"step": 1, "wave": 1}}},
    "before": {"number": 6, "id": "6-00c0ffee0006", "by": "ci@build", "at": "2026-02-27T09:00:00.000Z",
               "message": "", "changes": "adds web", "digest": "60303", "chunks": 2, "stage": "finished", "hurried": false}}"#;

pub fn state() -> FleetState {
    round_trip(STATE)
}

/// Decodes `data`, and asserts that encoding the value gives the same JSON again.
#[track_caller]
fn round_trip<T: Serialize + DeserializeOwned>(data: &str) -> T {
    let stored = format!(r#"{{"format": 1, "data": {data}}}"#);
    let value = decode("it", stored.as_bytes()).unwrap();
    assert_eq!(
        serde_json::from_slice::<Value>(&encode(&value)).unwrap(),
        stored.parse::<Value>().unwrap()
    );
    value
}

#[test]
fn everything_that_is_stored_keeps_its_form() {
    assert_eq!(state().assigned_release(Some(3)).unwrap().number, 6);
    round_trip::<Stage>(r#"{"stage": "failed", "reason": "aborted by ci@build"}"#);
    round_trip::<Stage>(r#"{"stage": "superseded"}"#);
    round_trip::<FleetState>(&STATE.replace(
        r#""wave": 2,"#,
        r#""wave": 2, "restores": 5, "substitutes": {"web-2": 1}, "patience": {"secs": 60, "nanos": 0},"#,
    ));
    round_trip::<Texts>(r#"{"web.yaml": "kind: Service\n"}"#);
    round_trip::<Release>(
        r#"{"number": 8, "id": "8-00c0ffee0008", "texts": {"web.yaml": "kind: Service\n"}}"#,
    );
    round_trip::<Leader>(r#"{"host": "web-1", "run": "00c0ffee"}"#);
    round_trip::<HookResult>(
        r#"{"host": "web-1", "release": 8, "recipe": "fd61", "failure": "exited with code 1"}"#,
    );
    round_trip::<Presence>(
        r#"{"id": "00c0ffee", "address": "10.0.0.7", "drained": false, "services": {"web": {"port": 8080, "ready": ["v1"]}}}"#,
    );
    round_trip::<StoredReport>(
        r#"{"at": "2026-03-01T10:00:02.000Z", "labels": {"role": "web"}, "release": 8, "releaseId": "8-00c0ffee0008",
            "phase": "waiting", "message": "web: paused", "drained": false,
            "traffic": {"web": {"v1": 99.5, "v2": 0.5}}, "steps": {"web": 1}}"#,
    );
    // A number is the value of a host's wave and of a draft's marker. A string is the value of a
    // hook's claim and of a host's identity.
    round_trip::<u32>("2");
    round_trip::<String>(r#""web-1""#);
}

#[test]
fn a_new_field_is_ignored_and_a_new_format_is_refused() {
    let extended = br#"{"format": 1, "data": {"host": "a", "run": "b", "since": 3}}"#;
    assert_eq!(decode::<Leader>("it", extended).unwrap().host, "a");
    assert!(matches!(
        decode::<u32>("it", br#"{"format": 2, "data": {}}"#),
        Err(Error::NewerFormat { format: 2, .. })
    ));
}
