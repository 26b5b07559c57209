//! cutover and its peers, each in its best configuration.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::process::Command;

use rustix::process::Signal;
use serde_json::json;

use crate::bare::{Routes, bare_envoy, workers};
use crate::contender::{
    Backends, PrepareSwitch, Proxy, VERSIONS, await_response, by_rename, started,
};
use cutover_test_support::{
    Host, Process, Run, free_port, has_tool, signal, tool, unpacked, until,
};

/// Extra services that share the port of `web`, each with a host name and one endpoint.
pub fn neighbours(count: usize, endpoint: &str) -> String {
    let service = |n| {
        format!(
            "---\nkind: Service\nname: s{n}\nlisten: 127.0.0.1:$PORT\nhosts: [s{n}.test]\nversions: {{a: {{endpoints: ['{endpoint}']}}}}\n"
        )
    };
    (0..count).map(service).collect()
}

pub fn cutover<'a>(host: &'a Host, backends: &'a Backends, others: usize) -> Proxy<'a> {
    let others = neighbours(others, &format!("127.0.0.1:{}", backends.port(VERSIONS[0])));
    let prepare_switch = by_rename(host, host.source, move |default| {
        backends.manifest(default) + &others
    });
    host.start("");
    host.wait().exits(0);
    Proxy {
        name: "cutover, manifest",
        port: host.port,
        prepare_switch,
        reconnects: false,
        process: None,
    }
}

pub fn traefik<'a>(host: &'a Host, backends: &'a Backends) -> Proxy<'a> {
    let program = tool("traefik/traefik");
    // Without a certificate of its own, Traefik makes an RSA key at each reload.
    let key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem";
    host.shell(&format!(
        "openssl req -x509 {key} -subj /CN=bench -out cert.pem"
    ))
    .exits(0);
    let prepare_switch = by_rename(host, "traefik/routes.yaml", |version| {
        let service = |version| json!({"loadBalancer": {"servers": [{"url": format!("http://127.0.0.1:{}", backends.port(version))}]}});
        let routers = json!({"web": {"rule": "PathPrefix(`/`)", "service": version}});
        let certificate = json!({"certFile": "$DIR/cert.pem", "keyFile": "$DIR/key.pem"});
        json!({
            "http": {"routers": routers, "services": {"a": service("a"), "b": service("b")}},
            "tls": {"stores": {"default": {"defaultCertificate": certificate}}},
        })
        .to_string()
    });
    let port = free_port();
    let flags = format!(
        "--entrypoints.web.address=127.0.0.1:{port} --providers.file.directory=$DIR/traefik --providers.providersThrottleDuration=0 \
         --experimental.fastproxy --global.checkNewVersion=false --global.sendAnonymousUsage=false"
    );
    let process = Command::new(program)
        .args(host.expand(flags).split_whitespace())
        .start();
    started("Traefik, file provider", port, prepare_switch, process)
}

/// Ends nginx's workers too, which outlive a master that is killed.
struct Master(Process);

impl Drop for Master {
    fn drop(&mut self) {
        signal(self.0.pid(), Signal::TERM);
        until("nginx has ended", || !self.0.is_running());
    }
}

pub fn nginx<'a>(host: &'a Host, backends: &'a Backends) -> Proxy<'a> {
    let port = free_port();
    let write = move |version: &str| {
        let folders = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|kind| format!("{kind}_temp_path $DIR/nginx;"))
            .concat();
        let upstream = format!(
            "upstream app {{ server 127.0.0.1:{}; keepalive 64; keepalive_requests 1000000; }}",
            backends.port(version)
        );
        let location = "location / { proxy_pass http://app; proxy_http_version 1.1; proxy_set_header Connection ''; }";
        let http = format!(
            "access_log off; keepalive_requests 1000000; {folders} {upstream} server {{ listen 127.0.0.1:{port}; {location} }}"
        );
        host.write_file(
            "nginx/conf",
            format!("daemon off; worker_processes auto; pid $DIR/nginx/pid; events {{}} http {{ {http} }}"),
        );
    };
    write(VERSIONS[0]);
    let master = Master(
        unpacked("nginx", "usr/sbin/nginx")
            .args(["-e", "stderr", "-c"])
            .arg(host.path("nginx/conf"))
            .start(),
    );
    await_response(port);
    let prepare_switch: PrepareSwitch<'a> = Box::new(move |version| {
        write(version);
        // `nginx -s reload` sends the same signal, but starting that command would add to the time.
        let pid = master.0.pid();
        Box::new(move || signal(pid, Signal::HUP))
    });
    Proxy {
        name: "nginx, reload, new connections",
        port,
        prepare_switch,
        reconnects: true,
        process: None,
    }
}

pub fn haproxy<'a>(host: &'a Host, backends: &Backends) -> Proxy<'a> {
    let port = free_port();
    let backend_sections = VERSIONS
        .map(|version| {
            format!(
                "backend {version}\n server one 127.0.0.1:{}\n",
                backends.port(version)
            )
        })
        .concat();
    let defaults = "defaults\n mode http\n http-reuse always\n timeout connect 1s\n timeout client 1h\n timeout server 1h\n";
    let frontend = format!(
        "frontend web\n bind 127.0.0.1:{port}\n use_backend %[str(all),map($DIR/haproxy/map)]\n"
    );
    host.write_file("haproxy/map", "all a\n");
    host.write_file(
        "haproxy/conf",
        format!(
            "global\n maxconn 1000\n stats socket $DIR/haproxy/api level admin\n{defaults}{frontend}{backend_sections}"
        ),
    );
    let process = unpacked("haproxy", "usr/sbin/haproxy")
        .arg("-f")
        .arg(host.path("haproxy/conf"))
        .start();
    let prepare_switch: PrepareSwitch<'a> = Box::new(move |version| {
        let command = host.expand(format!("set map $DIR/haproxy/map all {version}\n"));
        Box::new(move || {
            let mut api = UnixStream::connect(host.path("haproxy/api")).unwrap();
            api.write_all(command.as_bytes()).unwrap();
            api.read_to_end(&mut Vec::new()).unwrap();
        })
    });
    started("HAProxy, runtime API", port, prepare_switch, process)
}

/// The baseline, cutover, and each peer that has been fetched.
pub fn all<'a>(host: &'a Host, backends: &'a Backends) -> Vec<Proxy<'a>> {
    let ours = cutover(host, backends, 0);
    let mut proxies = vec![
        bare_envoy(host, backends, 0, Routes::Minimal, workers(host)),
        ours,
    ];
    let is_fetched = |name: &str| {
        let found = has_tool(name);
        if !found {
            println!("Left out {name}: run `tests/fetch-tools.sh {name}` to include it.");
        }
        found
    };
    if is_fetched("traefik") {
        proxies.push(traefik(host, backends));
    }
    if is_fetched("nginx") {
        proxies.push(nginx(host, backends));
    }
    if is_fetched("haproxy") {
        proxies.push(haproxy(host, backends));
    }
    proxies
}
