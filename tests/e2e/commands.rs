//! `plan`, `validate`, `render`, `run --once`, `wait`, `status` and `down`.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;

use rustix::process::Signal;
use serde_json::Value;

use cutover_test_support::*;

fn steps_of_web(report: &Value) -> Vec<String> {
    let steps = report["steps"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|step| step["service"] == "web");
    steps
        .map(|step| format!("{} {}", step["action"], step["text"]))
        .collect()
}

#[test]
fn the_steps_that_plan_prints_are_the_steps_that_run_takes() {
    let host = Host::new();
    for manifest in [
        web("v1"),
        web("v1 v2").with("canary: {v2: 5}"),
        web("v2 v1"),
        web("v2"),
        web("v2").container("env: {MODE: other}"),
    ] {
        host.write(&manifest);
        let containers = host.containers();
        let planned = steps_of_web(&host.plan("--json").exits(1).json());
        assert!(!planned.is_empty());
        assert_eq!(host.containers(), containers, "a plan changes nothing");
        assert_eq!(
            planned,
            steps_of_web(&host.run("--once --json").exits(0).json()),
            "for\n{manifest}"
        );
        assert_eq!(
            host.plan("--json").exits(0).json()["steps"],
            serde_json::json!([])
        );
    }
    host.assert_serves("v2");
}

#[test]
fn a_plan_names_the_field_that_forces_a_replacement_and_never_a_variables_value() {
    let host = Host::new();
    host.deploy(web("v1").container("env: {TOKEN: old-hush}"));
    host.write_file("next.yaml", web("v1").container("env: {TOKEN: new-hush}"));
    for command in ["plan", "plan --json", "plan --diff", "run --dry-run"] {
        host.cutover(&format!("{command} -f next.yaml"))
            .exits(1)
            .says("TOKEN")
            .omits("hush")
            .omits("\x1b");
    }
    host.cutover("plan --diff -f next.yaml").says("@@");
    assert_eq!(host.get("/env/TOKEN").body, "old-hush");
}

#[test]
fn validate_and_render_need_neither_docker_nor_envoy() {
    let host = Host::bare();
    host.write(web("v1 v2").with("canary: {v2: 5}"));
    host.cutover("validate").exits(0);
    host.cutover("render")
        .exits(0)
        .says(&host.port.to_string())
        .says("virtual_hosts");
    for command in ["validate", "render"] {
        let piped = host
            .command(&format!("{command} -f -"))
            .stdin(File::open(host.path(host.source)).unwrap())
            .output();
        assert!(piped.as_ref().unwrap().status.success(), "{piped:?}");
    }
    assert!(!host.path("state").exists());
}

#[test]
fn validate_checks_a_temporary_file_as_if_it_were_at_its_destination() {
    let host = Host::bare();
    host.write_file("etc/app.env", "A=1\n");
    host.write_file("tmp/upload", web("v1").container("envFile: app.env"));
    host.cutover("validate -f tmp/upload --as etc/web.yaml")
        .exits(0);
}

#[test]
fn all_errors_in_a_manifest_are_reported_at_once_and_nothing_changes() {
    let host = Host::new();
    host.write(
        web("v1")
            .with("canery: {v1: 5}")
            .with("drain: {timeout: soon}"),
    );
    for output in [
        host.cutover("validate"),
        host.cutover("render"),
        host.plan(""),
        host.run("--once"),
    ] {
        output
            .exits(2)
            .says("desired.yaml:5")
            .says("canery")
            .says("`canary`")
            .says("desired.yaml:6")
            .says("soon");
    }
    assert!(host.containers().is_empty() && host.envoy_processes().is_empty());
}

#[test]
fn status_names_the_directory_where_no_controller_has_run() {
    let host = Host::bare();
    host.cutover("status")
        .exits(2)
        .says(&host.expand("$DIR/state"));
    host.cutover("status --state-dir $DIR/elsewhere")
        .exits(2)
        .says(&host.expand("$DIR/elsewhere"));
}

#[test]
fn status_reports_what_runs_also_after_the_controller_has_stopped() {
    let host = Host::new();
    host.deploy(web("v1"));
    let (status, revision) = (host.status(), host.revision("v1"));
    assert_eq!(status["converged"], true);
    assert_eq!(status["owner"], host.owner);
    assert_eq!(host.envoy_processes(), [host.envoy_pid()]);
    assert!(
        status["envoy"]["version"]
            .as_str()
            .unwrap()
            .starts_with("1.")
    );
    assert_eq!(status["services"][0]["phase"], "converged");
    assert_eq!(revision["role"], "default");
    assert_eq!(
        [
            &revision["weight"],
            &revision["replicas"],
            &revision["ready"]
        ],
        [100, 1, 1]
    );
    assert_eq!(revision["image"], host.image);
    assert_eq!(revision["imageId"], inspect(&host.image)["Id"]);
    assert_eq!(revision["instances"][0]["id"], host.instance("v1"));

    let mut watch = host.command("status --watch").start();
    host.deploy(web("watched"));
    until("status --watch shows the release", || {
        watch.output().stdout.contains("watched")
    });
    host.stop(Signal::KILL);
    assert_eq!(host.status()["controller"]["running"], false);
    host.cutover("status").exits(0).says("watched");
}

#[test]
fn wait_waits_for_a_controller_that_is_still_starting() {
    let host = Host::new();
    host.write(web("v1"));
    let mut wait = host.command("wait web --timeout 60s").start();
    until("`wait` says why it waits", || {
        wait.output().stderr.contains("waiting for a controller")
    });
    host.start("");
    wait.finish().exits(0);
    host.assert_serves("v1");
}

#[test]
fn only_the_owner_can_open_the_state_and_its_sockets() {
    let host = Host::new();
    host.deploy(web("v1"));
    for name in ["state", "state/admin.sock", "state/control.sock"] {
        let mode = fs::metadata(host.path(name)).unwrap().permissions().mode();
        assert_eq!(mode & 0o077, 0, "{name} has mode {mode:o}");
    }
}

#[test]
fn down_removes_all_that_its_state_directory_owns_and_nothing_else() {
    let (host, neighbour) = (Host::new(), Host::new());
    host.deploy(web("v1"));
    neighbour.deploy(web("v1"));
    let (load, containers) = (neighbour.load(), neighbour.containers());
    host.cutover("down").exits(2).says("controller");
    host.stop(Signal::TERM);

    let mut download = host.connect();
    download.send_head(&get("/events/20")).unwrap();
    download.await_response().unwrap();
    host.cutover("down").exits(0);
    assert_eq!(
        download.receive().unwrap().body.matches("data:").count(),
        20,
        "down drains first"
    );
    assert!(host.containers().is_empty() && host.envoy_processes().is_empty());
    host.cutover("down").exits(0);
    assert_eq!(neighbour.containers(), containers);
    load.assert_flawless();
}

#[test]
fn wait_fails_for_a_release_that_is_withdrawn_before_it_serves() {
    let host = Host::new();
    host.deploy(web("v1"));
    host.write(web("v2").container("env: {APP_UNHEALTHY: 'true'}"));
    let mut wait = host.command("wait").start();
    until("`wait` follows v2", || {
        wait.output().stderr.contains("starting v2")
    });
    host.deploy(web("v1"));
    wait.finish().exits(1).says("withdrew");
}

#[test]
fn a_changed_health_check_must_pass_before_the_host_is_converged() {
    let host = Host::new();
    host.deploy(web("v1"));
    host.write(web("v1").with("health: {path: /status/404, interval: 200ms}"));
    host.cutover("wait --timeout 3s").exits(1).says("404");
    host.assert_serves("v1");
}

#[test]
fn down_makes_and_deletes_nothing_where_no_controller_has_run() {
    let host = Host::bare();
    host.write_file("project/envoy/mine.json", "{}");
    for dir in ["project", "typo"] {
        host.cutover(&format!("down --state-dir {dir}"))
            .exits(0)
            .says("no controller has ever run");
    }
    assert!(host.path("project/envoy/mine.json").exists() && !host.path("typo").exists());
}
