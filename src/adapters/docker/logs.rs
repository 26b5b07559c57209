//! Reads the output of containers.

use std::pin::pin;

use bollard::{container::LogOutput, query_parameters::LogsOptionsBuilder};
use bytes::Bytes;
use cutover_core::base::InstanceId;
use futures_util::{Stream, StreamExt, TryFutureExt, TryStreamExt, stream};

use super::{Engine, Error, Result, engine::READ_TIMEOUT};

/// How many lines [`Engine::last_lines`] reads.
const MAX_EXCERPT_LINES: u32 = 200;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LogChunk {
    pub stream: LogStream,
    /// The raw output. It is not escaped, and may not be a whole line.
    pub bytes: Bytes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogStream {
    Stdout,
    Stderr,
}

impl From<LogOutput> for LogChunk {
    fn from(output: LogOutput) -> Self {
        let is_stderr = matches!(output, LogOutput::StdErr { .. });
        Self {
            stream: if is_stderr {
                LogStream::Stderr
            } else {
                LogStream::Stdout
            },
            bytes: output.into_bytes(),
        }
    }
}

impl Engine {
    /// Streams a container's output, or only its last `tail` lines. The stream ends after an error.
    ///
    /// With `follow`, the stream lasts until the container exits and has no timeout, because a
    /// container may print nothing for a long time.
    pub fn logs(
        &self,
        id: &InstanceId,
        follow: bool,
        tail: Option<u32>,
    ) -> impl Stream<Item = Result<LogChunk>> + Send + Unpin + use<> {
        let (engine, id) = (self.clone(), id.clone());
        let open = async move {
            let operation = format!("read the log of container {id}");
            engine.existing(id.as_str()).await?;
            let tail = tail.map_or_else(|| "all".to_owned(), |lines| lines.to_string());
            let options = LogsOptionsBuilder::new()
                .stdout(true)
                .stderr(true)
                .follow(follow)
                .tail(&tail);
            let output = engine
                .client(&operation)
                .await?
                .logs(id.as_str(), Some(options.build()))
                .boxed();
            Ok(stream::try_unfold(
                (engine, operation, output),
                move |(engine, operation, mut output)| async move {
                    let next = if follow {
                        output
                            .try_next()
                            .await
                            .map_err(|error| Error::new(&operation, error))?
                    } else {
                        engine
                            .call(&operation, READ_TIMEOUT, |_| output.try_next())
                            .await?
                    };
                    Ok(next.map(|chunk| (chunk.into(), (engine, operation, output))))
                },
            ))
        };
        open.try_flatten_stream().boxed()
    }

    /// Returns the last lines of stdout and stderr. They are neither shortened nor escaped, so that
    /// the caller can still find and mask secrets in them.
    pub async fn last_lines(&self, id: &InstanceId) -> Result<Vec<String>> {
        let mut chunks = pin!(self.logs(id, false, Some(MAX_EXCERPT_LINES)));
        let mut text = Vec::new();
        // Docker splits a long line into chunks, and counts each as a line for `tail`. Joining the
        // chunks restores the line.
        while let Some(chunk) = chunks.try_next().await? {
            text.extend_from_slice(&chunk.bytes);
        }
        Ok(String::from_utf8_lossy(&text)
            .lines()
            .map(str::to_owned)
            .collect())
    }
}
