//! The control socket, through which commands reach a running controller. Only the owner of the
//! state directory can open it.
//!
//! A client sends one [`Request`] as a line of JSON, and gets one or more lines with a [`Reply`]
//! back. The command and the controller can be of different releases, so this format must not
//! change.

mod client;
mod server;

use std::{io, sync::Arc};

use cutover_core::state::status::Status;
use serde::{Deserialize, Serialize};
use tokio::{io::AsyncWriteExt, net::UnixStream};

pub use self::{client::Connection, server::Server};
pub use crate::controller::Request;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Reply {
    /// [`Request::Follow`] gets one of these at once, and another at each change.
    Status(Arc<Status>),
    /// The change has taken effect, and is saved.
    Done(String),
    Refused(String),
}

async fn send_line(stream: &mut UnixStream, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    stream.write_all(&line).await
}

#[cfg(test)]
mod tests {
    use cutover_core::plan::Command;
    use serde_json::{json, to_value};

    use super::*;

    #[test]
    fn requests_and_replies_have_the_format_of_the_first_release() {
        let abort = Request::Command(Command::Abort("web".into()));
        let messages = [
            (to_value(Request::Follow), json!("follow")),
            (to_value(abort), json!({"steer": {"abort": "web"}})),
            (
                to_value(Request::SetDrained(true)),
                json!({"setDrained": true}),
            ),
            (to_value(Reply::Done("a".into())), json!({"done": "a"})),
            (
                to_value(Reply::Refused("b".into())),
                json!({"refused": "b"}),
            ),
        ];
        for (message, expected) in messages {
            assert_eq!(message.unwrap(), expected);
        }
    }
}
