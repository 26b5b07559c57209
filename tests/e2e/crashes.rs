//! The controller dies, the host reboots, the stored state is damaged.

use std::time::Duration;
use std::{fs, thread};

use rustix::process::Signal;
use serde_json::Value;

use cutover_test_support::*;

#[test]
fn a_release_is_finished_whenever_the_controller_is_killed_in_it() {
    let host = Host::new();
    host.deploy(web("v0").journaled());
    let (load, envoy) = (host.load(), host.envoy_pid());
    for (release, millis) in (1..).zip([0, 10, 30, 60, 100, 150, 200, 300, 400, 550, 700, 1000]) {
        let version = format!("v{release}");
        host.write(web(&version).journaled());
        // This sleep waits for nothing. It varies the point in the release at which the crash happens.
        thread::sleep(Duration::from_millis(millis));
        host.restart();
        host.wait().exits(0);
        host.assert_serves(&version);
        assert_eq!(
            host.containers(),
            [host.instance(&version)],
            "killed after {millis} ms"
        );
        assert_eq!(
            host.journal_count(&format!("{version} start")),
            1,
            "killed after {millis} ms"
        );
    }
    assert_eq!(host.envoy_processes(), [envoy]);
    load.assert_flawless();
}

#[test]
fn a_drain_is_still_honoured_after_the_controller_is_killed() {
    let host = Host::new();
    host.deploy(web("v1"));
    let (old, held) = (host.instance("v1"), host.hold_request());
    host.apply(web("v2"));
    host.await_serves("v2");
    host.restart();
    throughout(3, "v1 runs for its request", || is_running(&old));
    drop(held);
    host.wait().exits(0);
    assert_eq!(host.containers(), [host.instance("v2")]);
}

#[test]
fn a_second_controller_on_the_same_state_directory_exits_2() {
    let host = Host::new();
    host.deploy(web("v1"));
    host.run("").exits(2).says(&host.expand("$DIR/state"));
    host.run("--once").exits(2);
    host.deploy(web("v2"));
}

#[test]
fn sigterm_leaves_everything_serving_and_a_converged_restart_writes_nothing() {
    let host = Host::new();
    host.deploy(web("v1"));
    let files = || {
        host.shell("find state/envoy state/state -type f -printf '%p %i %T@\n' | sort")
            .stdout
    };
    let snapshot = || (host.containers(), host.envoy_processes(), files());
    // After a release, removing the retired clusters is a later write. A first deploy has none.
    let (load, before) = (host.load(), snapshot());
    host.stop(Signal::TERM).exits(0);
    load.advance(200);
    host.start("");
    host.wait().exits(0);
    throughout(6, "nothing is written or replaced", || snapshot() == before);
    load.assert_flawless();
}

#[test]
fn after_a_reboot_everything_returns_from_the_state_directory_on_the_same_image() {
    let host = Host::new();
    let name = "127.0.0.1:$OTHER_PORT/web:latest";
    let image = host.derive_image(name, "ENV APP_VERSION=before");
    host.deploy(web("v1").container(format!("image: '{name}'")));
    let envoy = host.envoy_pid();
    host.stop(Signal::KILL);
    signal(envoy, Signal::KILL);
    host.docker_on_instance("kill", "v1");
    fs::remove_file(host.path(host.source)).unwrap();
    host.tag("$IMAGE", name);

    host.start("");
    host.await_serves("before");
    assert_eq!(inspect(&host.instance("v1"))["Image"], image);
    until("the dead container is gone", || {
        host.containers().len() == 1
    });
}

#[test]
fn damaged_state_is_set_aside_and_rebuilt_from_what_is_running() {
    let host = Host::new();
    host.deploy(web("v1 v2").with("canary: {v2: 50}"));
    let (load, containers) = (host.load(), host.containers());
    host.stop(Signal::KILL);
    let stored = host
        .shell("cat state/state/services/*.json")
        .exits(0)
        .json();
    assert!(matches!(stored, Value::Object(_)));
    host.shell("truncate -s 20 state/state/services/*.json state/state/published/*.json")
        .exits(0);

    host.start("");
    host.wait().exits(0);
    host.shell("ls state/state/services/*.damaged").exits(0);
    assert_eq!(host.containers(), containers);
    load.assert_flawless();
}
