//! The ways to inspect a host: `status`, `events`, `logs`, `exec` and the access log.

use std::fs;
use std::net::TcpListener;

use rustix::process::Signal;
use serde_json::Value;

use cutover_test_support::*;

#[test]
fn logs_shows_what_the_containers_printed() {
    let host = Host::new();
    host.deploy(web("v1 v2"));
    host.cutover("logs web")
        .exits(0)
        .says("v1 is starting")
        .says("v2 is starting");
    host.cutover("logs web --version v2")
        .exits(0)
        .says("v2 is starting")
        .omits("v1 is starting");
    host.cutover("logs nothing").exits(2).says("nothing");

    let mut following = host.command("logs web -f").start();
    until("the logs are followed", || {
        following.output().text().contains("v1 is starting")
    });
    host.cutover("exec web -- sh -c 'echo later >/proc/1/fd/1'")
        .exits(0);
    until("a later line shows", || {
        following.output().text().contains("later")
    });
}

#[test]
fn logs_has_the_log_excerpt_of_an_instance_that_is_gone() {
    let host = Host::new();
    host.deploy(web("v1"));
    host.apply(web("v2").container("command: [sh, -c, 'echo no database; exit 3']"));
    until("the loss is shown", || {
        host.cutover("logs web")
            .exits(0)
            .stderr
            .contains("of v2 exited with code 3; its last lines:\n  no database")
    });
    host.cutover("logs web --version v2")
        .exits(0)
        .says("no database");
    host.cutover("logs web --version v1")
        .exits(0)
        .omits("no database");
}

#[test]
fn a_gateway_that_cannot_listen_is_reported_by_status_wait_and_events() {
    let host = Host::without_docker();
    let _squatter = TcpListener::bind(("127.0.0.1", host.other_port)).unwrap();
    let gateway = "kind: Gateway\nname: admin\nlisten: 127.0.0.1:$OTHER_PORT\nroutes: [{redirect: {path: /}}]";
    host.apply(web("v1").endpoint("v1", "unix:$DIR/v1.sock").and(gateway));
    let mut waiting = host.command("wait").start();
    until("wait reports it", || {
        waiting
            .output()
            .stderr
            .contains("gateway/admin: cannot listen")
    });
    let notes = || {
        let table = host
            .cutover("status")
            .exits(0)
            .says(&host.expand("on 127.0.0.1:$OTHER_PORT"))
            .stdout;
        table.split_once("\n\n").unwrap().1.to_owned()
    };
    until("it leads the service that only starts", || {
        notes().starts_with("gateway/admin: cannot listen")
    });
    until("it has events", || {
        host.cutover("events gateway/admin")
            .stdout
            .contains("  gateway/admin: add it")
    });
    host.cutover("events admni")
        .exits(0)
        .says("No event is about admni");

    host.stop(Signal::TERM);
    assert!(notes().starts_with("host: no controller is running"));
    until("wait reports that", || {
        waiting.output().stderr.contains("waiting for a controller")
    });
    host.cutover("rollback web")
        .exits(2)
        .says("systemctl start cutover");
}

#[test]
fn a_host_with_a_gateway_and_no_service_is_ready_until_it_is_drained() {
    let host = Host::without_docker();
    host.write(
        "{kind: Gateway, name: old, listen: '127.0.0.1:$PORT', routes: [{redirect: {scheme: https}}]}",
    );
    host.start("--http $OTHER_PORT");
    host.wait().exits(0);
    let readyz = || get("/readyz").send(host.other_port).unwrap().status;
    assert_eq!(readyz(), 200);
    host.cutover("drain --settle 0s").exits(0);
    until("it is not ready", || readyz() == 503);
}

#[test]
fn exec_runs_in_an_instance_or_in_a_new_container_and_passes_on_the_exit_code() {
    let host = Host::new();
    host.deploy(web("v1").container("env: {MARK: inherited}"));
    let instance = host.instance("v1");
    let command = "-- sh -c 'hostname; echo $MARK; exit 7'";
    host.cutover(&format!("exec web {command}"))
        .exits(7)
        .says("inherited")
        .says(&instance);
    host.cutover(&format!("exec web --new {command}"))
        .exits(7)
        .says("inherited")
        .omits(&instance);
    assert_eq!(host.containers(), [instance]);
}

#[test]
fn the_access_log_has_a_json_line_for_each_request_and_is_rotated() {
    let host = Host::new();
    host.deploy(web("v1"));
    let logged = || {
        let id = host.get("/header/x-request-id").body;
        until("the request is logged", || {
            host.read_file("state/logs/access.log").contains(&id)
        });
        let log = host.read_file("state/logs/access.log");
        let line: Value =
            serde_json::from_str(log.lines().find(|line| line.contains(&id)).unwrap()).unwrap();
        assert_eq!(
            [&line["service"], &line["version"], &line["request_id"]],
            ["web", "v1", &id]
        );
        assert!(
            line["status"] == 200 && line["duration_ms"].is_number(),
            "{line}"
        );
    };
    logged();
    host.shell("truncate -s 1G state/logs/access.log").exits(0);
    until("the log is rotated", || {
        fs::metadata(host.path("state/logs/access.log")).is_ok_and(|log| log.len() < 1 << 20)
    });
    logged();
}
