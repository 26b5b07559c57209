use std::{
    convert::Infallible,
    fs,
    os::unix::fs::{MetadataExt, symlink},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use cutover_core::{
    base::Address,
    manifest::{Endpoint, Health, Protocol},
    plan::{Probe, ProbeTarget},
    state::observed::{AppAddress, ProbeState},
};
use futures_util::{StreamExt, stream};
use http_body_util::{BodyExt, Full, StreamBody, combinators::BoxBody};
use hyper::{
    HeaderMap, Request, Response,
    body::{Frame, Incoming},
    service::service_fn,
};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use tempfile::TempDir;
use tokio::{
    net::{TcpListener, UnixListener},
    sync::Notify,
    task::JoinHandle,
};

use super::*;

type Answer = Response<BoxBody<Bytes, Infallible>>;

fn serve(path: &Path, answer: fn(&Request<Incoming>) -> Answer) -> JoinHandle<()> {
    let listener = UnixListener::bind(path).unwrap();
    tokio::spawn(async move {
        while let Ok((connection, _)) = listener.accept().await {
            let service = service_fn(move |request| {
                std::future::ready(Ok::<_, Infallible>(answer(&request)))
            });
            tokio::spawn(async move {
                auto::Builder::new(TokioExecutor::new())
                    .serve_connection(TokioIo::new(connection), service)
                    .await
            });
        }
    })
}

fn status(code: u16) -> Answer {
    Response::builder()
        .status(code)
        .body(BodyExt::boxed(Full::default()))
        .unwrap()
}

/// Answers `/503` with 503, and `/` with 404.
fn status_in_path(request: &Request<Incoming>) -> Answer {
    status(request.uri().path()[1..].parse().unwrap_or(404))
}

fn grpc(serving_status: u8, call_status: &str) -> Answer {
    let trailers =
        HeaderMap::from_iter([("grpc-status".parse().unwrap(), call_status.parse().unwrap())]);
    let frames = [
        Frame::data(vec![0, 0, 0, 0, 2, 8, serving_status].into()),
        Frame::trailers(trailers),
    ];
    Response::new(BodyExt::boxed(StreamBody::new(
        stream::iter(frames).map(Ok),
    )))
}

fn health(path: Option<&str>) -> Health {
    Health {
        path: path.map(String::from),
        interval: Duration::from_millis(10),
        ..Health::default()
    }
}

struct Bench {
    root: TempDir,
    wake: Arc<Notify>,
    prober: Prober,
}

impl Bench {
    fn new() -> Self {
        let (root, wake) = (tempfile::tempdir().unwrap(), Arc::new(Notify::new()));
        let own_socket: OwnSocket = Arc::new(|_| Box::pin(async { Err("not needed".to_owned()) }));
        Self {
            prober: Prober::new(root.path().join("sock"), wake.clone(), own_socket),
            root,
            wake,
        }
    }

    fn socket(&self) -> PathBuf {
        self.root.path().join("app.sock")
    }

    fn link(&self) -> PathBuf {
        self.root.path().join("sock/a")
    }

    fn follow(&mut self, place: ProbeTarget, protocol: Protocol, health: Health) {
        self.prober.set_targets(vec![Probe {
            instance: "a".into(),
            target: place,
            protocol,
            health: health.into(),
            serving: None,
        }]);
    }

    fn follow_socket(&mut self, path: &str) {
        self.follow(
            ProbeTarget::Container(AppAddress::Socket(self.socket())),
            Protocol::Http,
            health(Some(path)),
        );
    }

    async fn until(&self, holds: impl Fn(&ProbeState) -> bool) {
        let wait = async {
            while !self.prober.states().values().any(&holds) {
                self.wake.notified().await;
            }
        };
        let outcome = tokio::time::timeout(Duration::from_secs(20), wait).await;
        assert!(outcome.is_ok(), "still {:?}", self.prober.states());
    }

    async fn until_starting(&self, finding: &str) {
        self.until(|now| {
            *now == ProbeState::Starting {
                finding: Some(finding.to_owned()),
            }
        })
        .await;
    }

    async fn until_ready(&self) {
        self.until(|now| {
            *now == ProbeState::Ready {
                address: Address::Unix(self.link()),
            }
        })
        .await;
    }
}

async fn verdict(
    protocol: Protocol,
    health: Health,
    answer: fn(&Request<Incoming>) -> Answer,
) -> String {
    let root = tempfile::tempdir().unwrap();
    let socket = root.path().join("probe.sock");
    serve(&socket, answer);
    through_envoy(&socket, "web", protocol, &health)
        .await
        .err()
        .unwrap_or_else(|| "pass".to_owned())
}

#[tokio::test]
async fn a_socket_is_followed_from_its_birth_through_its_death_to_its_successor() {
    let mut bench = Bench::new();
    bench.follow_socket("/200");
    assert!(bench.prober.states().is_empty());
    bench
        .until_starting("GET /200: nothing listens on the socket yet")
        .await;
    let server = serve(&bench.socket(), status_in_path);
    bench.until_ready().await;
    assert_eq!(fs::metadata(bench.link()).unwrap().mode() & 0o777, 0o666);
    server.abort();
    bench
        .until(|now| matches!(now, ProbeState::Failing { refused: true, .. }))
        .await;
    fs::remove_file(bench.socket()).unwrap();
    serve(&bench.socket(), status_in_path);
    bench.until_ready().await;
    bench.prober.set_targets(Vec::new());
    assert!(bench.prober.states().is_empty());
}

#[tokio::test]
async fn a_new_question_voids_the_verdict_and_the_link_outlives_the_applications_path() {
    let mut bench = Bench::new();
    serve(&bench.socket(), status_in_path);
    bench.follow_socket("/200");
    bench.until_ready().await;
    fs::remove_file(bench.socket()).unwrap();
    bench.follow_socket("/503");
    assert!(
        !bench
            .prober
            .states()
            .values()
            .any(|now| matches!(now, ProbeState::Ready { .. }))
    );
    bench
        .until_starting("GET /503: 503 Service Unavailable")
        .await;
}

#[tokio::test]
async fn a_symlink_or_a_file_in_the_sockets_place_is_named_and_never_linked() {
    let mut bench = Bench::new();
    let other = bench.root.path().join("other.sock");
    serve(&other, status_in_path);
    symlink(other, bench.socket()).unwrap();
    bench.follow_socket("/200");
    bench
        .until_starting("GET /200: a symlink is in the socket's place")
        .await;
    fs::remove_file(bench.socket()).unwrap();
    fs::write(bench.socket(), "").unwrap();
    bench
        .until_starting("GET /200: a plain file is in the socket's place")
        .await;
    assert!(fs::symlink_metadata(bench.link()).is_err());
}

#[tokio::test]
async fn a_host_name_is_ready_at_the_address_that_passed() {
    let mut bench = Bench::new();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let endpoint = Endpoint::Tcp {
        host: "localhost".to_owned(),
        port: address.port(),
    };
    bench.follow(ProbeTarget::Endpoint(endpoint), Protocol::Tcp, health(None));
    bench
        .until(|now| {
            *now == ProbeState::Ready {
                address: Address::Tcp(address),
            }
        })
        .await;
}

#[tokio::test]
async fn the_passing_statuses_depend_on_the_path_and_the_ranges() {
    for (health, expected) in [
        (health(None), "pass"),
        (health(Some("/404")), "GET /404: 404 Not Found"),
        (
            Health {
                status: vec![(300, 399)],
                ..health(Some("/302"))
            },
            "pass",
        ),
        (
            Health {
                status: vec![(300, 399)],
                ..health(Some("/200"))
            },
            "GET /200: 200 OK",
        ),
    ] {
        assert_eq!(
            verdict(Protocol::Http, health, status_in_path).await,
            expected
        );
    }
}

#[tokio::test]
async fn an_endless_body_does_not_hold_up_a_pass() {
    let endless = |_: &_| Response::new(BodyExt::boxed(StreamBody::new(stream::pending())));
    assert_eq!(verdict(Protocol::Http, health(None), endless).await, "pass");
}

#[tokio::test]
async fn an_answer_that_envoy_made_itself_never_passes() {
    let local = |_: &_| {
        let mut answer = status(404);
        answer
            .headers_mut()
            .insert("x-cutover-local", "1".parse().unwrap());
        answer
    };
    let finding = verdict(Protocol::Http, health(None), local).await;
    assert_eq!(
        finding,
        "GET /: Envoy did not reach the application (404 Not Found)"
    );
}

#[tokio::test]
async fn tcp_goes_through_envoy_as_a_tunnel_to_the_cluster() {
    let tunnel = |request: &Request<Incoming>| {
        let is_tunnel = request.method() == "CONNECT" && request.uri() == "probe:1";
        status(
            if is_tunnel && request.headers()["x-cutover-cluster"] == "web" {
                200
            } else {
                400
            },
        )
    };
    assert_eq!(verdict(Protocol::Tcp, health(None), tunnel).await, "pass");
}

#[tokio::test]
async fn grpc_passes_when_serving_or_when_no_service_was_asked_of_a_server_without_checks() {
    let named = Health {
        grpc_service: "shop".to_owned(),
        ..health(None)
    };
    assert_eq!(
        verdict(Protocol::Grpc, health(None), |_| grpc(1, "0")).await,
        "pass"
    );
    assert_eq!(
        verdict(Protocol::Grpc, health(None), |_| grpc(2, "0")).await,
        "gRPC health check: NOT_SERVING"
    );
    assert_eq!(
        verdict(Protocol::Grpc, health(None), |_| grpc(0, "12")).await,
        "pass"
    );
    assert_eq!(
        verdict(Protocol::Grpc, named, |_| grpc(0, "12")).await,
        "gRPC health check of shop: UNIMPLEMENTED"
    );
}
