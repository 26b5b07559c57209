//! A user's text is never interpreted, and an application stays in its own directory.

use cutover_test_support::*;

#[test]
fn odd_names_stay_as_typed_and_never_collide() {
    let host = Host::new();
    let long = format!("release/2026-12-25+hotfix@eu-{}", "x".repeat(30));
    let names = [
        "1.10", "1.1", "010", "no", "a.b", "a-b", "a_b", "a/b", &long,
    ];
    host.deploy(
        web(&names.join(" "))
            .with(format!("name: {}", "w".repeat(60)))
            .container("env: {N: 010}"),
    );
    for name in names {
        assert_eq!(host.send(get("/").version(name)).version(), name);
    }
    assert_eq!(
        host.send(get("/").version("aXb")).version(),
        "1.10",
        "a dot is not a wildcard"
    );
    assert_eq!(host.get("/env/N").body, "010");
}

#[test]
fn text_is_not_expanded_by_templates_or_by_envoy() {
    let host = Host::new();
    let text = r#"{{ 7 * 7 }} {% raw %} 100% %REQ(host)% "quoted" \n ${HOME}"#;
    let manifest = web("v1").container(format!("env: {{TEXT: '{text}'}}"));
    host.deploy(
        manifest
            .clone()
            .with("health: {path: '/healthz?a=%20', headers: {x-note: '100% %NOPE%'}}"),
    );
    assert_eq!(host.get("/env/TEXT").body, text);
    host.deploy(manifest.with(format!("maintenance: {{status: 503, body: '{text}'}}")));
    assert_eq!(host.get("/").body, text);
}

#[test]
fn a_containers_output_cannot_drive_the_terminal() {
    let host = Host::new();
    let command = r#"command: [sh, -c, 'printf "\033[2Jwiped\n"; exit 1']"#;
    host.apply(
        web("v1")
            .container(command)
            .with("health: {startTimeout: 2s}"),
    );
    host.wait().exits(1).says("wiped").omits("\x1b");
    host.cutover("status").says("wiped").omits("\x1b");
}

#[test]
fn a_symlink_in_place_of_an_applications_socket_is_never_followed() {
    let host = Host::new();
    let _other = host.start_app("other");
    host.deploy(web("v1").with("upstream: {keepAlive: false}"));
    for (version, target) in [("v2", "$DIR/other.sock"), ("v3", "$DIR/state/admin.sock")] {
        let command = format!(
            "command: [sh, -c, 'ln -s {target} $CUTOVER_SOCKET; APP_LISTEN=nowhere exec /app']"
        );
        host.apply(
            web(version)
                .container(command)
                .with("health: {startTimeout: 2s}"),
        );
        host.wait().exits(1).says("did not become healthy");
        host.assert_serves("v1");
    }

    host.deploy(web("v4").with("upstream: {keepAlive: false}"));
    host.shell(&format!(
        "docker exec {} ln -sf $DIR/other.sock /run/cutover/app.sock",
        host.instance("v4")
    ))
    .exits(0);
    throughout(6, "the link leads no request elsewhere", || {
        !host.serves("other")
    });
}
