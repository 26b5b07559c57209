//! The sample application of the tests, the demo and the benchmark.
//!
//! It reports its version and instance in every response, and misbehaves on request. On SIGTERM it
//! exits at once, so any request that is still in flight when it is stopped fails visibly.

mod grpc;
mod http;
mod settings;

use std::fs::{self, File};
use std::io::{self, Write};
use std::process;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::{TcpSocket, UnixListener};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Notify;

use settings::{Listen, Protocol, Settings};

struct App {
    settings: Settings,
    healthy: AtomicBool,
    requests: AtomicU64,
    connections: AtomicU64,
    rebind: Notify,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> io::Result<()> {
    let settings = Settings::from_environment()?;
    let app: &'static App = Box::leak(Box::new(App {
        healthy: AtomicBool::new(!settings.unhealthy),
        requests: AtomicU64::new(0),
        connections: AtomicU64::new(0),
        rebind: Notify::new(),
        settings,
    }));
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;

    println!("{} is starting", app.settings.version);
    app.record("start");
    app.crash_if_due(0);
    tokio::spawn(async move {
        if let Err(error) = app.listen().await {
            eprintln!("cannot listen: {error}");
            process::exit(1);
        }
    });

    loop {
        tokio::select! {
            _ = terminate.recv() => app.record("SIGTERM"),
            _ = interrupt.recv() => app.record("SIGINT"),
        }
        if !app.settings.ignore_signals {
            process::exit(0);
        }
    }
}

impl App {
    /// Appends to a journal that outlives the container, where one is mounted.
    fn record(&self, event: &str) {
        if let Ok(mut journal) = File::options()
            .create(true)
            .append(true)
            .open("/journal/log")
        {
            let _ = journal.write_all(format!("{} {event}\n", self.settings.version).as_bytes());
        }
    }

    fn crash_if_due(&self, served: u64) {
        if self
            .settings
            .crash_after
            .is_some_and(|limit| served >= limit)
        {
            eprintln!("crashing as asked");
            process::exit(42);
        }
    }

    async fn listen(&'static self) -> io::Result<()> {
        match &self.settings.listen {
            Listen::Nowhere => Ok(()),
            Listen::Port(port) => {
                let socket = TcpSocket::new_v4()?;
                socket.set_reuseaddr(true)?;
                socket.bind(([0, 0, 0, 0], *port).into())?;
                // The backlog is large because a benchmark uses one app for 1,000 services, and a
                // connection attempt that the kernel drops is only retried after a second.
                let listener = socket.listen(4096)?;
                loop {
                    let (stream, _) = listener.accept().await?;
                    stream.set_nodelay(true)?;
                    tokio::spawn(self.serve(stream));
                }
            }
            Listen::Socket(path) => loop {
                let _ = fs::remove_file(path);
                let listener = UnixListener::bind(path)?;
                loop {
                    tokio::select! {
                        accepted = listener.accept() => tokio::spawn(self.serve(accepted?.0)),
                        () = self.rebind.notified() => break,
                    };
                }
            },
        }
    }

    /// Serves one connection. A peer that goes away is of no interest, so errors are dropped.
    async fn serve(&'static self, stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) {
        let connection = self.connections.fetch_add(1, Ordering::Relaxed);
        match self.settings.protocol {
            Protocol::Http => {
                let _ = http1::Builder::new()
                    .timer(TokioTimer::new())
                    .header_read_timeout(self.settings.idle_timeout)
                    .serve_connection(
                        TokioIo::new(stream),
                        service_fn(|r| http::handle(self, connection, r)),
                    )
                    .with_upgrades()
                    .await;
            }
            Protocol::Grpc => {
                let _ = http2::Builder::new(TokioExecutor::new())
                    .serve_connection(TokioIo::new(stream), service_fn(|r| grpc::handle(self, r)))
                    .await;
            }
            Protocol::Tcp => {
                let _ = self.echo_lines(stream).await;
            }
        }
    }

    async fn echo_lines(&self, stream: impl AsyncRead + AsyncWrite + Unpin) -> io::Result<()> {
        let mut lines = BufReader::new(stream).lines();
        while let Some(line) = lines.next_line().await? {
            lines
                .get_mut()
                .write_all(format!("{} {line}\n", self.settings.version).as_bytes())
                .await?;
        }
        Ok(())
    }
}
