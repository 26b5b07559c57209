//! `tests/state-format-1` holds the records and events that a real controller left. Hosts have such
//! directories, so it is never written again: a new format gets a fixture of its own.

use cutover_core::state::stored::Settings;
use serde_json::{Value, json};

use super::*;

fn format_1() -> Layout {
    Layout::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/state-format-1"))
}

/// A field may be added. One that is renamed would take its default in silence, and fails here.
#[track_caller]
fn assert_kept(stored: &Value, read: &Value, place: &str) {
    match (stored, read) {
        (Value::Object(fields), Value::Object(_)) => {
            fields
                .iter()
                .for_each(|(key, value)| assert_kept(value, &read[key], &format!("{place}/{key}")));
        }
        (Value::Array(stored), Value::Array(read)) if stored.len() == read.len() => {
            stored
                .iter()
                .zip(read)
                .for_each(|(stored, read)| assert_kept(stored, read, place));
        }
        _ => assert_eq!(stored, read, "{place}"),
    }
}

#[test]
fn a_format_1_directory_opens_whole_and_loses_no_value() {
    let layout = format_1();
    let Stored {
        state: remembered,
        published,
        damaged,
    } = load(&layout).unwrap();
    assert!(damaged.is_empty(), "{damaged:?}");
    assert_eq!(
        (remembered.services.len(), published.files().count()),
        (4, 4)
    );

    let data = |path: &Path| {
        serde_json::from_slice::<Value>(&fs::read(path).unwrap()).unwrap()["data"].take()
    };
    assert_kept(
        &data(&layout.host_record()),
        &json!(remembered.host),
        "host",
    );
    for (name, memory) in &remembered.services {
        assert_kept(
            &data(&service_record(&layout, name)),
            &json!([name, memory]),
            name.as_str(),
        );
    }
    for file in published.files() {
        assert_kept(
            &data(&published_record(&layout, &file)),
            &json!(file),
            &file.id().to_string(),
        );
    }

    let (lines, events) = (
        fs::read_to_string(layout.events()).unwrap(),
        read_events(&layout).unwrap(),
    );
    assert_eq!(events.len(), lines.lines().count());
    for (line, event) in lines.lines().zip(events) {
        let mut event = json!(event);
        event["format"] = 1.into();
        assert_kept(&serde_json::from_str(line).unwrap(), &event, "events");
    }
}

#[test]
fn a_format_1_directory_keeps_its_rollout_pin_backends_and_gateway() {
    let remembered = load(&format_1()).unwrap().state;
    let service = |name: &str| &remembered.services[&ServiceName::from(name)];
    let rollout = service("web").rollout.as_ref().unwrap();
    assert_eq!(rollout.candidate.as_str(), "main-23cafd0ce4");
    assert_eq!(rollout.hold.as_ref().unwrap().candidate.sum.requests, 33);
    assert_eq!(
        service("worker").pin.as_ref().unwrap().to.as_str(),
        "main-2719a5bac2"
    );
    assert!(
        remembered
            .backends(&"legacy".into())
            .is_default(&"v1".into())
    );
    let objects: Vec<_> = remembered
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

#[test]
fn format_1_definitions_still_ask_for_the_revisions_that_run() {
    for memory in load(&format_1()).unwrap().state.services.values() {
        let service = memory.definition.as_ref().unwrap();
        let (name, version) = service.versions.first_key_value().unwrap();
        let id = memory.desired[name].revision.as_ref().unwrap();
        assert_eq!(
            Settings::of(service, name, version).revision(name, memory.revisions[id].image_id()),
            *id
        );
    }
}
