//! `events` and `notify`.

use std::net::TcpListener;

use cutover_test_support::*;

#[test]
fn events_record_what_changed_and_outlive_the_controller() {
    let host = Host::new();
    host.deploy(web("v1"));
    host.deploy(web("v2"));
    let events = host.events();
    assert!(events.iter().all(|event| {
        ["time", "kind", "message"]
            .iter()
            .all(|key| event[key].is_string())
    }));
    let mentions = |version| {
        events
            .iter()
            .position(|e| e["service"] == "web" && e["message"].as_str().unwrap().contains(version))
    };
    assert!(
        mentions("v1").is_some() && mentions("v1") < mentions("v2"),
        "{events:#?}"
    );
    host.restart();
    assert!(host.events().starts_with(&events));
    host.cutover("events").exits(0).says("v2");
}

#[test]
fn each_rollout_event_is_posted_and_a_refused_notice_is_tried_again() {
    let host = Host::new();
    let (receiver, slack) = (Mock::responding(503, ""), Mock::responding(200, "ok"));
    let notify = format!(
        "notify: [{{url: '{}'}}, {{url: '{}', format: slack}}]",
        receiver.url, slack.url
    );
    let keys = format!("steps: [{{weight: 50, approve: true}}], analysis: false, {notify}");
    let await_notice = |kind: &str, version: &str| {
        until(&format!("{kind} of {version} is delivered"), || {
            receiver
                .received()
                .iter()
                .filter(|notice| notice.response_status == 200)
                .map(|notice| &notice.body)
                .any(|notice| {
                    notice["kind"] == kind
                        && notice["service"] == "web"
                        && notice["revision"].to_string().contains(version)
                })
        });
    };
    host.deploy(rolling("v1", &keys));
    host.apply(rolling("v2", &keys));
    until("a notice is refused", || !receiver.received().is_empty());
    receiver.respond_with(200, "");
    await_notice("rolloutStarted", "v2");
    await_notice("approvalAwaited", "v2");
    host.cutover("promote web").exits(0);
    await_notice("rolloutPassed", "v2");

    host.apply(rolling("v3", &keys));
    await_notice("approvalAwaited", "v3");
    host.cutover("abort web").exits(0);
    await_notice("rolloutFailed", "v3");
    host.cutover("rollback web").exits(0);
    await_notice("rolledBack", "v");
    assert!(
        slack.received()[0].body["text"]
            .as_str()
            .unwrap()
            .contains("web")
    );
}

#[test]
fn a_receiver_that_never_answers_does_not_hold_up_a_rollout() {
    let host = Host::new();
    let _silent = TcpListener::bind(("127.0.0.1", host.other_port)).unwrap();
    let keys = "steps: [{weight: 50}], analysis: false, notify: [{url: 'http://127.0.0.1:$OTHER_PORT/hush'}]";
    host.deploy(rolling("v1", keys));
    host.deploy(rolling("v2", keys));
    host.assert_serves("v2");
    assert!(
        !host.controller_log().contains("gave up"),
        "the rollout has waited for every try"
    );

    let refusing = Mock::responding(400, "");
    host.deploy(rolling(
        "v3",
        &keys.replace("http://127.0.0.1:$OTHER_PORT", &refusing.url),
    ));
    until("a notice is given up", || {
        host.controller_log().contains("gave up")
    });
    assert!(
        !host.controller_log().contains("hush"),
        "a webhook's path is often its secret"
    );
}
