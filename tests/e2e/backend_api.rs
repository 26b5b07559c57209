//! The backend API, as a deploy script uses it.

use std::os::unix::net::UnixListener;
use std::thread;

use rustix::process::Signal;

use cutover_test_support::*;

const WEB: &str = "kind: Service\nname: web\nlisten: 127.0.0.1:$PORT\nhealth: {interval: 200ms}\n";

fn with_api(api: &str) -> String {
    format!("{WEB}backendApi: {api}\n")
}

fn call(port: u16, request: Request) -> (u16, String) {
    let response = request.send(port).unwrap();
    (response.status, response.body)
}

fn edit(host: &Host, action: &str, fields: &str) -> (u16, String) {
    call(
        host.other_port,
        post_form(&format!("/backend/{action}"), &host.expand(fields)),
    )
}

fn list(host: &Host) -> String {
    call(host.other_port, get("/backend"))
        .1
        .replace(&host.expand("$DIR/"), "")
}

fn ok() -> (u16, String) {
    (200, "ok".into())
}

#[track_caller]
fn assert_refused((status, body): (u16, String), expected: u16, words: &str) {
    assert!(
        status == expected && body.contains(words),
        "wanted {expected} and {words:?}, got {status}: {body}"
    );
}

#[test]
fn a_script_releases_with_no_failed_request_and_each_call_returns_once_it_has_taken_effect() {
    let host = Host::without_docker();
    let _apps = [host.start_app("v1"), host.start_app("v2")];
    host.deploy(with_api("127.0.0.1:$OTHER_PORT"));
    assert_eq!((host.get("/").status, list(&host)), (503, String::new()));

    assert_eq!(
        edit(
            &host,
            "add",
            "version=v1&sock=$DIR/v1.sock&latest=1&deployer=ci"
        ),
        ok()
    );
    host.assert_serves("v1");
    let (load, held) = (host.load(), host.hold_request());
    assert_eq!(
        edit(&host, "add", "version=v2&sock=$DIR/v2.sock&hc=/healthz"),
        ok()
    );
    assert_eq!(host.send(get("/").version("v2")).version(), "v2");
    host.assert_serves("v1");
    assert_eq!(list(&host), "v1\tv1.sock\t*\nv2\tv2.sock\n");
    assert_refused(edit(&host, "remove", "version=v1"), 409, "default");

    assert_eq!(edit(&host, "update-latest", "version=v2"), ok());
    host.assert_serves("v2");
    let port = host.other_port;
    let removal = thread::spawn(move || call(port, post_form("/backend/remove", "version=v1")));
    until("v1 drains", || {
        host.service("web")["message"]
            .as_str()
            .unwrap()
            .contains("1 in flight")
    });
    assert!(!removal.is_finished());
    drop(held);
    assert_eq!(removal.join().unwrap(), ok());
    assert!(host.revision("v1").is_null());

    host.restart();
    host.wait().exits(0);
    assert_eq!(list(&host), "v2\tv2.sock\t*\n");
    for (action, fields) in [
        ("add", "version=v2&sock=unix:$DIR/v2.sock&hc=/healthz"),
        ("update-latest", "version=v2"),
        ("remove", "version=v1"),
    ] {
        assert_eq!(
            edit(&host, action, fields),
            (200, "no updates".into()),
            "{action}"
        );
    }
    host.plan("").exits(0);
    host.stop(Signal::TERM);
    assert!(host.is_converged());
    load.assert_flawless();
}

#[test]
fn it_works_beside_a_dead_version_a_rejected_manifest_and_a_damaged_record() {
    let host = Host::without_docker();
    let (v1, _v2) = (host.start_app("v1"), host.start_app("v2"));
    host.deploy(with_api("127.0.0.1:$OTHER_PORT"));
    assert_eq!(edit(&host, "add", "version=v1&sock=$DIR/v1.sock"), ok());
    drop(v1);
    host.await_phase("web", "degraded");
    host.write("kind: [");
    host.wait().exits(2);

    assert_eq!(
        edit(&host, "add", "version=v2&sock=$DIR/v2.sock&latest=1"),
        ok()
    );
    host.assert_serves("v2");
    assert_refused(
        edit(&host, "update-latest", "version=v1"),
        400,
        "not healthy",
    );
    assert_eq!(edit(&host, "remove", "version=v1"), ok());

    host.stop(Signal::TERM);
    host.write_file("state/state/host.json", "{");
    host.deploy(with_api("127.0.0.1:$OTHER_PORT"));
    assert_eq!(list(&host), "v2\tv2.sock\t*\n");
    host.assert_serves("v2");
}

#[test]
fn bad_fields_and_forbidden_sockets_are_refused_with_the_reason() {
    let mut host = Host::without_docker();
    host.set_env("DOCKER_HOST", host.expand("unix://$DIR/apps/engine.sock"));
    host.shell("mkdir apps apps-2").exits(0);
    let _apps = [
        host.start_app("apps/v1"),
        host.start_app("apps-2/v2"),
        host.start_app("apps/engine"),
    ];
    host.deploy(with_api(
        "{listen: '127.0.0.1:$OTHER_PORT', socketDirs: [apps]}",
    ));
    let _in_state = UnixListener::bind(host.path("state/own.sock")).unwrap();
    host.shell(
        "cd apps; touch file; ln -s engine.sock soft; ln engine.sock hard; ln -s ../state/own.sock in; ln -s ../apps-2/v2.sock out",
    )
    .exits(0);

    for (fields, status, words) in [
        ("sock=$DIR/apps/v1.sock", 400, "version is missing"),
        ("version=a%09b&sock=$DIR/apps/v1.sock", 400, "version: "),
        ("version=v1&sock=v1.sock", 400, "absolute path"),
        ("version=v1&sock=$DIR/apps/v1.sock&hc=healthz", 400, "hc: "),
        (
            "version=v1&sock=$DIR/apps/v1.sock&latest=maybe",
            400,
            "latest: ",
        ),
        (
            "version=v1&sock=$DIR/apps/v1.sock&hc=/status/500",
            400,
            "GET /status/500: 500",
        ),
        ("version=v1&sock=$DIR/apps/none", 400, "No such file"),
        ("version=v1&sock=$DIR/apps/file", 400, "not a socket"),
        ("version=v1&sock=$DIR/apps/engine.sock", 403, "Docker's"),
        ("version=v1&sock=$DIR/apps/soft", 403, "Docker's"),
        ("version=v1&sock=$DIR/apps/hard", 403, "Docker's"),
        ("version=v1&sock=$DIR/apps/in", 403, "state directory"),
        ("version=v1&sock=$DIR/apps/out", 403, "socketDirs"),
        (
            "version=v1&sock=$DIR/apps/../apps-2/v2.sock",
            403,
            "socketDirs",
        ),
    ] {
        assert_refused(edit(&host, "add", fields), status, words);
    }
    assert_refused(
        edit(&host, "update-latest", "version=v9"),
        404,
        "no version v9",
    );
    assert_refused(edit(&host, "delete", "version=v1"), 404, "/backend/remove");
    assert_refused(
        call(host.other_port, get("/backend/add")),
        405,
        "POST /backend/add",
    );
    let add = post_form(
        "/backend/add",
        &host.expand("version=v1&sock=$DIR/apps/v1.sock"),
    );
    assert_refused(
        call(host.other_port, add.clone().header("origin", "null")),
        403,
        "Origin",
    );
    assert_refused(
        call(host.other_port, add.clone().host("shop.example.com")),
        403,
        "Host",
    );
    assert_eq!(list(&host), "");
    assert_eq!(call(host.other_port, add), ok());
}

#[test]
fn off_loopback_it_needs_a_token_and_stays_closed_without_one() {
    let host = Host::without_docker();
    host.write(with_api("0.0.0.0:$OTHER_PORT"));
    host.run("").exits(2).says("needs a token");

    host.write(with_api("127.0.0.1:$OTHER_PORT"));
    host.cutover("plan")
        .exits(1)
        .says("answer 503: no version has been added");

    host.write_file("token", "\n");
    host.apply(with_api(
        "{listen: '127.0.0.1:$OTHER_PORT', tokenFile: token}",
    ));
    assert!(host.await_error("backendApi").contains("it is empty"));
    assert!(Connection::open(host.other_port).is_err());
    let _app = host.start_app("v1");
    let other = service("other", "v1").endpoint("v1", "unix:$DIR/v1.sock");
    host.write(format!("{}\n---\n{other}", host.read_file(host.source)));
    host.cutover("wait other --timeout 60s").exits(0);

    host.write_file("token", "first\n");
    host.wait().exits(0);
    let status = |token: &str| {
        call(
            host.other_port,
            get("/backend").header("authorization", token),
        )
        .0
    };
    assert_eq!(
        ["", "Bearer ", "Bearer firs", "Bearer first"].map(status),
        [401, 401, 401, 200]
    );
    host.write_file("token", "");
    assert_eq!(["Bearer first", "Bearer "].map(status), [503, 503]);
    assert!(host.await_error("backendApi").contains("it is empty"));
    host.write_file("token", "second");
    assert_eq!(["Bearer first", "Bearer second"].map(status), [401, 200]);

    let mut stalled = Connection::open(host.other_port).unwrap();
    stalled
        .send_head(&post("/backend/add", 9).header("authorization", "Bearer second"))
        .unwrap();
    assert_eq!(stalled.receive().unwrap().status, 408);
}
