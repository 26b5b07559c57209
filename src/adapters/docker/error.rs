//! The one error of this adapter: what was tried, and why it failed.

use std::{io, time::Duration};

use bollard::errors::Error as ClientError;
use cutover_core::state::{
    observed::{JobError, JobErrorKind},
    status::printable,
};

use crate::adapters::os::errors::causes;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
#[error("cannot {operation}")]
pub struct Error {
    operation: String,
    #[source]
    cause: Cause,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Cause {
    #[error("{message}")]
    Refused { status: u16, message: String },
    #[error("Docker did not answer within {}", humantime::format_duration(*.0))]
    Silent(Duration),
    #[error("Docker cannot be reached")]
    Unreachable(#[source] Box<dyn std::error::Error + Send + Sync>),
    #[error("it does not belong to this state directory")]
    NotOurs,
    #[error(transparent)]
    Client(Box<ClientError>),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("{0}")]
    Other(String),
}

impl From<ClientError> for Cause {
    fn from(error: ClientError) -> Self {
        match error {
            ClientError::DockerResponseServerError {
                status_code,
                message,
            } => Self::Refused {
                status: status_code,
                message: printable(message.trim()),
            },
            ClientError::DockerStreamError { error } => Self::Other(printable(error.trim())),
            ClientError::HyperLegacyError { err } => Self::Unreachable(err.into()),
            ClientError::SocketNotFoundError(path) => {
                Self::Unreachable(format!("there is no socket at {path}").into())
            }
            // The parser's message can quote the answer, which holds a container's variables.
            ClientError::JsonDataError { column, .. } => Self::Other(format!(
                "Docker's answer is not understood at byte {column}"
            )),
            other => Self::Client(Box::new(other)),
        }
    }
}

impl From<&str> for Cause {
    fn from(text: &str) -> Self {
        Self::Other(text.to_owned())
    }
}

impl From<String> for Cause {
    fn from(text: String) -> Self {
        Self::Other(text)
    }
}

impl Error {
    pub(super) fn new(operation: impl Into<String>, cause: impl Into<Cause>) -> Self {
        Self {
            operation: operation.into(),
            cause: cause.into(),
        }
    }

    pub(super) fn is_conflict(&self) -> bool {
        matches!(self.cause, Cause::Refused { status: 409, .. })
    }

    /// Whether Docker answered, and said no.
    pub(super) fn is_refusal(&self) -> bool {
        matches!(self.cause, Cause::Refused { .. })
    }
}

impl From<Error> for JobError {
    fn from(error: Error) -> Self {
        let kind = match error.cause {
            // 409 is a conflict with another container, and 429 a rate limit. Both can pass.
            Cause::Refused {
                status: 400..=404, ..
            }
            | Cause::NotOurs => JobErrorKind::DockerRejected,
            _ => JobErrorKind::DockerUnavailable,
        };
        kind.error(causes(&error))
    }
}

/// Turns Docker's "no such thing" into `None`, and leaves every other failure a failure.
pub(super) fn if_found<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(Error {
            cause: Cause::Refused { status: 404, .. },
            ..
        }) => Ok(None),
        other => other.map(Some),
    }
}
