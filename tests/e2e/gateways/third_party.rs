//! Gateways with third-party software: an MQTT broker, a gRPC client, OPA and a Wasm module.

use std::process::Command;

use super::backend::Backend;
use super::{apps, gateway, pipeline};
use cutover_test_support::*;

#[test]
fn an_mqtt_subscriber_is_held_across_a_release() {
    let host = Host::without_docker();
    tool("mosquitto");
    let mosquitto = |program: &str, arguments: String| {
        let mut command = unpacked("mosquitto", program);
        command.args(host.expand(arguments).split(' ')).start()
    };
    let ports = [free_port(), free_port()];
    let _brokers = ports.map(|port| {
        host.write_file(
            &format!("{port}.conf"),
            format!("listener {port} 127.0.0.1\nallow_anonymous true\n"),
        );
        let broker = mosquitto("usr/sbin/mosquitto", format!("-c $DIR/{port}.conf"));
        until("the broker listens", || Connection::open(port).is_ok());
        broker
    });
    let publish = |port: u16, text: &str| {
        mosquitto(
            "usr/bin/mosquitto_pub",
            format!("-h 127.0.0.1 -p {port} -t news -r -q 1 -m {text}"),
        )
        .finish()
        .exits(0)
    };
    let subscribe = |count: u8| {
        mosquitto(
            "usr/bin/mosquitto_sub",
            format!("-h 127.0.0.1 -p $PORT -t news -C {count}"),
        )
    };
    let manifest = |version, port| {
        let broker = service("broker", version).endpoint(version, format!("127.0.0.1:{port}"));
        let broker = broker
            .with("protocol: tcp")
            .without("health")
            .with("drain: {timeout: 5m}");
        broker.to_string() + &gateway("protocol: tcp\nroutes: [{service: broker}]")
    };
    host.deploy(manifest("v1", ports[0]));
    publish(host.port, "first");
    publish(ports[1], "elsewhere");
    let mut held = subscribe(2);
    until("the subscriber is connected", || {
        held.output().stdout == "first\n"
    });

    host.apply(manifest("v2", ports[1]));
    until("new connections reach v2", || {
        subscribe(1).finish().stdout == "elsewhere\n"
    });
    until("v1 is draining", || {
        host.service("broker")["message"]
            .as_str()
            .unwrap()
            .contains("draining v1")
    });
    publish(ports[0], "second");
    assert_eq!(held.finish().exits(0).stdout, "first\nsecond\n");
    host.wait().exits(0);
}

#[test]
fn grpc_shares_a_port_with_http_and_passes_a_pipeline() {
    let host = Host::without_docker();
    let grpcurl = tool("grpcurl/grpcurl");
    let _app = Command::new(app())
        .env("APP_PROTOCOL", "grpc")
        .env("APP_LISTEN", host.path("v1.sock"))
        .start();
    let rpc = apps("rpc", "v1").with("protocol: grpc").without("health");
    let routes = "tracing: {service: rpc}\nroutes: [{prefix: /grpc.health.v1.Health/, pipeline: rpc}, {service: a}]";
    let steps = "[{validate: {basicAuth: {users: {ada: open}}}}, {proxy: {service: rpc}, jumpIf: {timeout: z}}, {name: z, respond: {}}]";
    host.deploy(
        rpc.to_string()
            + &Backend::start("a").service()
            + &gateway(routes)
            + &pipeline("rpc", steps),
    );
    host.write_file(
        "health.proto",
        "syntax = 'proto3'; package grpc.health.v1; message Request {} message Response { int32 status = 1; }
         service Health { rpc Check(Request) returns (Response); }",
    );
    let check = |flags| {
        let call = "-plaintext -proto health.proto 127.0.0.1:$PORT grpc.health.v1.Health/Check";
        host.shell(&format!("'{}' {flags} {call}", grpcurl.display()))
    };
    check("-H 'authorization: Basic YWRhOm9wZW4='")
        .exits(0)
        .says("\"status\": 1");
    check("").says("Unauthenticated");
    assert_eq!(host.get("/").body, "a||0");
    until("spans are sent by gRPC", || {
        let log = host.read_file("state/logs/access.log");
        log.lines()
            .any(|line| line.contains("TraceService/Export") && line.contains(r#""version":"v1""#))
    });
}

#[test]
fn opa_decides_and_its_absence_denies() {
    let host = Host::without_docker();
    let policy = r#"package shop
allow if { input.method == "GET"; input.path == "/open"; input.client == "127.0.0.1" }
allow if input.headers["x-role"] == `"admin"\`
allow := {"a": "}", "result": true} if input.path == "/nested""#;
    host.write_file("shop.rego", policy);
    let address = format!("127.0.0.1:{}", host.other_port);
    let mut opa = Command::new(tool("opa/opa"));
    let opa = opa
        .args(["run", "--server", "--disable-telemetry", "--addr", &address])
        .arg(host.path("shop.rego"))
        .start();
    let service = service("opa", "v1")
        .endpoint("v1", address)
        .with("health: {path: /health}");
    let steps = "[{authorize: {service: opa, opa: shop/allow, timeout: 60s}}, {respond: {}}]";
    host.deploy(
        service.to_string() + &gateway("routes: [{pipeline: api}]") + &pipeline("api", steps),
    );
    let requests = [
        get("/open?x=1"),
        post("/open", 5),
        get("/").header("x-role", r#""admin"\"#),
        get("/nested"),
    ];
    assert_eq!(
        requests.map(|request| host.send(request).status),
        [200, 403, 200, 403]
    );
    drop(opa);
    assert_eq!(host.get("/open").status, 403);
}

#[test]
fn a_wasm_module_gives_results_that_no_client_can_forge() {
    let host = Host::without_docker();
    let mut wat2wasm = unpacked("wabt", "usr/bin/wat2wasm");
    wat2wasm
        .arg(format!("{ROOT}/tests/e2e/gateways/classify.wat"))
        .arg("-o")
        .arg(host.path("classify.wasm"))
        .run()
        .exits(0);
    let steps =
        "[{wasm: {file: classify.wasm, results: {bot: 403, vip: 400}}, jumpIf: {vip: lounge}},
                  {respond: {body: hall}}, {name: lounge, respond: {body: lounge}}]";
    host.deploy(gateway("routes: [{pipeline: api}]") + &pipeline("api", steps));
    let response = |name, value| {
        let response = host.send(get("/").header(name, value));
        format!("{} {}", response.status, response.body.trim())
    };
    assert_eq!(response("x-class", "vip"), "200 lounge");
    assert_eq!(response("x-class", "bot"), "403 bot");
    assert_eq!(response("x-cutover-result", "vip"), "200 hall");
    assert_eq!(response("x-class", "undeclared"), "500 ");
    assert_eq!(response("x-class", "!"), "503 ");
}
