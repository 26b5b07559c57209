//! Serves HTTP with limits on connections and time, so that no client can use up the controller's
//! file descriptors.

use std::{sync::Arc, time::Duration};

use axum::{Router, serve::Listener};
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{sync::Semaphore, time::timeout};

const MAX_CONNECTIONS: usize = 128;
/// The timeout for receiving a request's head, counted from the start of the connection.
const HEAD_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_HEAD_BYTES: usize = 64 << 10;

/// Serves `router`, with one request on each connection. The future never completes. Dropping it
/// closes the listener, and lets the requests in progress finish.
///
/// `exchange_timeout` covers a whole request and its response, because a client may never read the
/// response.
pub async fn serve(mut listener: impl Listener, router: Router, exchange_timeout: Duration) {
    let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new())
        .header_read_timeout(HEAD_TIMEOUT)
        .max_buf_size(MAX_HEAD_BYTES)
        .keep_alive(false);
    while let Ok(permit) = permits.clone().acquire_owned().await {
        let (stream, _) = listener.accept().await;
        let exchange = http.serve_connection(
            TokioIo::new(stream),
            TowerToHyperService::new(router.clone()),
        );
        tokio::spawn(async move {
            let _ = timeout(exchange_timeout, exchange).await;
            drop(permit);
        });
    }
}
