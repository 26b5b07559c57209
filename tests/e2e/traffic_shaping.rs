//! `sticky`, `warmup` and `mirror`.

use std::collections::BTreeSet;

use cutover_test_support::*;

fn sticky(by: &str, weight: u8) -> Service {
    web("v1 v2")
        .with(format!("sticky: {{{by}}}"))
        .with(format!("canary: {{v2: {weight}}}"))
}

fn versions(responses: &[Response]) -> BTreeSet<&str> {
    responses.iter().map(Response::version).collect()
}

#[test]
fn raising_the_weight_only_moves_users_toward_the_canary() {
    let host = Host::new();
    let on_canary = || {
        let mut connection = host.connect();
        let mut is_on_canary = |user: &u32| {
            connection
                .send(&get("/").header("x-user", &user.to_string()))
                .unwrap()
                .version()
                == "v2"
        };
        (0..400).filter(&mut is_on_canary).collect::<BTreeSet<_>>()
    };
    let mut earlier = BTreeSet::new();
    for weight in [5, 25, 50] {
        host.deploy(sticky("header: x-user", weight));
        let users = on_canary();
        assert_eq!(users, on_canary(), "users stay on their version");
        assert!(
            users.is_superset(&earlier) && users.len() > earlier.len(),
            "at {weight}%"
        );
        earlier = users;
    }
    assert!(
        (150..250).contains(&earlier.len()),
        "{} of 400 users are on the canary",
        earlier.len()
    );
}

#[test]
fn a_sticky_cookie_is_issued_to_everyone_and_keeps_the_version() {
    let host = Host::new();
    host.deploy(sticky("cookie: seat", 30));
    host.split(get("/")).assert_near(&[("v1", 70), ("v2", 30)]);
    for _ in 0..30 {
        let first = host.get("/");
        let cookie = first.header("set-cookie").split(';').next().unwrap();
        assert!(cookie.starts_with("seat="), "{first:?}");
        assert_eq!(
            versions(&host.responses(10, &get("/").header("cookie", cookie))),
            [first.version()].into()
        );
    }
}

#[test]
fn one_address_stays_on_one_version() {
    let host = Host::new();
    host.deploy(sticky("sourceIp: true", 50));
    let responses: Vec<_> = (0..30).map(|_| host.get("/")).collect();
    assert_eq!(versions(&responses).len(), 1);
}

#[test]
fn warmup_ramps_up_a_new_instances_weight() {
    let host = Host::new();
    let warming = |replicas: u8| {
        web("v1")
            .with("warmup: 12s")
            .container(format!("replicas: {replicas}"))
    };
    host.deploy(warming(1));
    let old = host.instance("v1");
    host.assert_serves("v1");
    host.apply(warming(2));
    let to_new = || {
        host.responses(200, &get("/"))
            .iter()
            .filter(|response| response.instance() != old)
            .count()
    };
    until("the new instance gets requests", || to_new() > 0);
    let at_first = to_new();
    assert!(
        at_first < 65,
        "the new instance got {at_first} of 200 requests at once"
    );
    until("it has its full weight", || to_new() > 85);
}

#[test]
fn a_mirror_gets_copies_whose_responses_are_discarded_and_whose_errors_are_shown() {
    let host = Host::new();
    host.deploy(
        web("v1 v2")
            .journaled()
            .with("mirror: {v2: 50}")
            .version("v2", "env: {APP_ERROR_PERCENT: '100'}"),
    );
    host.split(get("/").header("x-journal", "copy"))
        .assert_near(&[("v1", 100)]);
    until("the errors are shown", || {
        host.revision("v2")["errors"].as_u64() >= Some(400)
    });
    let copies = host.journal_count("v2 GET copy");
    assert!(
        (400..600).contains(&copies),
        "{copies} of 1000 requests were copied"
    );
    assert_eq!(host.revision("v2")["role"], "mirror");

    host.stop(rustix::process::Signal::TERM);
    host.docker_on_instance("kill", "v1");
    assert_eq!(host.get("/").status, 503, "a mirror is never a fallback");
}
