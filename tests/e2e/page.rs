//! The page, in a real browser. Its screenshots are left in target/screenshots.

use std::net::TcpListener;
use std::path::Path;

use rustix::process::Signal;

use cutover_test_support::*;

const MARKUP: &str = "<img src=x onerror=alert(1)>";
const TOKEN: &str = "0123456789abcdef";

#[test]
fn the_page_follows_a_rollout_in_light_and_dark_and_on_a_phone() {
    let (host, mut browser) = (Host::new(), Browser::start());
    host.tag(&host.image, &format!("shop-{}:1.4.0", host.port));
    host.tag(&host.image, &format!("shop-{}:1.5.0", host.port));
    let steps = "steps: [{weight: 5}, {weight: 25, approve: true}, {weight: 50, hold: 5m}], \
                 analysis: {minRequests: 20, latencyFloor: 10s}";
    let release = |version: &str, delay: u8| {
        let keys =
            format!("image: 'shop-$PORT:{version}.0', replicas: 2, env: {{APP_DELAY_MS: {delay}}}");
        rolling(&format!("v{version}"), steps).version(&format!("v{version}"), keys)
    };
    let worker = service("worker", "main")
        .worker()
        .container("image: 'shop-$PORT:1.4.0'");
    host.write(release("1.4", 30).and(&worker));
    host.start("--http $OTHER_PORT");
    host.wait().exits(0);
    let origin = host.expand("http://127.0.0.1:$OTHER_PORT/");
    browser.open(&origin);
    browser.await_text(".split", "100% v1.4");

    let load = host.load();
    host.write(release("1.5", 18).and(&worker));
    browser.await_text(".steps .current", "25%awaiting approval");
    browser.await_text(".steps .done", "5%");
    browser.await_text(".split", "25% v1.5");
    browser.await_text(".verdict", "analysis: pass the new revision failed 0");
    browser.await_text("td .ready", &host.instances("web", "v1.5")[0]);
    browser.await_text("#events", "rollout started");
    let lines = "[...document.querySelectorAll('path.line')].filter(line => line.getBBox().width > 20).length";
    until("three charts have a line for each version", || {
        browser.evaluate(lines) == 6
    });

    let mut backgrounds = Vec::new();
    for (name, width, height, scheme) in [
        ("light", 1200, 760, "light"),
        ("dark", 1200, 760, "dark"),
        ("phone", 375, 1500, "light"),
    ] {
        browser.emulate(width, height, scheme);
        browser.screenshot(&Path::new(ROOT).join(format!("target/screenshots/{name}.png")));
        assert_eq!(
            browser.evaluate("document.documentElement.scrollWidth"),
            width,
            "{name} scrolls sideways"
        );
        backgrounds.push(browser.evaluate("getComputedStyle(document.body).backgroundColor"));
    }
    assert_ne!(backgrounds[0], backgrounds[1]);
    load.assert_flawless();
    assert_eq!(browser.errors, [""; 0]);
    assert!(
        browser.requests.iter().all(|url| url.starts_with(&origin)),
        "{:?}",
        browser.requests
    );

    host.stop(Signal::TERM);
    browser.await_text("#offline", "does not answer");
}

#[test]
fn the_page_takes_a_token_shows_markup_as_text_and_holds_no_secret() {
    let (host, mut browser) = (Host::new(), Browser::start());
    host.write_file("token", TOKEN);
    host.write_file("app.env", "FROM_FILE=hunter2-file");
    let manifest = service("constructor", "v1")
        .container("env: {PASSWORD: hunter2-inline}")
        .container("envFile: app.env")
        .with("rollout: {notify: [{url: 'http://127.0.0.1:$PORT/hunter2-url'}]}")
        .and(
            service("x", "v1")
                .with(format!("name: '{MARKUP}'"))
                .worker(),
        );
    host.write(&manifest);
    host.start("--http $OTHER_PORT --http-token-file token");
    host.wait().exits(0);
    browser.open(&host.expand(format!("http://anyone:{TOKEN}@127.0.0.1:$OTHER_PORT/")));
    browser.await_text(".card h2", MARKUP);
    browser.await_text(".card h2", "constructor");

    host.write(
        manifest
            .replace("env: {PASSWORD", "evn: {PASSWORD")
            .replace("hunter2-inline", "hunter2-new"),
    );
    browser.await_text("#troubles", "Rejected: desired.yaml, line");
    browser.emulate(1200, 760, "light");
    browser.screenshot(&Path::new(ROOT).join("target/screenshots/rejected.png"));
    assert_eq!(
        browser.evaluate("document.querySelectorAll('main img').length"),
        0
    );
    assert_eq!(browser.errors, [""; 0]);
    for path in ["/state.json", "/metrics"] {
        let response = get(path)
            .header("authorization", &format!("Bearer {TOKEN}"))
            .send(host.other_port)
            .unwrap();
        assert!(
            response.body.contains("constructor") && !response.body.contains("hunter2"),
            "{response:?}"
        );
    }
}

#[test]
fn the_page_shows_a_gateway_that_cannot_listen() {
    let (host, mut browser) = (Host::without_docker(), Browser::start());
    let _squatter = TcpListener::bind(("127.0.0.1", host.port)).unwrap();
    host.write(
        "{kind: Gateway, name: public, listen: '127.0.0.1:$PORT', routes: [{pipeline: hello}]}
---
{kind: Pipeline, name: hello, steps: [{respond: {status: 200}}]}",
    );
    host.start("--http $OTHER_PORT");
    browser.open(&host.expand("http://127.0.0.1:$OTHER_PORT/"));
    browser.await_text(
        "#objects tr",
        &host.expand("gateway/publicdegraded127.0.0.1:$PORTcannot listen"),
    );
    browser.await_text("#objects tr", "pipeline/hello");
    browser.await_text("#summary", "degraded");
    until("the icon is drawn", || {
        browser.evaluate("document.images[0].naturalWidth > 0") == true
    });
    browser.emulate(1200, 500, "light");
    browser.screenshot(&Path::new(ROOT).join("target/screenshots/gateway.png"));
    assert_eq!(browser.errors, [""; 0]);
}

#[test]
fn the_page_shows_the_fleets_hosts_and_survives_a_store_outage() {
    let (mut etcd, mut browser) = (Etcd::start(1), Browser::start());
    let (host, other) = (Host::without_docker(), Host::without_docker());
    let (_app, url) = (host.start_app("v1"), etcd.url("shop"));
    let manifest = web("v1")
        .endpoint("v1", "unix:$DIR/v1.sock")
        .with("listen: '127.0.0.1:${node.labels.port}'");
    let join = |host: &Host, flags: &str| {
        host.command(&format!(
            "run -f {url} {} --label port=$PORT {flags}",
            host.envoy_flags
        ))
        .start()
    };
    let _controllers = (
        join(&host, "--node alpha --http $OTHER_PORT"),
        join(&other, "--node beta"),
    );
    host.write(manifest);
    host.cutover(&format!("doctor -f {url}"))
        .exits(1)
        .says("cannot get a release");
    host.cutover(&format!("publish --to {url}")).exits(0);
    host.await_serves("v1");
    other.await_serves("v1");
    other.cutover("drain --settle 0s").exits(0);

    browser.open(&host.expand("http://127.0.0.1:$OTHER_PORT/"));
    browser.await_text("#fleet tr", "alphaconvergedrelease 1web: 100% v1");
    browser.await_text("#fleet tr", "betaconvergeddrained");
    browser.emulate(1200, 760, "dark");
    browser.screenshot(&Path::new(ROOT).join("target/screenshots/fleet.png"));
    etcd.kill(0);
    browser.await_text("#fleet", "unknown");
    browser.await_text(".split", "100% v1");
    assert_eq!(browser.errors, [""; 0]);
}
