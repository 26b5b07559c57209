//! `cutover drain` on one host. With an ingress in front, see `ingress`.

use cutover_test_support::*;

#[test]
fn a_drain_ends_with_the_last_request_and_lasts_until_it_is_undone() {
    let host = Host::without_docker();
    let _app = host.start_app("v1");
    host.cutover("drain").exits(2).says("no controller");
    host.deploy(web("v1").endpoint("v1", "unix:$DIR/v1.sock"));
    assert_eq!(host.status()["drained"], false);

    let load = host.load();
    host.cutover("drain --timeout 3500ms")
        .exits(1)
        .says("still coming");
    load.assert_flawless();

    let held = host.hold_request();
    host.cutover("drain --settle 0s --timeout 300ms")
        .exits(1)
        .says("in flight");
    let drain = host.command("drain --settle 200ms").start();
    drop(held);
    drain.finish().exits(0).says("requests have ended");

    host.restart();
    assert_eq!(host.status()["drained"], true);
    host.cutover("status").says("undrain");
    host.cutover("undrain").exits(0);
    assert_eq!(host.status()["drained"], false);
}
