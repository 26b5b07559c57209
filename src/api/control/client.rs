//! A command's end of the control socket.

use std::io::{self, ErrorKind};

use cutover_core::state::layout::Layout;
use tokio::{
    io::{AsyncBufReadExt, BufReader, Lines},
    net::UnixStream,
};

use super::{Reply, Request, send_line};

/// A connection on which a request has been sent.
pub struct Connection(Lines<BufReader<UnixStream>>);

impl Connection {
    /// Connects and sends the request. Returns `None` if no controller is running.
    pub async fn open(layout: &Layout, request: &Request) -> io::Result<Option<Self>> {
        let open = async {
            let mut stream = UnixStream::connect(layout.control_socket()).await?;
            send_line(&mut stream, request).await?;
            Ok(Self(BufReader::new(stream).lines()))
        };
        match open.await {
            Ok(connection) => Ok(Some(connection)),
            Err(error) if means_no_controller(&error) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Returns `None` once the controller has closed the connection. Cancelling it loses no reply.
    pub async fn next(&mut self) -> io::Result<Option<Reply>> {
        let Ok(Some(line)) = self.0.next_line().await else {
            return Ok(None);
        };
        match serde_json::from_str(&line) {
            // The controller ended in the middle of a line.
            Err(error) if error.is_eof() => Ok(None),
            reply => Ok(Some(reply?)),
        }
    }
}

/// `InvalidInput` is a path that is too long for a socket, at which no controller can listen.
fn means_no_controller(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::NotFound
            | ErrorKind::ConnectionRefused
            | ErrorKind::ConnectionReset
            | ErrorKind::BrokenPipe
            | ErrorKind::InvalidInput
    )
}
