//! How the application behaves, as read from its environment.

use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;
use std::{env, io, process};

pub struct Settings {
    /// `APP_VERSION`, or else `CUTOVER_VERSION`.
    pub version: String,
    /// The container's short id, or else the process id.
    pub instance: String,
    /// `APP_LISTEN`, or else `CUTOVER_SOCKET`: a path, a TCP port, or `nowhere` for a worker.
    pub listen: Listen,
    /// `APP_PROTOCOL`: `http`, `grpc` or `tcp`.
    pub protocol: Protocol,
    /// `APP_ERROR_PERCENT`: the percentage of requests that fail, while the health check still passes.
    pub error_percent: u64,
    /// `APP_DELAY_MS`: added to each request but the health check.
    pub delay: Duration,
    /// `APP_CRASH_AFTER`: exits with code 42 after this many requests. With 0 it exits as it
    /// starts.
    pub crash_after: Option<u64>,
    /// `APP_UNHEALTHY`: fails the health check until asked for `/health/on`.
    pub unhealthy: bool,
    /// `APP_HEALTHY_IF`: fails the health check unless this file exists.
    pub healthy_if: Option<PathBuf>,
    /// `APP_IDLE_MS`: closes a connection that has been idle for so long.
    pub idle_timeout: Option<Duration>,
    /// `APP_IGNORE_SIGNALS`: only SIGKILL ends it.
    pub ignore_signals: bool,
}

pub enum Listen {
    Socket(PathBuf),
    Port(u16),
    Nowhere,
}

pub enum Protocol {
    Http,
    Grpc,
    Tcp,
}

impl Settings {
    pub fn from_environment() -> io::Result<Self> {
        let listen: String = read("APP_LISTEN")?
            .or(read("CUTOVER_SOCKET")?)
            .ok_or_else(|| io::Error::other("set APP_LISTEN or CUTOVER_SOCKET"))?;
        Ok(Self {
            version: read("APP_VERSION")?
                .or(read("CUTOVER_VERSION")?)
                .unwrap_or_else(|| "dev".into()),
            instance: read("HOSTNAME")?.unwrap_or_else(|| process::id().to_string()),
            listen: match listen.parse() {
                Ok(port) => Listen::Port(port),
                Err(_) if listen == "nowhere" => Listen::Nowhere,
                Err(_) => Listen::Socket(listen.into()),
            },
            protocol: match read::<String>("APP_PROTOCOL")?.as_deref() {
                None | Some("http") => Protocol::Http,
                Some("grpc") => Protocol::Grpc,
                Some("tcp") => Protocol::Tcp,
                Some(other) => {
                    return Err(io::Error::other(format!("unknown APP_PROTOCOL: {other}")));
                }
            },
            error_percent: read("APP_ERROR_PERCENT")?.unwrap_or(0),
            delay: Duration::from_millis(read("APP_DELAY_MS")?.unwrap_or(0)),
            crash_after: read("APP_CRASH_AFTER")?,
            unhealthy: read("APP_UNHEALTHY")?.unwrap_or(false),
            healthy_if: read("APP_HEALTHY_IF")?,
            idle_timeout: read("APP_IDLE_MS")?.map(Duration::from_millis),
            ignore_signals: read("APP_IGNORE_SIGNALS")?.unwrap_or(false),
        })
    }
}

fn read<T: FromStr>(name: &str) -> io::Result<Option<T>> {
    let parse = |text: String| {
        text.parse()
            .map_err(|_| io::Error::other(format!("bad {name}: {text}")))
    };
    env::var(name).ok().map(parse).transpose()
}
