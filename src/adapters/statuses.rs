//! How the controller's status reaches those who follow it.

use std::sync::Arc;

use cutover_core::state::status::Status;
use tokio::sync::watch;

/// `None` before the first pass.
pub type Statuses = watch::Receiver<Option<Arc<Status>>>;
