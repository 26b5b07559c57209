//! How the controller's status reaches those who follow it.

use std::sync::Arc;

use tokio::sync::watch;

use crate::status::Status;

/// `None` before the first pass.
pub type Statuses = watch::Receiver<Option<Arc<Status>>>;
