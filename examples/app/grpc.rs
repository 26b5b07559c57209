//! The standard gRPC health service. Its one-field response is simple enough to encode by hand.

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::{HeaderMap, Request, Response};
use tokio::time::sleep;

use crate::App;
use crate::http::{HandlerResult, TICK};

const OK: u16 = 0;
const UNIMPLEMENTED: u16 = 12;
const INTERNAL: u16 = 13;

/// `Check` responds once. `Watch` is the long stream: it sends a message on every tick until the client leaves.
/// A `Check` of the service named `work` counts as an ordinary call, and so may fail or be slow.
pub async fn handle(app: &'static App, request: Request<Incoming>) -> HandlerResult {
    let (head, body) = request.into_parts();
    let is_work = body.collect().await?.to_bytes().ends_with(b"work");
    let (messages, status) = match head.uri.path() {
        "/grpc.health.v1.Health/Check" if is_work && !app.work().await => (0, INTERNAL),
        "/grpc.health.v1.Health/Check" => (1, OK),
        "/grpc.health.v1.Health/Watch" => (u64::MAX, OK),
        _ => (0, UNIMPLEMENTED),
    };
    let messages = stream::iter(0..messages).then(move |number| async move {
        if number > 0 {
            sleep(TICK).await;
        }
        Frame::data(health(app.is_healthy()))
    });
    let mut trailers = HeaderMap::new();
    trailers.insert("grpc-status", status.into());
    let frames = messages
        .chain(stream::iter([Frame::trailers(trailers)]))
        .map(Ok);
    Ok(Response::builder()
        .header("content-type", "application/grpc")
        .header("x-app-version", &app.settings.version)
        .body(BodyExt::boxed(StreamBody::new(frames)))?)
}

/// An uncompressed message of two bytes: field 1 as a varint, SERVING (1) or NOT_SERVING (2).
fn health(serving: bool) -> Bytes {
    Bytes::from(vec![0, 0, 0, 0, 2, 0x08, if serving { 1 } else { 2 }])
}
