//! The log on stderr.

use std::{
    env,
    io::{self, Write},
};

use clap::{Args, ValueEnum};
use tracing::Level;
use tracing_subscriber::{
    filter::Targets,
    fmt::{self, format::Writer},
    prelude::*,
};

use super::progress;
use crate::adapters::os::system;

#[derive(Args)]
pub struct Logging {
    /// The least severe lines to log: error, warn, info or debug
    #[arg(
        long,
        global = true,
        value_name = "LEVEL",
        default_value = "info",
        display_order = 101
    )]
    log_level: Level,
    /// The form of the log's lines
    #[arg(
        long,
        global = true,
        value_name = "FORMAT",
        default_value = "text",
        display_order = 102
    )]
    log_format: LogFormat,
}

#[derive(Clone, Copy, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

pub fn start(logging: &Logging) {
    // Libraries stay quiet: Docker's client logs whole requests, with the containers' variables.
    let filter = Targets::new().with_target(env!("CARGO_CRATE_NAME"), logging.log_level);
    // A log that cannot be written, as into a closed pipe, must not end the controller.
    let lines = fmt::layer()
        .with_writer(|| AboveProgress)
        .with_target(false)
        .log_internal_errors(false);
    let lines = lines.with_timer(write_time as fn(&mut Writer<'_>) -> std::fmt::Result);
    let is_coloured = anstream::AutoStream::choice(&io::stderr()) != anstream::ColorChoice::Never;
    let lines = match logging.log_format {
        LogFormat::Text if is_journal() => lines.with_ansi(false).without_time().boxed(),
        LogFormat::Text => lines.with_ansi(is_coloured).boxed(),
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
    };
    let _ = tracing_subscriber::registry()
        .with(lines.with_filter(filter))
        .try_init();
}

/// As the events have it, so that the two can be laid side by side.
fn write_time(writer: &mut Writer<'_>) -> std::fmt::Result {
    writer.write_str(&system::rfc3339(system::now()))
}

/// Whether stderr is systemd's journal, which stamps each line itself.
fn is_journal() -> bool {
    let stderr =
        rustix::fs::fstat(io::stderr()).map(|file| format!("{}:{}", file.st_dev, file.st_ino));
    stderr.is_ok_and(|stderr| env::var("JOURNAL_STREAM") == Ok(stderr))
}

/// Is given one whole line at a time.
struct AboveProgress;

impl Write for AboveProgress {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        progress::above(|| io::stderr().write_all(line)).map(|()| line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
