//! `cutover publish` and `cutover fleet`.

mod host;
mod publish;
mod secrets;
mod status;
mod steer;
mod wait;

use std::{env, time::Duration};

use anyhow::Context;
use clap::{Args, Subcommand};
pub use host::{JoinArgs, join};
use humantime::parse_duration;

use super::{Outcome, args::Format, node::hostname};
use crate::{
    adapters::kv::StoreUrl,
    fleet::{Fleet, Head, Instruction},
};

#[derive(Subcommand)]
pub enum Commands {
    /// Check manifests, and store them as a fleet's next release
    #[command(after_help = "Examples:
  cutover publish -f manifests --to etcd://10.0.0.2:2379/shop --dry-run
  cutover publish --to consul://127.0.0.1:8500/shop --waves 1,25%,100% --wait")]
    Publish(publish::Publish),
    /// See and steer a fleet's release
    #[command(
        subcommand,
        after_help = "Examples:
  cutover fleet status -f etcd://10.0.0.2:2379/shop
  cutover fleet rollback -f etcd://10.0.0.2:2379/shop --wait"
    )]
    Fleet(Command),
}

#[derive(Subcommand)]
pub enum Command {
    /// Show each host's release, phase and traffic
    #[command(after_help = "Examples:
  cutover fleet status -f etcd://10.0.0.2:2379/shop
  cutover fleet status -f consul://127.0.0.1:8500/shop --json")]
    Status(Target),
    /// Show who published what, and how it ended
    #[command(after_help = "Examples:
  cutover fleet history -f etcd://10.0.0.2:2379/shop")]
    History(Target),
    /// End the step that the hosts' rollouts are at; if there is none, open the next wave
    #[command(after_help = "Examples:
  cutover fleet promote -f etcd://10.0.0.2:2379/shop
  cutover fleet promote -f etcd://10.0.0.2:2379/shop --full")]
    Promote {
        #[command(flatten)]
        target: Target,
        /// Put the latest release in force on every host now, even if it has failed
        #[arg(long)]
        full: bool,
    },
    /// Fail the release, and return its hosts to the last good one
    #[command(after_help = "Examples:
  cutover fleet abort -f etcd://10.0.0.2:2379/shop")]
    Abort(Target),
    /// Open no further wave, and hold the hosts' rollouts
    #[command(after_help = "Examples:
  cutover fleet pause -f etcd://10.0.0.2:2379/shop")]
    Pause(Target),
    /// Let a paused release go on
    #[command(after_help = "Examples:
  cutover fleet resume -f etcd://10.0.0.2:2379/shop")]
    Resume(Target),
    /// Publish an earlier release again
    #[command(after_help = "Examples:
  cutover fleet rollback -f etcd://10.0.0.2:2379/shop --wait
  cutover fleet rollback 12 -f etcd://10.0.0.2:2379/shop --waves 1,100%")]
    Rollback(publish::Rollback),
}

#[derive(Args)]
pub struct Target {
    /// etcd://HOST:PORT/PREFIX or consul://HOST:PORT/PREFIX
    #[arg(short = 'f', long = "file", value_name = "URL")]
    url: String,
    #[command(flatten)]
    format: Format,
}

#[derive(Args)]
struct Waiting {
    /// Show progress, and exit 0 once every live host has converged or 1 if the release fails
    #[arg(long)]
    wait: bool,
    /// With --wait, give up after this long; the release goes on
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    timeout: Option<Duration>,
    /// How long a host may be degraded, or not take the release, before it has failed [default: 5m]
    #[arg(long, value_name = "DURATION", value_parser = parse_patience)]
    patience: Option<Duration>,
}

fn parse_patience(text: &str) -> Result<Duration, String> {
    let patience = parse_duration(text).map_err(|error| error.to_string())?;
    (patience.as_secs() >= 1)
        .then_some(patience)
        .ok_or_else(|| "it must be at least 1s".to_owned())
}

pub async fn dispatch(command: &Commands) -> Outcome {
    let command = match command {
        Commands::Publish(args) => return publish::publish(args).await,
        Commands::Fleet(command) => command,
    };
    match command {
        Command::Status(target) => status::status(target).await,
        Command::History(target) => status::history(target).await,
        Command::Promote {
            target,
            full: false,
        } => steer::promote(target).await,
        Command::Promote { target, full: true } => {
            steer::instruct(target, Instruction::Finish).await
        }
        Command::Abort(target) => {
            steer::instruct(target, Instruction::Abort { by: whoami() }).await
        }
        Command::Pause(target) => steer::instruct(target, Instruction::Pause).await,
        Command::Resume(target) => steer::instruct(target, Instruction::Resume).await,
        Command::Rollback(args) => publish::rollback(args).await,
    }
}

/// Not left to clap, which would repeat a URL that has a password in it.
fn open(url: &str) -> anyhow::Result<Fleet> {
    Ok(Fleet::new(
        &url.parse::<StoreUrl>().map_err(anyhow::Error::msg)?,
    )?)
}

async fn require_head(fleet: &Fleet) -> anyhow::Result<Head> {
    fleet
        .state()
        .await?
        .context("nothing has been published there")
}

/// For the history. It proves nothing: the store's own log has who was authenticated.
fn whoami() -> String {
    let user = ["SUDO_USER", "USER", "LOGNAME"]
        .into_iter()
        .find_map(|name| env::var(name).ok());
    format!(
        "{}@{}",
        user.unwrap_or_else(|| rustix::process::getuid().as_raw().to_string()),
        hostname()
    )
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use crate::cli::args::command;

    #[test]
    fn every_subcommand_has_examples_that_parse() {
        for subcommand in command()
            .find_subcommand("fleet")
            .unwrap()
            .get_subcommands()
        {
            let help = subcommand.get_after_help().expect("examples").to_string();
            assert!(
                help.contains(&format!("cutover fleet {}", subcommand.get_name())),
                "{help}"
            );
            for example in help.lines().skip(1) {
                command()
                    .try_get_matches_from(example.split_whitespace())
                    .unwrap();
            }
        }
    }

    #[test]
    fn a_store_and_a_revision_have_different_variables() {
        let root = command();
        let variables = root.get_subcommands().filter_map(|subcommand| {
            let flag = subcommand
                .get_arguments()
                .find(|flag| flag.get_long() == Some("to"))?;
            Some((subcommand.get_name(), flag.get_env()?.to_str()?))
        });
        let expected = [
            ("publish", "CUTOVER_TO"),
            ("rollback", "CUTOVER_TO_REVISION"),
        ];
        assert_eq!(BTreeMap::from_iter(variables), expected.into());
    }
}
