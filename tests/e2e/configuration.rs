//! `envFile` and `secrets`.

use std::fs;

use cutover_test_support::*;

/// A host that serves with a variable and a secret whose values both begin with `hush`.
fn configured() -> Host {
    let host = Host::new();
    host.write_file("app.env", "A=hush-a\nB=hush-b\n");
    host.write_file("token", "hush-token");
    host.deploy(
        web("v1")
            .container("envFile: app.env")
            .container("secrets: {token: token}"),
    );
    host
}

fn secret(host: &Host) -> String {
    host.cutover("exec web -- cat /run/secrets/token")
        .exits(0)
        .stdout
}

#[test]
fn an_env_file_takes_the_usual_syntax_and_reordering_it_replaces_nothing() {
    let host = configured();
    let containers = host.containers();
    host.write_file(
        "app.env",
        "\u{feff}# a comment\r\nexport B='hush-b'\r\n\r\nA=\"hush-a\" # another\r\n",
    );
    host.wait().exits(0);
    assert_eq!(host.containers(), containers);
    assert_eq!(
        [host.get("/env/A").body, host.get("/env/B").body],
        ["hush-a", "hush-b"]
    );
}

#[test]
fn a_changed_env_file_or_secret_rolls_the_revision_and_no_value_is_shown() {
    let host = configured();
    let load = host.load();
    host.write_file("app.env", "A=hush-new\n");
    until("the new variable has taken effect", || {
        host.get("/env/A").body == "hush-new"
    });
    host.await_converged();
    let before = host.instance("v1");
    host.write_file("token", "hush-rotated");
    until("the instance is replaced", || {
        !host.containers().contains(&before)
    });
    assert_eq!(secret(&host), "hush-rotated");
    host.cutover("exec web -- touch /run/secrets/token")
        .exits(1)
        .says("read-only");
    load.assert_flawless();

    for command in [
        "status",
        "status --json",
        "events",
        "events --json",
        "render",
    ] {
        host.cutover(command).exits(0).omits("hush");
    }
    assert!(!host.controller_log().contains("hush"));
    assert!(
        !inspect(&host.instance("v1"))["Config"]["Labels"]
            .to_string()
            .contains("hush")
    );
    host.shell("grep -r hush state/envoy state/logs state/events.jsonl")
        .exits(1);
    host.stop(rustix::process::Signal::TERM);
    host.write_file("app.env", "A=hush-planned\n");
    host.write_file("token", "hush-planned");
    host.plan("--diff").exits(1).says("token").omits("hush");
}

#[test]
fn a_repaired_revision_gets_the_values_it_started_with() {
    let host = configured();
    let old = host.instance("v1");
    host.write_file("app.env", "A=newer\nAPP_UNHEALTHY=true\n");
    until("the new revision is starting", || {
        host.containers().len() == 2
    });
    host.write_file("token", "newer");
    host.restart();
    docker(&format!("rm -f {old}")).exits(0);
    host.await_serves("v1");
    assert_eq!(host.get("/env/A").body, "hush-a");
    assert_eq!(secret(&host), "hush-token");
}

#[test]
fn a_missing_file_is_a_clear_error_that_leaves_the_old_revision_serving() {
    let host = configured();
    let (load, containers) = (host.load(), host.containers());
    for name in ["app.env", "token"] {
        fs::rename(host.path(name), host.path("away")).unwrap();
        host.wait().exits(2).says(name);
        fs::rename(host.path("away"), host.path(name)).unwrap();
        host.wait().exits(0);
    }
    assert_eq!(host.containers(), containers);
    load.assert_flawless();
}
