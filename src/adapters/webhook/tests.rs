//! Tests of checks and notices, against an HTTP server inside the test.

use std::{collections::BTreeMap, convert::Infallible, time::Duration};

use bytes::Bytes;
use cutover_core::{
    analysis::CheckResult::{self, Failed, Passed, Unreachable},
    manifest::{Check, CheckKind, Notify, NotifyFormat},
};
use http_body_util::{BodyExt, Full};
use hyper::{Request, Response, body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::{net::TcpListener, sync::watch, time::timeout};

use super::{
    notify::{MAX_ATTEMPTS, MAX_QUEUED},
    *,
};

const DEADLINE: Duration = Duration::from_secs(30);

struct Server {
    url: String,
    requests: watch::Receiver<Vec<Request<Bytes>>>,
}

impl Server {
    /// Responds with each status in turn, and then repeats the last. If there is no status, it
    /// never responds.
    async fn start(statuses: &[u16], body: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!(
            "http://{}/path-token?key=query-token",
            listener.local_addr().unwrap()
        );
        let (record, requests) = watch::channel(Vec::new());
        let (statuses, body) = (statuses.to_vec(), Bytes::from(body.to_owned()));
        let service = service_fn(move |request: Request<Incoming>| {
            let (record, statuses, body) = (record.clone(), statuses.clone(), body.clone());
            async move {
                let (head, content) = request.into_parts();
                let content = content.collect().await.unwrap().to_bytes();
                let status = statuses
                    .get(record.borrow().len())
                    .or(statuses.last())
                    .copied();
                record.send_modify(|requests| requests.push(Request::from_parts(head, content)));
                let Some(status) = status else {
                    return std::future::pending().await;
                };
                let response = Response::builder()
                    .status(status)
                    .header("location", "/elsewhere");
                Ok::<_, Infallible>(response.body(Full::new(body)).unwrap())
            }
        });
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(
                    http1::Builder::new().serve_connection(TokioIo::new(stream), service.clone()),
                );
            }
        });
        Self { url, requests }
    }

    fn check(&self, kind: CheckKind) -> Check {
        let headers = BTreeMap::from([("Authorization".into(), "Bearer header-token".into())]);
        Check {
            name: "c".into(),
            interval: DEADLINE,
            timeout: DEADLINE,
            url: self.url.as_str().into(),
            headers,
            kind,
        }
    }

    fn target(&self, format: NotifyFormat) -> Notify {
        Notify {
            url: self.url.as_str().into(),
            format,
            headers: BTreeMap::new(),
        }
    }

    fn bodies(&self) -> Vec<Value> {
        self.requests
            .borrow()
            .iter()
            .map(|request| serde_json::from_slice(request.body()).unwrap())
            .collect()
    }

    fn messages(&self) -> Vec<String> {
        self.bodies()
            .iter()
            .map(|body| body["message"].as_str().unwrap().to_owned())
            .collect()
    }
}

fn subject() -> Subject {
    let [service, version, revision, serving_revision] =
        ["api", "v\"2", "new", "old"].map(String::from);
    Subject {
        service,
        version,
        revision,
        serving_revision,
        step: 1,
        weight: 5.0,
    }
}

fn notice(message: &str) -> Notice {
    let [time, service, kind, revision, message] =
        ["noon", "api", "failed", "new", message].map(String::from);
    Notice {
        time,
        service,
        kind,
        revision,
        message,
    }
}

fn notifier() -> Notifier {
    Notifier::with_initial_retry_delay(Client::new(), Duration::from_micros(100))
}

fn between_0_and_1(query: &str) -> CheckKind {
    CheckKind::Prometheus {
        query: query.into(),
        min: Some(0.0),
        max: Some(1.0),
    }
}

fn vector(values: &[&str]) -> String {
    let series: Vec<_> = values
        .iter()
        .map(|value| json!({"metric": {"job": "api"}, "value": [1.5, value]}))
        .collect();
    json!({"status": "success", "data": {"resultType": "vector", "result": series}}).to_string()
}

async fn result(client: &Client, kind: CheckKind, status: u16, body: &str) -> CheckResult {
    client
        .check(
            &Server::start(&[status], body).await.check(kind),
            &subject(),
        )
        .await
}

#[tokio::test]
async fn a_webhook_gets_the_subject_and_the_headers() {
    let server = Server::start(&[204], "").await;
    assert_eq!(
        Client::new()
            .check(&server.check(CheckKind::Webhook), &subject())
            .await,
        Passed
    );
    let expected = json!({
        "service": "api", "version": "v\"2", "revision": "new", "servingRevision": "old", "step": 1, "weight": 5.0,
    });
    assert_eq!(server.bodies(), [expected]);
    assert_eq!(
        server.requests.borrow()[0].headers()["authorization"],
        "Bearer header-token"
    );
}

#[tokio::test]
async fn a_webhook_fails_a_check_only_with_a_status_that_is_not_from_a_proxy() {
    let client = Client::new();
    for status in [400, 404, 500] {
        assert!(
            matches!(
                result(&client, CheckKind::Webhook, status, "").await,
                Failed(_)
            ),
            "{status}"
        );
    }
    for status in [302, 307, 408, 429, 502, 503, 504] {
        let server = Server::start(&[status, 200], "").await;
        assert!(
            matches!(
                client
                    .check(&server.check(CheckKind::Webhook), &subject())
                    .await,
                Unreachable(_)
            ),
            "{status}"
        );
    }
}

#[tokio::test]
async fn a_quoted_body_is_short_escaped_and_free_of_tokens() {
    let body = format!(
        "no\n\x1b[2J /path-token?key=query-token header-token {}",
        "é".repeat(1 << 20)
    );
    let Failed(reason) = result(&Client::new(), CheckKind::Webhook, 400, &body).await else {
        panic!("did not fail")
    };
    assert!(
        reason.contains(r#"answered 400: "no\n\u{1b}[2J /(hidden)?key=(hidden) (hidden) é"#),
        "{reason}"
    );
    assert!(reason.chars().count() < 300, "{reason}");
}

#[tokio::test]
async fn silence_and_a_failed_connection_are_unreachable_and_name_only_the_host() {
    let server = Server::start(&[], "").await;
    let silent = Check {
        timeout: Duration::from_millis(50),
        ..server.check(CheckKind::Webhook)
    };
    let not_tls = Check {
        url: server.url.replace("http:", "https:").as_str().into(),
        ..server.check(CheckKind::Webhook)
    };
    let client = Client::new();
    for (check, expected) in [
        (silent, "did not answer within 50ms"),
        (not_tls, "cannot reach 127.0.0.1:"),
    ] {
        let result = client.check(&check, &subject()).await;
        assert!(
            matches!(&result, Unreachable(reason) if reason.contains(expected) && !reason.contains("token")),
            "{result:?}"
        );
    }
}

#[tokio::test]
async fn a_query_is_filled_in_and_sent_to_the_query_api() {
    let server = Server::start(&[200], &vector(&["1"])).await;
    let check = server.check(between_0_and_1(
        r#"up{a="{{service}}",b="{{ version }}",c="{{revision}}{{x}}"}"#,
    ));
    assert_eq!(Client::new().check(&check, &subject()).await, Passed);
    let url = reqwest::Url::parse(&server.url)
        .unwrap()
        .join(&server.requests.borrow()[0].uri().to_string())
        .unwrap();
    assert_eq!(url.path(), "/path-token/api/v1/query");
    let query = r#"up{a="api",b="v\x222",c="new{{x}}"}"#;
    let pairs: Vec<_> = url.query_pairs().collect();
    assert_eq!(
        pairs,
        [
            ("key".into(), "query-token".into()),
            ("query".into(), query.into())
        ]
    );
}

#[tokio::test]
async fn every_series_must_be_within_the_bounds() {
    let client = Client::new();
    let ask = async |body: &str| result(&client, between_0_and_1("up"), 200, body).await;
    assert_eq!(ask(&vector(&["0", "1"])).await, Passed);
    let above = r#"the query gave 1.5 for "job=api", above the maximum of 1"#;
    assert_eq!(
        ask(&vector(&["0.5", "NaN", "1.5"])).await,
        Failed(above.into())
    );
    assert!(matches!(ask(&vector(&["+Inf"])).await, Failed(_)));
    let scalar = r#"{"status":"success","data":{"resultType":"scalar","result":[1.5,"-2"]}}"#;
    assert_eq!(
        ask(scalar).await,
        Failed("the query gave -2, below the minimum of 0".into())
    );
}

#[tokio::test]
async fn a_query_without_a_number_is_unreachable() {
    let client = Client::new();
    for (status, body, expected) in [
        (200, vector(&[]).as_str(), "no series"),
        (200, &vector(&["NaN", "0.5"]), "not a number"),
        (500, &vector(&["0.5"]), "answered 500"),
        (
            400,
            r#"{"status":"error","errorType":"bad_data","error":"parse error"}"#,
            r#"the query: "parse error""#,
        ),
        (
            200,
            r#"{"status":"success","data":{"resultType":"matrix","result":[]}}"#,
            "instant vector",
        ),
        (200, "<html>", "not a query's numeric result"),
        (200, &" ".repeat(2 << 20), "more than 1 MiB"),
    ] {
        let result = result(&client, between_0_and_1("up"), status, body).await;
        assert!(
            matches!(&result, Unreachable(reason) if reason.contains(expected)),
            "{result:?}"
        );
    }
}

#[tokio::test]
async fn notices_keep_their_order_through_retries_and_a_refusal_is_final() {
    let (server, notifier) = (
        Server::start(&[503, 429, 200, 400, 200], "").await,
        notifier(),
    );
    let targets = [server.target(NotifyFormat::Json)];
    for message in ["a", "b", "c"] {
        notifier.send(&targets, notice(message));
    }
    notifier.flush(DEADLINE).await;
    notifier.send(&targets, notice("d"));
    notifier.flush(DEADLINE).await;
    assert_eq!(server.messages(), ["a", "a", "a", "b", "c", "d"]);
}

#[tokio::test]
async fn a_notice_is_given_up_after_its_attempts() {
    let (server, notifier) = (Server::start(&[500], "").await, notifier());
    notifier.send(&[server.target(NotifyFormat::Json)], notice("a"));
    notifier.flush(DEADLINE).await;
    assert_eq!(server.messages().len(), MAX_ATTEMPTS as usize);
}

#[tokio::test]
async fn a_silent_target_delays_neither_another_nor_the_exit() {
    let (silent, mut healthy, notifier) = (
        Server::start(&[], "").await,
        Server::start(&[200], "").await,
        notifier(),
    );
    for message in ["a", "b"] {
        notifier.send(
            &[
                silent.target(NotifyFormat::Json),
                healthy.target(NotifyFormat::Json),
            ],
            notice(message),
        );
    }
    timeout(
        DEADLINE,
        healthy.requests.wait_for(|requests| requests.len() == 2),
    )
    .await
    .unwrap()
    .unwrap();
    timeout(DEADLINE, notifier.flush(Duration::from_millis(10)))
        .await
        .unwrap();
    assert!(!silent.messages().contains(&"b".to_owned()));
}

#[tokio::test]
async fn a_full_queue_keeps_the_newest_notices() {
    let (server, notifier) = (Server::start(&[200], "").await, notifier());
    let messages: Vec<_> = (0..MAX_QUEUED + 5)
        .map(|number| number.to_string())
        .collect();
    for message in &messages {
        notifier.send(&[server.target(NotifyFormat::Json)], notice(message));
    }
    notifier.flush(DEADLINE).await;
    assert_eq!(server.messages(), messages[5..]);
}

#[tokio::test]
async fn text_for_slack_cannot_mention_or_link() {
    let (server, notifier) = (Server::start(&[200], "").await, notifier());
    notifier.send(
        &[server.target(NotifyFormat::Slack)],
        notice("<!channel> & <http://a|b>"),
    );
    notifier.flush(DEADLINE).await;
    let text = "api (failed, revision new): &lt;!channel&gt; &amp; &lt;http://a|b&gt;";
    assert_eq!(server.bodies()[0]["text"], text);
}
