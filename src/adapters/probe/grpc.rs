//! `grpc.health.v1.Health/Check`, whose two messages are small enough to encode by hand.

use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::{
    HeaderMap, Request, StatusCode,
    client::conn::http2,
    header::{CONTENT_TYPE, HOST, TE},
};
use hyper_util::rt::TokioExecutor;

use super::{
    check::{Check, Connection, Miss},
    http,
};

/// Field 1 of the request: the service's name, with its length.
const SERVICE_FIELD: u8 = 0x0a;
/// Field 1 of the answer: the status, as a number.
const STATUS_FIELD: u8 = 0x08;

pub(super) async fn check(check: &Check<'_>, connection: impl Connection) -> Result<(), Miss> {
    let service = &check.health.grpc_service;
    let request = Request::post(format!(
        "http://{}/grpc.health.v1.Health/Check",
        check.host()
    ))
    .header(CONTENT_TYPE, "application/grpc")
    .header(TE, "trailers");
    let mut request = http::complete(check, request, Full::new(question(service)))?;
    request.headers_mut().remove(HOST);
    let no_answer = |_| Miss::new("no answer over HTTP/2");
    let (mut sender, driver) = http2::handshake(TokioExecutor::new(), connection)
        .await
        .map_err(no_answer)?;
    http::drive(driver, async {
        let response = sender.send_request(request).await.map_err(no_answer)?;
        http::judge(check, &response, response.status() == StatusCode::OK)?;
        let (head, body) = response.into_parts();
        let body = Limited::new(body, http::LONGEST_BODY).collect().await;
        let body = body.map_err(|_| Miss::new("the answer is cut off or too long"))?;
        match body
            .trailers()
            .and_then(call_status)
            .or_else(|| call_status(&head.headers))
        {
            Some(0) => serving(&body.to_bytes()),
            // A server with no health service has at least shown that it speaks gRPC.
            Some(12) if service.is_empty() => Ok(()),
            Some(12) => Err(Miss::new("UNIMPLEMENTED")),
            Some(5) => Err(Miss::new("NOT_FOUND")),
            Some(14) => Err(Miss::new("UNAVAILABLE")),
            Some(code) => Err(Miss::new(format!("gRPC status {code}"))),
            None => Err(Miss::new("the answer is not gRPC")),
        }
    })
    .await
}

fn call_status(headers: &HeaderMap) -> Option<u32> {
    headers.get("grpc-status")?.to_str().ok()?.parse().ok()
}

fn question(service: &str) -> Bytes {
    let mut message = Vec::new();
    if !service.is_empty() {
        message.push(SERVICE_FIELD);
        let mut length = service.len();
        while length >= 0x80 {
            message.push(length as u8 | 0x80);
            length >>= 7;
        }
        message.push(length as u8);
        message.extend(service.as_bytes());
    }
    let length = u32::try_from(message.len())
        .unwrap_or(u32::MAX)
        .to_be_bytes();
    [&[0][..], &length, &message].concat().into()
}

/// A frame is a byte for compression, four for the length, and the message.
fn serving(frame: &[u8]) -> Result<(), Miss> {
    Err(Miss::new(match frame {
        [0, _, _, _, _, STATUS_FIELD, 1, ..] => return Ok(()),
        [0, _, _, _, _, STATUS_FIELD, 2, ..] => "NOT_SERVING",
        [0, _, _, _, _, STATUS_FIELD, 3, ..] => "SERVICE_UNKNOWN",
        [0, 0, 0, 0, 0] | [0, _, _, _, _, STATUS_FIELD, ..] => "UNKNOWN",
        _ => "the answer is not a health status",
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_question_is_a_framed_protobuf_message() {
        assert_eq!(question("")[..], [0, 0, 0, 0, 0]);
        assert_eq!(question("ab")[..], [0, 0, 0, 0, 4, 0x0a, 2, b'a', b'b']);
        assert_eq!(
            question(&"a".repeat(300))[..8],
            [0, 0, 0, 1, 47, 0x0a, 0xac, 2]
        );
    }
}
