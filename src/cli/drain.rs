//! `cutover drain` and `cutover undrain`: take the host out of service, and put it back.

use std::time::{Duration, Instant};

use clap::Subcommand;
use cutover_core::state::layout::Layout;
use humantime::{format_duration, parse_duration};
use tokio::time::sleep;

use super::{Exit, Outcome, args::Format, operator::send_request, output};
use crate::{
    adapters::{
        envoy::{Admin, AdminError},
        os::errors::causes,
    },
    api::control::Request,
};

const POLL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Subcommand)]
pub enum Drain {
    /// Take the host out of /readyz and discovery, and wait for its requests to end
    #[command(
        after_help = "Examples:\n  cutover drain && reboot\n  cutover drain --settle 30s --timeout 10m"
    )]
    Drain {
        /// How long no request must arrive before the host counts as drained
        #[arg(long, value_name = "DURATION", default_value = "3s", value_parser = parse_duration)]
        settle: Duration,
        /// Give up waiting after this long; the host stays drained
        #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = parse_duration)]
        timeout: Duration,
        #[command(flatten)]
        format: Format,
    },
    /// Put a drained host back into service
    #[command(after_help = "Examples:\n  cutover undrain")]
    Undrain(Format),
}

pub async fn drain(layout: &Layout, command: &Drain) -> Outcome {
    let (Drain::Drain { format, .. } | Drain::Undrain(format)) = command;
    let drained = matches!(command, Drain::Drain { .. });
    let mut message = send_request(layout, &Request::SetDrained(drained)).await?;
    let mut exit = Exit::AsDesired;
    if let Drain::Drain {
        settle, timeout, ..
    } = command
    {
        message =
            match wait_until_quiet(&Admin::new(layout.admin_socket()), *settle, *timeout).await {
                Ok(()) => format!("{message}, and its requests have ended"),
                Err(reason) => {
                    exit = Exit::Differs;
                    format!(
                        "{message}, but after {} {reason}",
                        format_duration(*timeout)
                    )
                }
            };
    }
    match (format.json, exit) {
        (true, _) => output::json(&serde_json::json!({ "drained": drained, "message": message }))?,
        (false, Exit::AsDesired) => output::line(&message)?,
        (false, _) => output::error(&message),
    }
    Ok(exit)
}

/// Waits until no request has arrived for `settle`, and none is in flight. The error says what was
/// still going on at the timeout.
///
/// Load balancers learn of a drain a little later, and do not report when they have. So a single
/// idle moment proves nothing, and only a period without requests does.
async fn wait_until_quiet(
    envoy: &Admin,
    settle: Duration,
    timeout: Duration,
) -> Result<(), String> {
    let began = Instant::now();
    let mut last_arrivals = None;
    let mut quiet_since = began;
    loop {
        let poll = async { Ok::<_, AdminError>((envoy.is_busy().await?, envoy.arrivals().await?)) };
        let reason = match poll.await {
            Err(error) if error.is_absent() => return Ok(()),
            Err(error) => format!("Envoy cannot be asked: {}", causes(&error)),
            Ok((is_busy, arrivals)) => {
                if last_arrivals.replace(arrivals) != Some(arrivals) {
                    quiet_since = Instant::now();
                }
                match (is_busy, quiet_since.elapsed() >= settle) {
                    (false, true) => return Ok(()),
                    (true, true) => "requests are still in flight".to_owned(),
                    (_, false) => "requests are still coming".to_owned(),
                }
            }
        };
        if began.elapsed() >= timeout {
            return Err(reason);
        }
        sleep(POLL_INTERVAL).await;
    }
}
