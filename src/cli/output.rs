//! Writing to the standard streams. Colour is dropped where it is not wanted.

use std::io::{self, Write};

use anstyle::AnsiColor;
use anyhow::Context;
use cutover_core::{state::status::printable, yaml::Problem};
use serde::Serialize;

use super::Exit;

/// The reader has had enough, as `head` does.
#[derive(Debug, thiserror::Error)]
#[error("standard output is closed")]
struct Closed;

pub fn text(text: &str) -> anyhow::Result<()> {
    let mut stdout = anstream::stdout().lock();
    match stdout
        .write_all(text.as_bytes())
        .and_then(|()| stdout.flush())
    {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(Closed.into()),
        written => written.context("cannot write to standard output"),
    }
}

pub fn line(line: &str) -> anyhow::Result<()> {
    text(&format!("{line}\n"))
}

pub fn json(value: &impl Serialize) -> anyhow::Result<()> {
    line(&serde_json::to_string_pretty(value)?)
}

/// For a stream of values, one to a line.
pub fn json_line(value: &impl Serialize) -> anyhow::Result<()> {
    line(&serde_json::to_string(value)?)
}

/// To stderr, which has nowhere to report its own failure.
pub fn note(line: &str) {
    let _ = writeln!(anstream::stderr().lock(), "{line}");
}

pub fn error(message: &str) {
    let red = AnsiColor::Red.on_default().bold();
    note(&format!("{red}error{red:#}: {}", printable(message)));
}

pub fn problem(problem: &Problem) {
    note(&format!("{}\n", problem.report()));
}

pub fn fail(failure: &anyhow::Error) -> Exit {
    if failure.is::<Closed>() {
        // As a shell reports a process that SIGPIPE has ended.
        return Exit::PassedOn(141);
    }
    error(&format!("{failure:#}"));
    Exit::Refused
}

pub fn count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
