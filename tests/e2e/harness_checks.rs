//! Tests of the harness itself. A count of zero failures means something only if the harness can
//! detect a failure.

use std::process::Command;

use cutover_test_support::*;

fn app_on(port: u16, error_percent: &str) -> Process {
    let app = Command::new(app())
        .env("APP_LISTEN", port.to_string())
        .env("APP_ERROR_PERCENT", error_percent)
        .start();
    until("the application listens", || {
        get("/healthz").send(port).is_ok()
    });
    app
}

#[test]
fn the_load_counts_failed_requests_and_closed_connections() {
    let port = free_port();
    let app = app_on(port, "0");
    Load::start(port).assert_flawless();

    let load = Load::start(port);
    drop(app);
    let report = load.finish();
    assert!(
        report.closed > 0 && !report.failures.is_empty(),
        "{report:?}"
    );

    let _app = app_on(port, "50");
    let report = Load::start(port).finish();
    assert_eq!((report.failures.len(), report.closed), (report.sent / 2, 0));
}

#[test]
fn the_docker_proxy_relays_fails_and_hangs() {
    let mut host = Host::with_docker();
    let proxy = DockerProxy::install(&mut host);
    let listing = host.expand("-H unix://$DIR/docker.sock ps");
    docker(&listing).exits(0);
    proxy.inject(Fault::Fail("/containers/json"));
    docker(&listing).exits(1).says("injected");
    proxy.inject(Fault::Down);
    docker(&listing).exits(1);

    proxy.inject(Fault::Hang("/containers/json"));
    let before = proxy.count("/containers/json");
    let mut hung = Command::new("docker").args(listing.split(' ')).start();
    until("the listing arrives", || {
        proxy.count("/containers/json") > before
    });
    throughout(1, "the listing hangs", || hung.is_running());
    proxy.heal();
    hung.finish().exits(0);
}
