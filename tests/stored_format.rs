//! The current code reads every record that a released cutover wrote, and loses nothing of it.
//!
//! Many stored fields have `#[serde(default)]`. If one of them is renamed without `#[serde(rename)]`,
//! the record still loads, and the value is silently lost. So these tests write each record back
//! and compare it with the original. `tests/state-format-1/README.md` describes the records.

use std::fs;
use std::path::{Path, PathBuf};

use cutover::adapters::store;
use cutover::fleet::{
    FleetState, HookResult, Leader, Presence, Release, ReleaseRecord, StoredReport,
};
use cutover_core::base::ServiceName;
use cutover_core::manifest::Texts;
use cutover_core::state::layout::Layout;
use cutover_core::state::observed::OrderState;
use cutover_core::state::stored::{HostState, ServiceState, SettingsDigest};
use cutover_core::xds::File;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

/// The complete state directories among the fixtures.
const HOSTS: [&str; 4] = [".", "gateways", "services", "fleet-host"];

fn fixture(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/state-format-1")
        .join(path)
}

/// The JSON files under `directory`, at any depth.
fn records_under(directory: &Path) -> Vec<PathBuf> {
    let mut records = Vec::new();
    for entry in fs::read_dir(directory).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            records.extend(records_under(&path));
        } else if path
            .extension()
            .is_some_and(|extension| extension == "json")
        {
            records.push(path);
        }
    }
    records
}

/// The `data` of a record, which has the form `{"format": 1, "data": ...}`.
fn data_of(record: &str) -> Value {
    let mut record: Value = serde_json::from_str(record).unwrap();
    assert_eq!(record["format"], 1);
    record["data"].take()
}

fn read<T: DeserializeOwned>(path: &Path) -> T {
    serde_json::from_value(data_of(&fs::read_to_string(path).unwrap())).unwrap()
}

/// Lists the paths at which `written` lacks a key of `stored`, or has another value. Extra keys in
/// `written` are fine, because a later release may add fields.
fn differences(stored: &Value, written: &Value, path: &str) -> Vec<String> {
    let mut found = Vec::new();
    match (stored, written) {
        (Value::Object(stored), Value::Object(written)) => {
            for (key, value) in stored {
                let path = format!("{path}/{key}");
                match written.get(key) {
                    Some(written) => found.extend(differences(value, written, &path)),
                    None => found.push(format!("{path} is lost")),
                }
            }
        }
        (Value::Array(stored), Value::Array(written)) if stored.len() == written.len() => {
            for (index, (stored, written)) in stored.iter().zip(written).enumerate() {
                found.extend(differences(stored, written, &format!("{path}/{index}")));
            }
        }
        _ if stored != written => found.push(format!("{path} was {stored}, and is now {written}")),
        _ => {}
    }
    found
}

/// Reads `record` as a `T` and writes it back. Returns what went wrong.
fn round_trip<T: Serialize + DeserializeOwned>(name: &str, record: &str) -> Vec<String> {
    let stored = data_of(record);
    match serde_json::from_value::<T>(stored.clone()) {
        Ok(value) => differences(&stored, &json!(value), &format!("{name}: ")),
        Err(error) => vec![format!("{name} cannot be read: {error}")],
    }
}

#[test]
fn the_comparison_notices_a_renamed_key_even_if_its_value_is_null() {
    let stored = json!({"pin": null, "lanes": [{"v1": 1}]});
    let renamed = json!({"pinned": null, "lanes": [{"v1": 2}], "added": true});
    let mut found = differences(&stored, &renamed, "");
    found.sort();
    assert_eq!(found, ["/lanes/0/v1 was 1, and is now 2", "/pin is lost"]);
}

#[test]
fn every_record_of_a_state_directory_is_written_back_unchanged() {
    let root = fixture("");
    let records = records_under(&root);
    assert_eq!(records.len(), 87, "a fixture was added or removed");
    let mut problems = Vec::new();
    for path in records {
        let name = path.strip_prefix(&root).unwrap().to_str().unwrap();
        let (_, within_state) = name.split_once("state/").unwrap();
        let check = match within_state.split(['/', '-']).collect::<Vec<_>>()[..] {
            ["host.json"] => round_trip::<HostState>,
            ["services", ..] => round_trip::<(ServiceName, ServiceState)>,
            ["published", ..] => round_trip::<File>,
            ["acme", "order", _] => round_trip::<OrderState>,
            ["acme", "account", _] => round_trip::<instant_acme::AccountCredentials>,
            ["fleet", "release.json" | "good.json"] => round_trip::<Release>,
            ["fleet", "identity.json"] => round_trip::<String>,
            _ => panic!("{name} is no known kind of record"),
        };
        problems.extend(check(name, &fs::read_to_string(&path).unwrap()));
    }
    assert!(problems.is_empty(), "{problems:#?}");
}

#[test]
fn every_value_in_etcd_is_written_back_unchanged() {
    let lines = fs::read_to_string(fixture("etcd.txt")).unwrap();
    assert_eq!(lines.lines().count(), 61, "a fixture was added or removed");
    let mut problems = Vec::new();
    for line in lines.lines() {
        let (key, value) = line.split_once(' ').unwrap();
        let within_fleet = key.strip_prefix("/shop/").unwrap();
        let check = match within_fleet.split('/').collect::<Vec<_>>()[..] {
            ["head", "release"] => round_trip::<FleetState>,
            ["head", "conductor"] => round_trip::<Leader>,
            ["history", _] => round_trip::<ReleaseRecord>,
            ["releases", _, "0"] => round_trip::<Texts>,
            ["hosts", "live", _] => round_trip::<Presence>,
            ["hosts", "report", _] => round_trip::<StoredReport>,
            ["hooks", _, "result"] => round_trip::<HookResult>,
            ["hooks", _, "claim"] | ["acme", _] => round_trip::<String>,
            ["waves", _, _] | ["drafts", _] => round_trip::<u64>,
            _ => panic!("{key} is no known kind of key"),
        };
        problems.extend(check(key, value));
    }
    assert!(problems.is_empty(), "{problems:#?}");
}

#[test]
fn every_state_directory_opens_with_all_its_records() {
    for host in HOSTS {
        let layout = Layout::new(fixture(host));
        let stored = store::load(&layout).unwrap();
        assert!(stored.damaged.is_empty(), "{host}: {:?}", stored.damaged);
        assert_eq!(
            stored.state.services.len(),
            records_under(&layout.service_records()).len(),
            "{host}"
        );
        // Envoy's files are looked up by name, so each must still get the name that it is stored under.
        assert_eq!(
            stored.published.files().count(),
            records_under(&layout.published_records()).len(),
            "{host}"
        );
        for file in stored.published.files() {
            let path = layout.published_records().join(file.id().to_string());
            assert!(path.exists(), "{} should exist", path.display());
        }
    }
    let orders = store::load_orders(&Layout::new(fixture("gateways"))).unwrap();
    let is_issued: Vec<_> = orders
        .values()
        .map(|order| order.certificate.is_some())
        .collect();
    assert_eq!(is_issued, [true, false]);
}

#[test]
fn every_event_is_read_unchanged() {
    for host in HOSTS {
        let layout = Layout::new(fixture(host));
        let lines = fs::read_to_string(layout.events()).unwrap();
        let events = store::read_events(&layout).unwrap();
        assert_eq!(events.len(), lines.lines().count(), "{host}");
        for (line, event) in lines.lines().zip(events) {
            let mut written = json!(event);
            written["format"] = 1.into();
            let problems = differences(&serde_json::from_str(line).unwrap(), &written, host);
            assert!(problems.is_empty(), "{problems:#?}");
        }
    }
}

#[test]
fn a_host_keeps_its_rollout_pin_backends_and_gateway() {
    let state = store::load(&Layout::new(fixture("."))).unwrap().state;
    let service = |name: &str| &state.services[&ServiceName::from(name)];
    let rollout = service("web").rollout.as_ref().unwrap();
    assert_eq!(rollout.candidate.as_str(), "main-23cafd0ce4");
    assert_eq!(rollout.hold.as_ref().unwrap().candidate.sum.requests, 33);
    assert_eq!(
        service("worker").pin.as_ref().unwrap().to.as_str(),
        "main-2719a5bac2"
    );
    assert!(state.backends(&"legacy".into()).is_default(&"v1".into()));
    let objects: Vec<_> = state
        .host
        .objects
        .kept
        .keys()
        .map(|name| name.as_str())
        .collect();
    assert_eq!(
        objects,
        ["gateway/public", "pipeline/api", "pipeline/common"]
    );
}

/// If a stored definition hashed to another revision id, an upgrade would replace its containers.
#[test]
fn stored_definitions_still_hash_to_the_revisions_that_run() {
    for host in HOSTS {
        for path in records_under(&Layout::new(fixture(host)).service_records()) {
            let (_, state): (ServiceName, ServiceState) = read(&path);
            let service = state.definition.as_ref().unwrap();
            for (name, version) in &service.versions {
                let desired = &state.desired[name];
                let settings = SettingsDigest::of(service, name, version);
                assert_eq!(settings, desired.settings, "{name} in {}", path.display());
                let id = desired.revision.as_ref().unwrap();
                assert_eq!(settings.revision(name, state.revisions[id].image_id()), *id);
            }
        }
    }
}
