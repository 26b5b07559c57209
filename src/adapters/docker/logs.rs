//! What containers have printed.

use std::pin::pin;

use bollard::{container::LogOutput, query_parameters::LogsOptionsBuilder};
use bytes::Bytes;
use cutover_core::base::InstanceId;
use futures_util::{Stream, StreamExt, TryFutureExt, TryStreamExt, stream};

use super::{Engine, Error, Result, engine::QUESTION};

const MOST_LINES: u32 = 200;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LogChunk {
    pub stream: LogStream,
    /// As printed: neither escaped nor always a whole line.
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
    /// Ends after an error. With `follow` it ends when the container does, and may be silent for
    /// any time until then.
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
                            .call(&operation, QUESTION, |_| output.try_next())
                            .await?
                    };
                    Ok(next.map(|chunk| (chunk.into(), (engine, operation, output))))
                },
            ))
        };
        open.try_flatten_stream().boxed()
    }

    /// The last lines of both streams, whole and as printed, so that a secret can be found in them.
    pub async fn last_lines(&self, id: &InstanceId) -> Result<Vec<String>> {
        let mut chunks = pin!(self.logs(id, false, Some(MOST_LINES)));
        let mut text = Vec::new();
        // Docker cuts a long line into chunks, each of which counts as a line here.
        while let Some(chunk) = chunks.try_next().await? {
            text.extend_from_slice(&chunk.bytes);
        }
        Ok(String::from_utf8_lossy(&text)
            .lines()
            .map(str::to_owned)
            .collect())
    }
}
