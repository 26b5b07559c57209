//! The flags that say how Envoy is run.

use std::path::PathBuf;

use clap::{ArgMatches, Args, parser::ValueSource};

use crate::adapters::envoy::process::Launcher;

#[derive(Args)]
pub struct EnvoyChoice {
    /// Envoy's binary [default: `envoy` on PATH, else the official image]
    #[arg(long, value_name = "PATH")]
    envoy: Option<PathBuf>,
    /// Run Envoy as a container of this image
    #[arg(long, value_name = "IMAGE")]
    envoy_image: Option<String>,
    /// Only write and confirm Envoy's files; something else runs it
    #[arg(long)]
    envoy_external: bool,
}

impl EnvoyChoice {
    pub fn launcher(&self) -> anyhow::Result<Launcher> {
        match (&self.envoy, &self.envoy_image, self.envoy_external) {
            (None, None, false) => Ok(Launcher::found()),
            (Some(path), None, false) => Ok(Launcher::Binary(path.clone())),
            (None, Some(image), false) => Ok(Launcher::Image(image.clone())),
            (None, None, true) => Ok(Launcher::External),
            _ => anyhow::bail!("give only one of --envoy, --envoy-image and --envoy-external"),
        }
    }

    /// If one of the three flags is on the command line, ignores those that came from environment
    /// variables.
    pub fn prefer_command_line(&mut self, matches: &ArgMatches) {
        let [has_binary, has_image, has_external] = ["envoy", "envoy_image", "envoy_external"]
            .map(|id| matches.value_source(id) == Some(ValueSource::CommandLine));
        if !(has_binary || has_image || has_external) {
            return;
        }
        if !has_binary {
            self.envoy = None;
        }
        if !has_image {
            self.envoy_image = None;
        }
        if !has_external {
            self.envoy_external = false;
        }
    }
}
