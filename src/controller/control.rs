//! The control socket, which only the owner can open. A client sends one line of JSON, and gets
//! lines of JSON back.

use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    sync::Arc,
    time::Duration,
};

use cutover_core::{
    plan::Command,
    state::{layout::Layout, status::Status},
};
use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Lines},
    net::{UnixListener, UnixStream},
    sync::mpsc,
    time::{sleep, timeout},
};

use crate::adapters::statuses::Statuses;

const LONGEST_REQUEST: u64 = 64 * 1024;
const REQUEST_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Request {
    /// The status now, and again whenever it changes.
    Follow,
    Steer(Command),
    SetDrained(bool),
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Reply {
    Status(Arc<Status>),
    Done(String),
    Refused(String),
}

pub(super) struct Call {
    pub request: Request,
    stream: UnixStream,
}

pub(super) fn listen(layout: &Layout) -> io::Result<mpsc::Receiver<Call>> {
    // Bound where only the owner can enter, so that it is never open to others.
    let (staged, path) = (layout.envoy_dir().join("control"), layout.control_socket());
    let _ = fs::remove_file(&staged);
    let listener = UnixListener::bind(&staged)?;
    fs::set_permissions(&staged, Permissions::from_mode(0o600))?;
    fs::rename(&staged, path)?;
    let (calls, queue) = mpsc::channel(64);
    tokio::spawn(async move {
        while !calls.is_closed() {
            match listener.accept().await {
                Ok((stream, _)) => drop(tokio::spawn(receive(stream, calls.clone()))),
                // Such as being out of descriptors, which trying again at once would not mend.
                Err(_) => sleep(Duration::from_millis(100)).await,
            }
        }
    });
    Ok(queue)
}

async fn receive(mut stream: UnixStream, calls: mpsc::Sender<Call>) {
    let mut line = String::new();
    let mut reader = BufReader::new((&mut stream).take(LONGEST_REQUEST));
    if !matches!(
        timeout(REQUEST_PATIENCE, reader.read_line(&mut line)).await,
        Ok(Ok(1..))
    ) {
        return;
    }
    match serde_json::from_str(&line) {
        Ok(request) => drop(calls.send(Call { request, stream }).await),
        Err(_) => {
            let refusal =
                "the controller does not know that request; restart it to match this cutover";
            drop(send(&mut stream, &Reply::Refused(refusal.to_owned())).await);
        }
    }
}

async fn send(stream: &mut UnixStream, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    stream.write_all(&line).await
}

impl Call {
    pub fn report(mut self, mut statuses: Statuses) {
        tokio::spawn(async move {
            let mut ignored = [0];
            loop {
                let status = statuses.borrow_and_update().clone();
                if let Some(status) = status {
                    send(&mut self.stream, &Reply::Status(status)).await.ok()?;
                }
                tokio::select! {
                    changed = statuses.changed() => changed.ok()?,
                    _ = self.stream.read(&mut ignored) => return Some(()),
                }
            }
        });
    }

    /// The command is in force already. The client hears of it once it would survive a restart.
    pub fn confirm(
        mut self,
        message: String,
        saved: impl Future<Output = Result<(), String>> + Send + 'static,
    ) {
        tokio::spawn(async move {
            let reply = match saved.await {
                Ok(()) => Reply::Done(message),
                Err(error) => Reply::Refused(format!(
                    "{message}; but a restart of the controller would undo that: {error}"
                )),
            };
            send(&mut self.stream, &reply).await
        });
    }

    pub fn refuse(mut self, refusal: String) {
        tokio::spawn(async move { send(&mut self.stream, &Reply::Refused(refusal)).await });
    }
}

/// The client's end.
pub struct Connection(Lines<BufReader<UnixStream>>);

impl Connection {
    /// `None` if no controller is running.
    pub async fn open(layout: &Layout, request: &Request) -> io::Result<Option<Self>> {
        use io::ErrorKind::{
            BrokenPipe, ConnectionRefused, ConnectionReset, InvalidInput, NotFound,
        };
        let open = async {
            let mut stream = UnixStream::connect(layout.control_socket()).await?;
            send(&mut stream, request).await?;
            io::Result::Ok(Self(BufReader::new(stream).lines()))
        };
        match open.await {
            Err(error)
                if matches!(
                    error.kind(),
                    NotFound | ConnectionRefused | ConnectionReset | BrokenPipe | InvalidInput
                ) =>
            {
                Ok(None)
            }
            opened => opened.map(Some),
        }
    }

    /// `None` once the controller has gone. It is safe to cancel.
    pub async fn next(&mut self) -> io::Result<Option<Reply>> {
        let Ok(Some(line)) = self.0.next_line().await else {
            return Ok(None);
        };
        match serde_json::from_str(&line) {
            Err(error) if error.is_eof() => Ok(None),
            reply => Ok(Some(reply?)),
        }
    }
}
