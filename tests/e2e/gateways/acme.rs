//! Certificates from Pebble, the test authority of Let's Encrypt.

use rustix::process::Signal;

use super::{gateway, pipeline};
use cutover_test_support::*;

/// Applies a gateway that orders from Pebble, and returns Pebble, which is not started yet. Pebble
/// sends its challenges to `challenge_port`.
fn order(host: &Host, challenge_port: u16) -> Pebble {
    let pebble = Pebble::new(host, challenge_port, 15);
    let acme = pebble.gateway_settings();
    host.apply(
        gateway(format!(
            "tls: {{acme: {acme}}}\nroutes: [{{pipeline: api}}]"
        )) + &pipeline("api", "[{respond: {body: hello}}]"),
    );
    pebble
}

#[test]
fn a_failed_challenge_is_explained_and_not_tried_again_for_minutes_even_after_a_restart() {
    let host = Host::without_docker();
    let mut pebble = order(&host, free_port());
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
    let mut pebble = order(&host, host.other_port);
    until("the failure is reported", || {
        let gateway = &host.status()["gateways"][0];
        gateway["phase"] == "degraded"
            && gateway["message"]
                .as_str()
                .unwrap()
                .contains("trying again in")
    });
    assert!(Connection::open(host.port).is_err());

    let server = pebble.start();
    host.wait().exits(0);
    pebble.download_root(&host);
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

    drop(server);
    host.stop(Signal::KILL);
    host.plan("--diff")
        .omits("PRIVATE KEY")
        .omits("load the certificates");
}
