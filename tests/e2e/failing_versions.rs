//! A version crashes, turns unhealthy, or never starts.

use std::collections::BTreeSet;

use cutover_test_support::*;

#[test]
fn a_dead_canary_hands_its_requests_to_the_default_and_no_post_is_sent_twice() {
    let host = Host::new();
    host.deploy(web("v1 v2").with("canary: {v2: 50}").journaled());
    let load = Load::of(host.port, &[get("/"), get("/").version("v2"), post("/", 9)]);
    let mut in_flight = [get("/sleep/3000"), post("/sleep/60000", 0)].map(|request| {
        let mut connection = host.connect();
        connection
            .send_head(&request.version("v2").header("x-journal", "slow"))
            .unwrap();
        connection
    });
    until("v2 has both requests", || {
        host.journal_count("v2 GET slow") + host.journal_count("v2 POST slow") == 2
    });

    let dead = host.docker_on_instance("kill", "v2");
    let [rescued, lost] = in_flight
        .each_mut()
        .map(|connection| connection.receive().unwrap());
    assert_eq!((rescued.status, lost.status / 100), (200, 5));
    until("v2 is back", || {
        !host.containers().contains(&dead) && host.is_converged()
    });
    load.finish().assert_none_failed("GET");
    let mut seen = BTreeSet::new();
    for line in host.journal() {
        if let Some((_, id)) = line.split_once(" POST ") {
            assert!(seen.insert(id.to_owned()), "POST {id} was sent twice");
        }
    }
}

#[test]
fn envoy_alone_falls_back_while_no_controller_runs() {
    let host = Host::new();
    host.write(web("v1 v2").with("canary: {v2: 50}"));
    host.run("--once").exits(0);
    let load = Load::of(host.port, &[get("/"), get("/").version("v2")]);
    host.docker_on_instance("kill", "v2");
    host.assert_serves("v1");
    load.assert_flawless();
}

#[test]
fn a_dead_default_hands_its_requests_to_a_canary_but_not_to_a_header_only_version() {
    let host = Host::new();
    host.write(web("v1 v2 v3").with("canary: {v2: 1}"));
    host.run("--once").exits(0);
    let load = Load::of(host.port, &[get("/")]);
    host.docker_on_instance("kill", "v1");
    host.assert_serves("v2");
    load.assert_flawless();
    host.docker_on_instance("kill", "v2");
    assert_eq!(host.get("/").status, 503);
}

#[test]
fn a_canary_that_turns_unhealthy_loses_its_traffic_and_is_replaced() {
    let host = Host::new();
    host.deploy(web("v1 v2").with("canary: {v2: 50}"));
    let (load, ill) = (host.load(), host.instance("v2"));
    host.send(get("/health/off").version("v2"));
    host.await_phase("web", "degraded");
    until("v2 gets no requests", || {
        host.responses(30, &get("/"))
            .iter()
            .all(|response| response.version() == "v1")
    });
    assert_eq!(host.send(get("/").version("v2")).version(), "v1");
    until("v2 is replaced", || {
        !host.containers().contains(&ill) && host.is_converged()
    });
    host.split(get("/")).assert_near(&[("v1", 50), ("v2", 50)]);
    load.assert_flawless();
}

#[test]
fn a_crash_loop_backs_off_and_shows_the_exit_code_and_the_last_lines() {
    let host = Host::new();
    host.deploy(web("v1").journaled());
    let load = host.load();
    let crashing = web("v2")
        .journaled()
        .container("env: {APP_CRASH_AFTER: '0'}");
    host.apply(crashing.with("health: {path: /healthz, startTimeout: 10s}"));
    host.wait()
        .exits(1)
        .says("code 42")
        .says("crashing as asked");
    host.cutover("status").says("crashing as asked");
    // Without a backoff there would be about thirty starts in ten seconds.
    let starts = host.journal_count("v2 start");
    assert!((2..12).contains(&starts), "v2 was started {starts} times");
    load.assert_flawless();
}

#[test]
fn a_version_that_never_gets_healthy_leaves_the_old_one_serving_and_others_carry_on() {
    let host = Host::new();
    host.deploy(web("v1").and(service("api", "v1")));
    let load = host.load();
    let ill = web("v2")
        .container("env: {APP_UNHEALTHY: 'true'}")
        .with("health: {path: /healthz, startTimeout: 3s}");
    host.apply(ill.and(service("api", "v2")));
    host.cutover("wait web")
        .exits(1)
        .says("/healthz")
        .says("503")
        .says("v2 is starting");
    assert!(host.await_phase("web", "failed").contains("503"));
    host.cutover("wait api").exits(0);
    assert_eq!(host.service("api")["traffic"]["v2"], 100);
    host.assert_serves("v1");
    host.deploy(web("v3").and(service("api", "v2")));
    assert_eq!(host.containers().len(), 2);
    load.assert_flawless();
}

#[test]
fn an_image_that_cannot_be_pulled_leaves_the_old_version_serving() {
    let host = Host::new();
    host.deploy(web("v1"));
    let load = host.load();
    let absent = web("v2").container("image: '127.0.0.1:$OTHER_PORT/absent:1'");
    host.apply(absent.with("health: {startTimeout: 3s}"));
    host.wait().exits(1).says("absent:1");
    assert_eq!(
        host.controller_log().matches("web: pull ").count(),
        1,
        "a retry is no new step, and backs off"
    );
    host.assert_serves("v1");
    load.assert_flawless();
}

#[test]
fn the_health_check_accepts_any_status_below_500_or_the_statuses_it_is_given() {
    let host = Host::new();
    host.deploy(web("v1").without("health"));
    host.deploy(web("v2").with("health: {path: /status/302, status: [200, 300-399]}"));
    host.apply(web("v3").with("health: {path: /status/302, startTimeout: 2s}"));
    host.wait().exits(1).says("302");
    host.assert_serves("v2");
}
