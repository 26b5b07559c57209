//! The commands for getting started, and those that print what editors, shells and `man` read.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use anyhow::Context;
use clap::Subcommand;
use clap_complete::Shell;
use clap_mangen::Man;
use cutover_core::{manifest, state::layout::Layout};

use super::{
    Exit, Outcome, args,
    doctor::{self, Doctor},
    init::{self, Init},
    output,
};

#[derive(Subcommand)]
pub enum Setup {
    /// Write a first manifest, or convert a Compose file
    #[command(
        after_help = "Examples:\n  cutover init\n  cutover init --image shop:1.4.0 --port 3000\n  cutover init --from compose.yaml\n  docker compose config | cutover init --from -"
    )]
    Init(Init),
    /// Check that this host can run the manifests, and say how to fix it if not
    #[command(
        after_help = "Examples:\n  cutover doctor\n  cutover doctor -f /etc/cutover --envoy /opt/envoy"
    )]
    Doctor(Doctor),
    /// Print the JSON Schema of a manifest, for editors
    #[command(after_help = "Examples:\n  cutover schema > schema.json")]
    Schema,
    /// Print a shell's completion script
    #[command(
        after_help = "Examples:\n  cutover completions bash > /etc/bash_completion.d/cutover\n  cutover completions fish | source"
    )]
    Completions {
        /// The shell that will read it
        shell: Shell,
    },
    /// Write a man page for each command
    #[command(after_help = "Examples:\n  cutover man /usr/local/share/man/man1")]
    Man {
        /// Where to write them
        #[arg(value_name = "DIR")]
        folder: PathBuf,
    },
}

pub async fn setup(layout: impl Fn() -> anyhow::Result<Layout>, command: &Setup) -> Outcome {
    match command {
        Setup::Init(args) => init::init(layout().ok(), args).await?,
        Setup::Doctor(args) => return doctor::doctor(&layout()?, args).await,
        Setup::Schema => output::json(&manifest::schema())?,
        Setup::Completions { shell } => {
            // The script is generated into memory, because the generator panics if it writes to a
            // closed pipe.
            let mut script = Vec::new();
            clap_complete::generate(*shell, &mut args::command(), "cutover", &mut script);
            output::text(&String::from_utf8_lossy(&script))?;
        }
        Setup::Man { folder } => {
            let mut command = args::command().disable_help_subcommand(true);
            command.build();
            fs::create_dir_all(folder)
                .and_then(|()| write_man_pages(&command, folder))
                .with_context(|| format!("cannot write to {}", folder.display()))?;
        }
    }
    Ok(Exit::AsDesired)
}

fn write_man_pages(command: &clap::Command, folder: &Path) -> io::Result<()> {
    let page = Man::new(command.clone().after_help(None::<&str>))
        .source(concat!("cutover ", env!("CARGO_PKG_VERSION")));
    let mut roff = Vec::new();
    page.render(&mut roff)?;
    roff.extend(
        man_sections(
            &command
                .get_after_help()
                .map(ToString::to_string)
                .unwrap_or_default(),
        )
        .bytes(),
    );
    fs::write(folder.join(page.get_filename()), roff)?;
    command
        .get_subcommands()
        .try_for_each(|command| write_man_pages(command, folder))
}

/// Converts the text after a command's help into roff. Each heading, such as `Examples:`, becomes a
/// section in which line breaks are kept.
fn man_sections(after_help: &str) -> String {
    let line = |line: &str| match line.strip_suffix(':').filter(|_| !line.starts_with(' ')) {
        Some(heading) => format!(".SH \"{}\"\n.nf\n", heading.to_uppercase()),
        None => format!(
            "\\&{}\n",
            line.trim_start().replace('\\', "\\e").replace('-', "\\-")
        ),
    };
    after_help
        .lines()
        .filter(|line| !line.is_empty())
        .map(line)
        .collect()
}
