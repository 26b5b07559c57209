//! A real image registry on loopback, behind a password.

use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use crate::{Host, Process, Run, free_port, get, tool, until};

pub struct Registry<'a> {
    pub address: String,
    host: &'a Host,
    _server: Process,
}

impl<'a> Registry<'a> {
    pub const USER: &'static str = "tester";
    pub const PASSWORD: &'static str = "correct-horse";
    const BCRYPT: &'static str = "$2b$04$sSjdx4m6fLr1oyJvsg3UP.VhWmw7Pkqw9Zex7HZAlTXfeymcKc8WW";

    pub fn start(host: &'a Host) -> Self {
        let program = tool("registry/usr/bin/docker-registry");
        let port = free_port();
        let address = format!("127.0.0.1:{port}");
        host.write_file(
            "registry/htpasswd",
            format!("{}:{}\n", Self::USER, Self::BCRYPT),
        );
        let config = json!({
            "version": "0.1",
            "http": {"addr": address},
            "storage": {"filesystem": {"rootdirectory": "$DIR/registry/data"}},
            "auth": {"htpasswd": {"realm": "test", "path": "$DIR/registry/htpasswd"}},
        });
        host.write_file("registry/config.yml", config);
        let server = Command::new(program)
            .arg("serve")
            .arg(host.path("registry/config.yml"))
            .start();
        until("the registry asks for a password", || {
            get("/v2/").send(port).is_ok_and(|a| a.status == 401)
        });
        host.defer(&format!(
            "docker images -q --filter reference={address}/web | xargs -r docker rmi -f"
        ));

        let registry = Self {
            address,
            host,
            _server: server,
        };
        host.write_file("registry/config.json", registry.credentials());
        registry
    }

    /// Docker's `config.json`, as `docker login` leaves it.
    pub fn credentials(&self) -> String {
        let auth = BASE64_STANDARD.encode(format!("{}:{}", Self::USER, Self::PASSWORD));
        json!({"auths": {&self.address: {"auth": auth}}}).to_string()
    }

    /// Gives the credentials to the host's controller.
    pub fn log_in(&self) {
        self.host
            .write_file("docker/config.json", self.credentials());
    }

    /// Pushes an image whose application reports `version`, leaves no local copy, and returns its name.
    #[track_caller]
    pub fn push(&self, tag: &str, version: &str) -> String {
        let name = format!("{}/web:{tag}", self.address);
        self.host
            .derive_image(&name, &format!("ENV APP_VERSION={version}"));
        self.host
            .shell(&format!(
                "docker --config registry push {name}; docker rmi {name}"
            ))
            .exits(0);
        name
    }

    /// The ids of the registry's images that Docker holds.
    pub fn pulled(&self) -> Vec<String> {
        let listing = self.host.shell(&format!(
            "docker images -q --filter reference={}/web",
            self.address
        ));
        listing.exits(0).stdout.lines().map(Into::into).collect()
    }
}
