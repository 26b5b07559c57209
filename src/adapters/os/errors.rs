//! Formats an error and its chain of causes, for log lines and status messages.

use std::{error::Error, iter};

/// Formats an error and all its causes on one line: `cannot write x: No space left on device`.
pub fn causes(error: &(dyn Error + 'static)) -> String {
    chain(error)
        .map(ToString::to_string)
        .collect::<Vec<_>>()
        .join(": ")
}

/// Formats only the innermost cause. It suits the errors of HTTP clients, whose outer layers say
/// little more than that a request failed.
pub fn root_cause(error: &(dyn Error + 'static)) -> String {
    chain(error).last().unwrap_or(error).to_string()
}

fn chain<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    iter::successors(Some(error), |error| (*error).source())
}
