//! Serves HTTP, within limits: no client may use up the controller's descriptors.

use std::{sync::Arc, time::Duration};

use axum::{Router, serve::Listener};
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{sync::Semaphore, time::timeout};

const MOST_CONNECTIONS: usize = 128;
/// For a request's head, counted from the connection's start.
const HEAD_PATIENCE: Duration = Duration::from_secs(5);
const LARGEST_HEAD: usize = 64 << 10;

/// Never ends. To drop it closes the listener, and lets the requests under way finish.
///
/// `patience` is for a whole exchange, since a client may never read its answer.
pub async fn serve(mut listener: impl Listener, router: Router, patience: Duration) {
    let places = Arc::new(Semaphore::new(MOST_CONNECTIONS));
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new())
        .header_read_timeout(HEAD_PATIENCE)
        .max_buf_size(LARGEST_HEAD)
        .keep_alive(false);
    while let Ok(place) = places.clone().acquire_owned().await {
        let (stream, _) = listener.accept().await;
        let exchange = http.serve_connection(
            TokioIo::new(stream),
            TowerToHyperService::new(router.clone()),
        );
        tokio::spawn(async move {
            let _ = timeout(patience, exchange).await;
            drop(place);
        });
    }
}
