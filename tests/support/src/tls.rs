//! Certificates for tests, an ACME server, and a client that speaks TLS.

use std::process::Command;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use serde_json::{Value, json};

use crate::{Host, Process, Run, free_port, unpacked};

/// A certificate authority that writes into a host's folder.
pub struct Authority(pub CertifiedIssuer<'static, KeyPair>);

impl Authority {
    /// Writes `NAME.pem`.
    pub fn new(host: &Host, name: &str) -> Self {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, name);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        host.write_file(&format!("{name}.pem"), issuer.pem());
        Self(issuer)
    }

    /// Writes `FILE.pem` and `FILE.key`.
    pub fn issue(&self, host: &Host, file: &str, name: &str) {
        let key = KeyPair::generate().unwrap();
        let certificate = CertificateParams::new([name.to_owned()])
            .unwrap()
            .signed_by(&key, &self.0)
            .unwrap();
        host.write_file(&format!("{file}.key"), key.serialize_pem());
        host.write_file(&format!("{file}.pem"), certificate.pem());
    }
}

/// Pebble, the ACME server that Let's Encrypt provides for tests.
pub struct Pebble {
    command: Command,
    directory_port: u16,
    management_port: u16,
}

impl Pebble {
    /// Writes Pebble's configuration, but does not start it. Pebble will send its HTTP-01 challenges
    /// to `challenge_port`, and issue certificates that are valid for `validity_seconds`.
    pub fn new(host: &Host, challenge_port: u16, validity_seconds: u32) -> Self {
        let (directory_port, management_port) = (free_port(), free_port());
        Authority::new(host, "root").issue(host, "pebble", "127.0.0.1");
        let settings = json!({"pebble": {
            "listenAddress": format!("127.0.0.1:{directory_port}"),
            "managementListenAddress": format!("127.0.0.1:{management_port}"),
            "certificate": "$DIR/pebble.pem",
            "privateKey": "$DIR/pebble.key",
            "httpPort": challenge_port,
            "tlsPort": host.port,
            "certificateValidityPeriod": validity_seconds,
        }});
        host.write_file("pebble.json", settings);
        let mut command = unpacked("pebble", "usr/bin/pebble");
        command.arg("-config").arg(host.path("pebble.json"));
        // By default Pebble sleeps, rejects nonces and reuses authorizations at random.
        command
            .env("PEBBLE_VA_NOSLEEP", "1")
            .env("PEBBLE_WFE_NONCEREJECT", "0")
            .env("PEBBLE_AUTHZREUSE", "0");
        Self {
            command,
            directory_port,
            management_port,
        }
    }

    /// The `tls.acme` of a gateway that orders a certificate for `localhost` from this server, and
    /// answers challenges on `$OTHER_PORT`.
    pub fn gateway_settings(&self) -> Value {
        json!({
            "email": "ops@example.com",
            "hosts": "localhost",
            "httpListen": "127.0.0.1:$OTHER_PORT",
            "directory": format!("https://127.0.0.1:{}/dir", self.directory_port),
            "ca": "root.pem",
        })
    }

    pub fn start(&mut self) -> Process {
        self.command.start()
    }

    /// Writes `issuer.pem`, the root of the certificates that the running server issues.
    #[track_caller]
    pub fn download_root(&self, host: &Host) {
        let url = format!("https://127.0.0.1:{}/roots/0", self.management_port);
        curl(host, &format!("--cacert root.pem -o issuer.pem {url}"))
            .expect("Pebble serves its root");
    }
}

/// Runs curl in the host's folder, and returns the body, a space and the status. Returns `None` if
/// curl itself fails, for instance because it rejects the certificate.
pub fn curl(host: &Host, arguments: &str) -> Option<String> {
    let output = host.shell(&format!(
        "curl -q -sS --noproxy '*' -m 60 -w ' %{{http_code}}' {arguments}"
    ));
    output.succeeded().then_some(output.stdout)
}
