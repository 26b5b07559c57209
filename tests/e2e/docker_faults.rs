//! Docker hangs, restarts or fails. The faults come from a proxy in front of its socket.

use cutover_test_support::*;

/// Starts a release during the fault. Asserts that traffic goes on, that nothing is removed, and
/// that the release finishes once the fault ends.
fn assert_survives(fault: Fault) {
    let mut host = Host::new();
    let proxy = DockerProxy::install(&mut host);
    host.deploy(web("v1"));
    let (load, old) = (host.load(), host.instance("v1"));
    proxy.inject(fault);
    host.apply(web("v2"));
    host.await_error("docker");
    host.cutover("wait --timeout 1s").exits(1);
    assert!(is_running(&old));

    proxy.heal();
    until("the release has ended", || {
        host.is_converged() && host.serves("v2")
    });
    assert_eq!(host.containers(), [host.instance("v2")]);
    load.assert_flawless();
}

#[test]
fn a_hung_docker_is_reported_and_nothing_is_lost() {
    assert_survives(Fault::Hang(""));
}

#[test]
fn a_restarting_docker_is_reported_and_nothing_is_lost() {
    assert_survives(Fault::Down);
}

#[test]
fn a_listing_that_fails_at_start_is_not_taken_for_an_empty_host() {
    let mut host = Host::new();
    let proxy = DockerProxy::install(&mut host);
    host.deploy(web("v1"));
    let (load, containers) = (host.load(), host.containers());
    proxy.inject(Fault::Fail("/containers/json"));
    host.restart();
    assert!(host.await_error("docker").contains("injected"));
    throughout(2, "the containers are as they were", || {
        host.containers() == containers
    });
    proxy.heal();
    host.await_converged();
    assert_eq!(host.containers(), containers);
    load.assert_flawless();
}

#[test]
fn a_failed_start_is_tried_again_and_leaks_no_container() {
    let mut host = Host::new();
    let proxy = DockerProxy::install(&mut host);
    proxy.inject(Fault::Fail("/start"));
    host.apply(web("v1"));
    until("the start was tried twice", || proxy.count("/start") >= 2);
    host.cutover("status").says("injected");
    proxy.heal();
    host.await_converged();
    assert_eq!(host.containers(), [host.instance("v1")]);
}

#[test]
fn a_container_exit_is_noticed_although_the_event_stream_was_cut() {
    let mut host = Host::new();
    let proxy = DockerProxy::install(&mut host);
    host.deploy(web("v1").worker());
    proxy.inject(Fault::Hang("/events"));
    until("the event stream is cut", || proxy.cut("/events") > 0);
    let dead = host.docker_on_instance("kill", "v1");
    proxy.heal();
    until("the worker is replaced", || {
        host.instances("web", "v1").iter().any(|id| *id != dead)
    });
    host.await_converged();
}

#[test]
fn a_change_of_weights_needs_no_docker() {
    let mut host = Host::new();
    let proxy = DockerProxy::install(&mut host);
    host.deploy(web("v1 v2"));
    proxy.inject(Fault::Hang(""));
    host.apply(web("v2 v1"));
    host.await_serves("v2");
}

#[test]
fn no_service_and_no_revert_waits_behind_a_pull() {
    let mut host = Host::new();
    let proxy = DockerProxy::install(&mut host);
    host.deploy(web("v1").and(service("api", "v1")));
    proxy.inject(Fault::Hang("/images/create"));
    host.apply(
        web("v2")
            .container("image: '127.0.0.1:$OTHER_PORT/slow:1'")
            .and(service("api", "v2")),
    );
    host.cutover("wait api").exits(0);
    host.cutover("status").says("pull");
    host.cutover("wait web --timeout 1s").exits(1).says("pull");
    host.deploy(web("v1").and(service("api", "v2")));
}
