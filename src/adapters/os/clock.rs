//! The wall clock, which the pure core is handed and never reads.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use cutover_core::base::Timestamp;

pub fn now() -> Timestamp {
    Timestamp::default()
        + SystemTime::now()
            .duration_since(UNIX_EPOCH)
            .unwrap_or_default()
}

pub fn rfc3339(moment: Timestamp) -> String {
    /// The end of the year 9999, past which the format has no form.
    const LATEST: u64 = 253_402_300_799_999;
    humantime::format_rfc3339_millis(UNIX_EPOCH + Duration::from_millis(moment.0.min(LATEST)))
        .to_string()
}
