//! Which version, and which service, a request reaches.

use serde_json::json;

use cutover_test_support::*;

#[test]
fn the_measured_split_matches_the_weights() {
    let host = Host::new();
    host.deploy(web("v1 v2 v3").with("canary: {v2: 30, v3: 10%}"));
    host.split(get("/"))
        .assert_near(&[("v1", 60), ("v2", 30), ("v3", 10)]);
    assert_eq!(
        host.service("web")["traffic"],
        json!({"v1": 60, "v2": 30, "v3": 10})
    );

    host.deploy(web("v1 v2 v3").with("canary: {v2: 0.25}"));
    assert_eq!(
        host.service("web")["traffic"],
        json!({"v1": 99.75, "v2": 0.25})
    );
}

#[test]
fn a_change_of_weights_or_default_touches_no_container_and_no_listener() {
    let host = Host::new();
    host.deploy(web("v1 v2"));
    let fixed = || {
        (
            host.containers(),
            host.envoy_pid(),
            host.read_file("state/envoy/listeners.json"),
        )
    };
    let (load, before) = (host.load(), fixed());
    host.deploy(web("v1 v2").with("canary: {v2: 50}"));
    host.deploy(web("v2 v1"));
    host.assert_serves("v2");
    assert_eq!(fixed(), before);
    load.assert_flawless();
}

#[test]
fn the_header_selects_a_version_and_an_unknown_value_gets_the_ordinary_split() {
    let host = Host::new();
    host.deploy(web("v1 v2 v3").with("canary: {v2: 50}"));
    host.split(get("/").version("v3"))
        .assert_near(&[("v3", 100)]);
    host.split(get("/").version("v9"))
        .assert_near(&[("v1", 50), ("v2", 50)]);
    for response in host.responses(30, &get("/header/x-server-version").version("v9")) {
        assert_eq!(
            response.body,
            response.version(),
            "the application is told the chosen version"
        );
    }
}

#[test]
fn the_version_header_is_honoured_only_from_those_who_may_send_it() {
    let host = Host::new();
    let forwarded = |name| {
        get("/")
            .header(name, "v2")
            .header("x-forwarded-for", "192.0.2.7")
    };
    host.deploy(web("v1 v2"));
    assert_eq!(host.send(forwarded("x-server-version")).version(), "v1");

    host.deploy(web("v1 v2").with("versionHeader: {name: x-pick, from: [127.0.0.0/8]}"));
    assert_eq!(host.send(forwarded("x-pick")).version(), "v2");
    assert_eq!(host.send(get("/").version("v2")).version(), "v1");

    for refusing in ["{from: [192.0.2.0/24]}", "false"] {
        host.deploy(web("v1 v2").with(format!("versionHeader: {refusing}")));
        assert_eq!(
            host.send(get("/").version("v2")).version(),
            "v1",
            "with {refusing}"
        );
    }
}

#[test]
fn the_traffic_of_a_canary_that_is_not_ready_stays_with_the_default() {
    let host = Host::new();
    host.deploy(web("v1"));
    host.apply(
        web("v1 v2")
            .with("canary: {v2: 50}")
            .version("v2", "env: {APP_UNHEALTHY: 'true'}"),
    );
    until("v2 is starting", || {
        host.revision("v2")["instances"][0]["state"] == "starting"
    });
    host.split(get("/")).assert_near(&[("v1", 100)]);
    assert_eq!(host.send(get("/").version("v2")).version(), "v1");
    assert_eq!(host.service("web")["traffic"], json!({"v1": 100}));
}

#[test]
fn services_that_share_a_port_are_told_apart_by_host() {
    let host = Host::new();
    let shop = |version| {
        web(version)
            .with("name: shop")
            .with("hosts: [shop.example.com]")
    };
    host.deploy(web("rest"));
    let load = host.load();
    host.deploy(web("rest").and(shop("s1")));
    host.deploy(web("rest").and(shop("s2")));
    for (name, version) in [
        ("shop.example.com", "s2"),
        ("Shop.Example.com:8080", "s2"),
        ("example.com", "rest"),
    ] {
        assert_eq!(
            host.send(get("/").host(name)).version(),
            version,
            "for {name}"
        );
    }
    load.assert_flawless();
}

#[test]
fn the_application_gets_the_usual_forwarded_headers() {
    let host = Host::new();
    host.deploy(web("v1"));
    let seen = |name: &str| {
        host.send(get(&format!("/header/{name}")).host("shop.example.com"))
            .body
    };
    assert_eq!(seen("host"), "shop.example.com");
    assert_eq!(seen("x-forwarded-for"), "127.0.0.1");
    assert_eq!(seen("x-forwarded-proto"), "http");
    assert_ne!(seen("x-request-id"), "");
    assert_eq!(host.get("/env/CUTOVER_SERVICE").body, "web");
    assert_eq!(
        host.get("/env/CUTOVER_SOCKET").body,
        "/run/cutover/app.sock"
    );
}

#[test]
fn a_trailing_dot_and_an_offer_of_tls_change_nothing() {
    let host = Host::new();
    host.deploy(web("v1").with("hosts: [shop.example.com]"));
    let offer = get("/")
        .host("shop.example.com")
        .header("connection", "Upgrade")
        .header("upgrade", "TLS/1.2");
    for request in [get("/").host("shop.example.com."), offer] {
        assert_eq!(host.send(request).status, 200);
    }
}
