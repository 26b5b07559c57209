//! A taken port, a full disk, a read-only disk.

use std::net::TcpListener;

use rustix::process::Signal;

use cutover_test_support::*;

#[test]
fn a_taken_port_is_reported_and_is_used_once_it_is_free() {
    let host = Host::new();
    host.deploy(web("v1"));
    let load = host.load();
    let squatter = TcpListener::bind(("127.0.0.1", host.other_port)).unwrap();
    host.apply(web("v1").and(service("api", "a1").with("listen: 127.0.0.1:$OTHER_PORT")));
    until("the status names the port", || {
        let status = host.cutover("status").stdout;
        status.contains(&host.other_port.to_string()) && status.contains("in use")
    });
    host.cutover("wait --timeout 1s").exits(1);

    drop(squatter);
    host.await_converged();
    assert_eq!(get("/").send(host.other_port).unwrap().version(), "a1");
    load.assert_flawless();
}

#[test]
fn a_move_to_a_taken_address_of_the_same_port_keeps_the_old_one() {
    let host = Host::new();
    host.deploy(web("v1"));
    let (load, _squatter) = (
        host.load(),
        TcpListener::bind(("127.0.0.2", host.port)).unwrap(),
    );
    host.apply(web("v1").with("listen: 127.0.0.2:$PORT"));
    assert!(host.await_phase("web", "degraded").contains("in use"));
    host.assert_serves("v1");
    load.assert_flawless();
}

#[test]
fn a_port_that_is_taken_while_envoy_is_down_holds_up_no_other_service() {
    let host = Host::new();
    host.deploy(web("v1").and(service("api", "a1").with("listen: 127.0.0.1:$OTHER_PORT")));
    let envoy = host.envoy_pid();
    host.stop(Signal::TERM);
    signal(envoy, Signal::KILL);
    let mut squatter = None;
    until("the port is free", || {
        squatter = TcpListener::bind(("127.0.0.1", host.other_port)).ok();
        squatter.is_some()
    });
    host.start("");
    until("the port is named", || {
        host.service("api")["message"]
            .as_str()
            .unwrap()
            .contains("in use")
    });
    host.await_phase("web", "converged");
    drop(squatter);
    host.await_converged();
}

/// A host whose state directory is a small file system of its own.
fn on_small_disk() -> Host {
    let host = Host::new();
    let mount = host.shell("mkdir state; mount -t tmpfs -o size=16m,mode=0700 tmpfs state");
    assert!(
        mount.succeeded(),
        "cannot mount a tmpfs: run this test as root\n{}",
        mount.text()
    );
    host.defer("while umount --lazy state; do :; done");
    host
}

fn assert_survives(fault: &str, cause: &str, cure: &str) {
    let host = on_small_disk();
    host.deploy(web("v1 v2"));
    let (load, containers) = (host.load(), host.containers());
    host.shell(fault).exits(0);
    host.apply(web("v2"));
    until(&format!("the status says {cause:?}"), || {
        host.cutover("status").stdout.contains(cause)
    });
    host.cutover("wait --timeout 1s").exits(1);
    assert_eq!(host.containers(), containers);

    host.shell(cure).exits(0);
    until("the release has ended", || {
        host.is_converged() && host.serves("v2")
    });
    assert_eq!(host.containers(), [host.instance("v2")]);
    load.assert_flawless();
}

#[test]
fn a_full_disk_is_reported_and_nothing_is_lost() {
    assert_survives(
        "head -c 16M /dev/zero >state/filler || true",
        "No space left",
        "rm state/filler",
    );
}

#[test]
fn a_read_only_disk_is_reported_and_nothing_is_lost() {
    // The kernel refuses to remount a file system with files open for writing, so a read-only view covers it.
    assert_survives(
        "mount --bind -o ro state state",
        "Read-only",
        "umount --lazy state",
    );
}
