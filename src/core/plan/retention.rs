//! How long a name that no route uses is kept for the requests that had already chosen it.

use std::{cmp::Reverse, time::Duration};

use crate::base::Timestamp;

const RETIRED_NAMES_LAST: Duration = Duration::from_secs(60);

/// Says of a name, by when it was retired, whether it is kept. Of the names retired before this
/// pass, at most the `most` latest are.
pub fn keeps(
    mut retired: Vec<Timestamp>,
    most: usize,
    now: Timestamp,
) -> impl Fn(Option<Timestamp>) -> bool {
    retired.sort_by_key(|moment| Reverse(*moment));
    let too_old = retired.get(most).copied().unwrap_or_default();
    move |retired| {
        retired.is_none_or(|at| at == now || (at > too_old && now.since(at) < RETIRED_NAMES_LAST))
    }
}
