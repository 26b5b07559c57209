//! What the kernel says about this machine: the time and the host name.
//!
//! The core crate never reads either. It is given them as arguments.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use cutover_core::base::Timestamp;

/// Reads the wall clock, which can jump when it is set.
pub fn now() -> Timestamp {
    Timestamp::default()
        + SystemTime::now()
            .duration_since(UNIX_EPOCH)
            .unwrap_or_default()
}

/// Formats a timestamp in UTC, with milliseconds.
pub fn rfc3339(timestamp: Timestamp) -> String {
    /// The end of the year 9999. RFC 3339 cannot express a later time.
    const MAX_MILLIS: u64 = 253_402_300_799_999;
    let time = UNIX_EPOCH + Duration::from_millis(timestamp.0.min(MAX_MILLIS));
    humantime::format_rfc3339_millis(time).to_string()
}

/// The host name, as `uname -n` prints it.
pub fn hostname() -> String {
    rustix::system::uname()
        .nodename()
        .to_string_lossy()
        .into_owned()
}
