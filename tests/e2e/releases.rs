//! Releases: a new version replaces the old one, and no request fails.

use rustix::process::Signal;
use tokio_tungstenite::tungstenite;

use cutover_test_support::*;

#[test]
fn twenty_replacements_under_load_fail_no_request_and_close_no_connection() {
    let host = Host::new();
    host.deploy(web("v0"));
    let load = host.load();
    for release in 1..=20 {
        let version = format!("v{release}");
        host.deploy(web(&version));
        host.assert_serves(&version);
        assert_eq!(host.containers(), [host.instance(&version)]);
        load.advance(10);
    }
    assert_eq!(load.assert_flawless().versions.len(), 21);
}

#[test]
fn streams_that_were_open_before_a_switch_run_to_their_end() {
    let host = Host::new();
    host.deploy(web("v1"));
    assert_streams_outlive_a_switch(&host, || host.apply(web("v2")));
    host.wait().exits(0);
    assert_eq!(host.containers(), [host.instance("v2")]);
}

fn assert_streams_outlive_a_switch(host: &Host, switch: impl FnOnce()) {
    let (mut socket, _) =
        tungstenite::client("ws://localhost/ws", host.connect().into_stream()).unwrap();
    let (mut idle, mut upload, mut download) = (host.connect(), host.connect(), host.connect());
    assert_eq!(idle.send(&get("/")).unwrap().version(), "v1");
    upload.send_head(&post("/", 10)).unwrap();
    upload.write("first").unwrap();
    // 17 seconds, which is past Envoy's default route timeout.
    download.send_head(&get("/events/170")).unwrap();
    download.await_response().unwrap();

    switch();
    host.await_serves("v2");
    assert_eq!(idle.send(&get("/")).unwrap().version(), "v2");
    assert!(
        !host.is_converged(),
        "converged while v1 still has requests in flight"
    );

    let downloaded = download.receive().unwrap();
    assert_eq!(
        (
            downloaded.version(),
            downloaded.body.matches("data:").count()
        ),
        ("v1", 170)
    );
    upload.write("later").unwrap();
    let uploaded = upload.receive().unwrap();
    assert_eq!(
        (uploaded.version(), &*uploaded.body),
        ("v1", "received 10 bytes")
    );
    socket.send("still there?".into()).unwrap();
    assert_eq!(socket.read().unwrap().to_string(), "v1 still there?");
}

#[test]
fn the_old_default_serves_until_the_new_one_is_healthy() {
    let host = Host::new();
    host.deploy(web("v1").journaled());
    let load = host.load();
    host.apply(
        web("v2")
            .journaled()
            .container("env: {APP_HEALTHY_IF: /journal/go}"),
    );
    until("v2 has started", || host.journal_count("v2 start") == 1);
    throughout(2, "v1 serves", || host.serves("v1") && !host.is_converged());
    assert_eq!(
        host.service("web")["traffic"],
        serde_json::json!({"v1": 100})
    );
    host.cutover("wait --timeout 200ms").exits(1);

    host.write_file("journal/go", "");
    host.wait().exits(0);
    host.assert_serves("v2");
    load.assert_flawless();
}

#[test]
fn editing_a_version_in_place_replaces_it_new_before_old() {
    let host = Host::new();
    let saying = |word: &str| {
        web("v1")
            .journaled()
            .container(format!("env: {{APP_VERSION: {word}}}"))
    };
    host.deploy(saying("old"));
    let load = host.load();
    host.deploy(saying("new"));
    host.assert_serves("new");
    load.assert_flawless();
    let mut journal = host.journal();
    journal.retain(|line| !line.contains("POST"));
    assert_eq!(journal, ["old start", "new start", "old SIGTERM"]);
}

#[test]
fn a_request_holds_up_a_retiring_instance_only_until_the_drain_timeout() {
    let host = Host::new();
    host.deploy(web("v1").with("drain: {timeout: 1s}"));
    let mut endless = host.hold_request();
    host.deploy(web("v2").with("drain: {timeout: 1s}"));
    assert_eq!(host.containers(), [host.instance("v2")]);
    assert!(endless.receive().is_err());
}

#[test]
fn a_third_release_in_the_middle_of_a_second_converges_with_no_failed_request() {
    let host = Host::new();
    host.deploy(web("v1"));
    let load = host.load();
    let held = host.hold_request();
    host.apply(web("v2").container("env: {APP_UNHEALTHY: 'true'}"));
    until("v2 is starting", || !host.instances("web", "v2").is_empty());
    host.apply(web("v3"));
    host.await_serves("v3");
    host.apply(web("v4"));
    host.await_serves("v4");
    drop(held);
    host.wait().exits(0);
    assert_eq!(host.containers(), [host.instance("v4")]);
    assert!(!load.assert_flawless().versions.contains("v2"));
}

#[test]
fn a_revert_in_the_middle_of_a_drain_converges_with_no_failed_request() {
    let host = Host::new();
    host.deploy(web("v1"));
    let (load, first, _held) = (host.load(), host.instance("v1"), host.hold_request());
    host.apply(web("v2"));
    host.await_serves("v2");
    host.deploy(web("v1"));
    host.assert_serves("v1");
    assert_eq!(
        host.containers(),
        [first],
        "the draining instance is taken back"
    );
    load.assert_flawless();
}

#[test]
fn a_host_with_only_endpoints_needs_no_docker() {
    let host = Host::without_docker();
    let (v1, _v2) = (host.start_app("v1"), host.start_app("v2"));
    host.deploy(web("v1").endpoint("v1", "unix:$DIR/v1.sock"));
    let load = host.load();
    host.deploy(web("v2").endpoint("v2", "unix:$DIR/v2.sock"));
    drop(v1);
    host.assert_serves("v2");
    load.assert_flawless();

    let tcp = Mock::responding(200, "over TCP");
    host.deploy(web("v3").endpoint("v3", tcp.url.trim_start_matches("http://")));
    assert_eq!(host.get("/").body, "over TCP");
    host.stop(Signal::TERM).exits(0);
    host.cutover("down").exits(0);
}
