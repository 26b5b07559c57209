//! Certificates from Pebble, the test authority of Let's Encrypt.

use std::process::Command;

use rustix::process::Signal;
use serde_json::json;

use super::tls::Authority;
use super::{curl, gateway, pipeline};
use cutover_test_support::*;

/// Applies a gateway that orders from Pebble. Gives Pebble, yet to be started, and its management port.
/// It looks for the answers to its challenges on `challenge_port`.
fn order(host: &Host, challenge_port: u16) -> (Command, u16) {
    let mut pebble = unpacked("pebble", "usr/bin/pebble");
    let (directory, management) = (free_port(), free_port());
    Authority::new(host, "root").issue(host, "pebble", "127.0.0.1");
    let settings = json!({"pebble": {
        "listenAddress": format!("127.0.0.1:{directory}"), "managementListenAddress": format!("127.0.0.1:{management}"),
        "certificate": "$DIR/pebble.pem", "privateKey": "$DIR/pebble.key",
        "httpPort": challenge_port, "tlsPort": host.port, "certificateValidityPeriod": 15,
    }});
    host.write_file("pebble.json", settings);
    let acme = json!({
        "email": "ops@example.com", "hosts": "localhost", "httpListen": "127.0.0.1:$OTHER_PORT",
        "directory": format!("https://127.0.0.1:{directory}/dir"), "ca": "root.pem",
    });
    host.apply(
        gateway(format!(
            "tls: {{acme: {acme}}}\nroutes: [{{pipeline: api}}]"
        )) + &pipeline("api", "[{respond: {body: hello}}]"),
    );
    pebble
        .arg("-config")
        .arg(host.path("pebble.json"))
        .env("PEBBLE_VA_NOSLEEP", "1");
    pebble
        .env("PEBBLE_WFE_NONCEREJECT", "0")
        .env("PEBBLE_AUTHZREUSE", "0");
    (pebble, management)
}

#[test]
fn a_failed_challenge_is_explained_and_not_tried_again_for_minutes_even_after_a_restart() {
    let host = Host::without_docker();
    let (mut pebble, _) = order(&host, free_port());
    let _pebble = pebble.start();
    let message = || {
        host.status()["gateways"][0]["message"]
            .as_str()
            .unwrap_or_default()
            .to_owned()
    };
    until("the challenge fails", || {
        message().contains("the challenge failed")
    });
    let first = message();
    let minutes = first
        .split("trying again in ")
        .nth(1)
        .and_then(|pause| pause.split_once('m')?.0.parse::<u32>().ok());
    assert!(first.contains("refused") && minutes >= Some(2), "{first}");

    host.restart();
    host.cutover("wait public --timeout 4s")
        .exits(1)
        .says(&first);
}

#[test]
fn a_certificate_is_issued_once_the_authority_answers_and_is_then_renewed() {
    let host = Host::without_docker();
    let (mut pebble, management) = order(&host, host.other_port);
    until("the failure is reported", || {
        let gateway = &host.status()["gateways"][0];
        gateway["phase"] == "degraded"
            && gateway["message"]
                .as_str()
                .unwrap()
                .contains("trying again in")
    });
    assert!(Connection::open(host.port).is_err());

    let pebble = pebble.start();
    host.wait().exits(0);
    curl(
        &host,
        &format!("--cacert root.pem -o issuer.pem https://127.0.0.1:{management}/roots/0"),
    )
    .unwrap();
    let through_redirect = "-L --cacert issuer.pem http://localhost:$OTHER_PORT/";
    until("HTTP leads to HTTPS", || {
        curl(&host, through_redirect).as_deref() == Some("hello 200")
    });

    let serial = || {
        let details = curl(&host, "-k -w '%{certs}' https://localhost:$PORT/").unwrap();
        details
            .lines()
            .find(|line| line.starts_with("Serial Number"))
            .unwrap()
            .to_owned()
    };
    let (first, listeners) = (serial(), host.read_file("state/envoy/listeners.json"));
    until("the certificate is renewed", || serial() != first);
    assert_eq!(host.read_file("state/envoy/listeners.json"), listeners);
    assert_eq!(
        host.shell("grep -rl 'PRIVATE KEY' state | xargs stat -c %a | sort -u")
            .stdout,
        "600\n"
    );

    drop(pebble);
    host.stop(Signal::KILL);
    host.plan("--diff")
        .omits("PRIVATE KEY")
        .omits("load the certificates");
}
