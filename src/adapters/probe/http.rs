//! Checks over HTTP/1.1, and what they share with those over gRPC.

use std::{future::pending, time::Duration};

use bytes::Bytes;
use cutover_core::manifest::Health;
use http_body_util::{BodyExt, Empty, Limited};
use hyper::{
    Request, Response, StatusCode,
    body::Incoming,
    client::conn::http1,
    header::{CONNECTION, HOST, HeaderName, HeaderValue, USER_AGENT},
    http::request::Builder,
};
use tokio::time::{Instant, timeout};

use super::check::{Check, Connection, Miss};

const CLUSTER_HEADER: &str = "x-cutover-cluster";
/// Marks an answer that Envoy made itself.
const LOCAL_HEADER: &str = "x-cutover-local";
const TUNNEL_TARGET: &str = "probe:1";
/// An ordinary body is read to its end, since servers log a client that hangs up on them.
pub(super) const LONGEST_BODY: usize = 64 * 1024;
const BODY_PATIENCE: Duration = Duration::from_millis(50);

pub(super) async fn get(
    check: &Check<'_>,
    connection: impl Connection,
    deadline: Instant,
) -> Result<(), Miss> {
    let request = Request::get(check.path())
        .header(HOST, check.host())
        .header(CONNECTION, "close");
    let request = complete(check, request, Empty::new())?;
    exchange(check, connection, request, deadline, |status| {
        passes(check.health, status)
    })
    .await
}

pub(super) async fn tunnel(
    check: &Check<'_>,
    connection: impl Connection,
    deadline: Instant,
) -> Result<(), Miss> {
    let request = complete(
        check,
        Request::connect(TUNNEL_TARGET).header(HOST, TUNNEL_TARGET),
        Empty::new(),
    )?;
    exchange(check, connection, request, deadline, |status| {
        status == StatusCode::OK
    })
    .await
}

fn passes(health: &Health, status: StatusCode) -> bool {
    match (health.status.as_slice(), &health.path) {
        ([], Some(_)) => status.is_success(),
        ([], None) => status.as_u16() < 500,
        (ranges, _) => ranges
            .iter()
            .any(|(low, high)| (*low..=*high).contains(&status.as_u16())),
    }
}

async fn exchange(
    check: &Check<'_>,
    connection: impl Connection,
    request: Request<Empty<Bytes>>,
    deadline: Instant,
    passes: impl Fn(StatusCode) -> bool,
) -> Result<(), Miss> {
    let (mut sender, driver) = http1::handshake(connection).await.map_err(broken)?;
    drive(driver, async {
        let response = check
            .by(deadline, sender.send_request(request))
            .await?
            .map_err(broken)?;
        let verdict = judge(check, &response, passes(response.status()));
        let _ = timeout(
            BODY_PATIENCE,
            Limited::new(response.into_body(), LONGEST_BODY).collect(),
        )
        .await;
        verdict
    })
    .await
}

/// Runs a connection for as long as `work` needs it. Its failure reaches `work` as an error.
pub(super) async fn drive<T>(driver: impl Future, work: impl Future<Output = T>) -> T {
    let driver = async {
        driver.await;
        pending().await
    };
    tokio::select! {
        biased;
        outcome = work => outcome,
        never = driver => never,
    }
}

/// Adds the headers that every probe carries.
pub(super) fn complete<B>(check: &Check, request: Builder, body: B) -> Result<Request<B>, Miss> {
    let build = || -> Result<_, hyper::http::Error> {
        let mut request = request.header(USER_AGENT, "cutover-health").body(body)?;
        let headers = request.headers_mut();
        for (name, value) in &check.health.headers {
            headers.insert(
                HeaderName::try_from(name)?,
                HeaderValue::try_from(value.expose())?,
            );
        }
        if let Some(cluster) = check.cluster {
            headers.insert(CLUSTER_HEADER, HeaderValue::try_from(cluster)?);
        }
        Ok(request)
    };
    build().map_err(|error| Miss::caused("the request cannot be written", &error))
}

pub(super) fn judge(
    check: &Check,
    response: &Response<Incoming>,
    status_passes: bool,
) -> Result<(), Miss> {
    let is_local = check.cluster.is_some() && response.headers().contains_key(LOCAL_HEADER);
    if status_passes && !is_local {
        return Ok(());
    }
    let status = response.status();
    let answer = format!(
        "{} {}",
        status.as_str(),
        status.canonical_reason().unwrap_or_default()
    );
    Err(Miss::new(match (is_local, status) {
        (false, _) => answer.trim_end().to_owned(),
        // A gRPC failure travels in a 200.
        (true, StatusCode::OK) => "Envoy did not reach the application".to_owned(),
        (true, _) => format!(
            "Envoy did not reach the application ({})",
            answer.trim_end()
        ),
    }))
}

pub(super) fn broken(error: hyper::Error) -> Miss {
    // How a hang-up shows depends on timing, and a finding must not.
    Miss::new(if error.is_parse() {
        "the answer is not HTTP"
    } else {
        "the connection ended without an answer"
    })
}
