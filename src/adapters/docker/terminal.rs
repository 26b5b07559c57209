//! Wires this process's standard streams to a process in a container.

use std::{
    future::pending,
    io::{self, IsTerminal, Read},
};

use bollard::container::AttachContainerResults;
use futures_util::TryStreamExt;
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};
use tokio::{
    io::{AsyncWrite, AsyncWriteExt},
    signal::unix::{SignalKind, signal},
    sync::mpsc,
};

use super::{LogChunk, LogStream, error::Cause};

pub(super) fn is_interactive() -> bool {
    io::stdin().is_terminal() && io::stdout().is_terminal()
}

/// Returns when the output ends. `resize` is given rows and columns, first and on each change.
pub(super) async fn relay<F: Future>(
    AttachContainerResults { mut output, input }: AttachContainerResults,
    terminal: bool,
    resize: impl Fn(u16, u16) -> F,
) -> Result<(), Cause> {
    let _raw = terminal.then(RawMode::enter).transpose()?;
    let print = async {
        while let Some(LogChunk { stream, bytes }) = output.try_next().await?.map(LogChunk::from) {
            match stream {
                LogStream::Stdout => write(tokio::io::stdout(), &bytes).await?,
                LogStream::Stderr => write(tokio::io::stderr(), &bytes).await?,
            }
        }
        Ok(())
    };
    let follow_size = async {
        let Some(Ok(mut changes)) = terminal.then(|| signal(SignalKind::window_change())) else {
            return;
        };
        while let Ok(size) = tcgetwinsize(io::stdout()) {
            resize(size.ws_row, size.ws_col).await;
            changes.recv().await;
        }
    };
    let feed = async {
        // The command is free to close its input early.
        let _ = tokio::join!(forward_input(input), follow_size);
        pending().await
    };
    tokio::select! {
        outcome = print => outcome,
        outcome = feed => outcome,
    }
}

async fn write(mut sink: impl AsyncWrite + Unpin, bytes: &[u8]) -> io::Result<()> {
    sink.write_all(bytes).await?;
    sink.flush().await
}

/// Reads on a thread of its own: a read on the runtime's would hold up the exit until a key is hit.
async fn forward_input(mut input: impl AsyncWrite + Unpin) -> io::Result<()> {
    let (sender, mut chunks) = mpsc::channel(4);
    std::thread::Builder::new()
        .name("stdin".to_owned())
        .spawn(move || {
            loop {
                let mut chunk = vec![0; 32 * 1024];
                match io::stdin().read(&mut chunk) {
                    Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                    Ok(0) | Err(_) => return,
                    Ok(length) => chunk.truncate(length),
                }
                if sender.blocking_send(chunk).is_err() {
                    return;
                }
            }
        })?;
    while let Some(chunk) = chunks.recv().await {
        write(&mut input, &chunk).await?;
    }
    input.shutdown().await
}

/// Passes every key to the container, Ctrl-C included, until it is dropped.
struct RawMode(Termios);

impl RawMode {
    fn enter() -> io::Result<Self> {
        let before = tcgetattr(io::stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        Ok(Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        // It fails only if the terminal is gone.
        let _ = tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
    }
}

/// Catches the signals that end a process from now on, and yields a shell's exit code for the first.
pub(super) fn interruption() -> io::Result<impl Future<Output = i64>> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hangup = signal(SignalKind::hangup())?;
    Ok(async move {
        let number = tokio::select! {
            _ = interrupt.recv() => libc::SIGINT,
            _ = terminate.recv() => libc::SIGTERM,
            _ = hangup.recv() => libc::SIGHUP,
        };
        128 + i64::from(number)
    })
}
