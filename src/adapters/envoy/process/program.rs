//! The binary or image that should be running, and what it says before it is trusted with traffic.

use std::{
    collections::BTreeSet,
    ffi::OsString,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use cutover_core::base::digest;

use super::{
    Error, Launcher, Result, Supervisor, binary, command::Launch, container::Image, error::within,
    version,
};
use crate::adapters::envoy::reasons;

const ANSWER_DEADLINE: Duration = Duration::from_secs(60);
/// How often a look asks Docker which image the reference names, and how long it waits.
const IMAGE_INTERVAL: Duration = Duration::from_secs(5);
const IMAGE_PATIENCE: Duration = Duration::from_millis(250);

pub struct Program {
    pub form: Form,
    pub fingerprint: String,
}

pub enum Form {
    Binary(PathBuf),
    Image(Image),
}

/// The outcome of a run that does not serve.
pub struct Answer {
    pub success: bool,
    pub text: String,
}

impl Supervisor {
    /// `None` for an external Envoy.
    pub(super) async fn program(&self) -> Result<Option<Program>> {
        Ok(Some(match &self.0.launcher {
            Launcher::External => return Ok(None),
            Launcher::Binary(path) => Program {
                fingerprint: binary::fingerprint(path)?,
                form: Form::Binary(path.clone()),
            },
            Launcher::Image(reference) => {
                let image = self.0.containers.image(reference).await;
                let fingerprint = match &image {
                    Ok(image) => Some(digest(&image.id, 16)),
                    // Unless it is the tag of what runs that was removed, this is a new image.
                    Err(Error::ImageMissing(_)) => {
                        Some(self.0.memory.lock().image.clone().unwrap_or_default())
                    }
                    Err(_) => self.0.memory.lock().image.clone(),
                };
                self.0.memory.lock().image.clone_from(&fingerprint);
                Program {
                    form: Form::Image(image?),
                    fingerprint: fingerprint.unwrap_or_default(),
                }
            }
        }))
    }

    /// What cannot be found out just now counts as unchanged.
    pub(super) async fn is_outdated(&self, running: &Launch, bootstrap_digest: &str) -> bool {
        let wanted = match &self.0.launcher {
            Launcher::Binary(path) => binary::fingerprint(path).ok(),
            Launcher::Image(_) => self.recent_image().await,
            Launcher::External => None,
        };
        if wanted.as_ref() == Some(&running.program) {
            // It passed when it was launched.
            self.0.memory.lock().checked.clone_from(&wanted);
        }
        wanted.is_some_and(|wanted| wanted != running.program)
            || running.bootstrap != bootstrap_fingerprint(bootstrap_digest)
            || (running.contained
                && !folder_fingerprints(&self.folders()).is_subset(&running.folders))
    }

    async fn recent_image(&self) -> Option<String> {
        if self
            .0
            .memory
            .lock()
            .image_asked
            .is_none_or(|asked| asked.elapsed() >= IMAGE_INTERVAL)
        {
            self.0.memory.lock().image_asked = Some(Instant::now());
            let this = self.clone();
            // A slow answer is remembered for a later look.
            let asking = tokio::spawn(async move { this.program().await });
            let _ = tokio::time::timeout(IMAGE_PATIENCE, asking).await;
        }
        self.0.memory.lock().image.clone()
    }

    /// The program, once it is known to be an Envoy that is new enough.
    pub(super) async fn checked_program(&self) -> Result<Option<Program>> {
        let Some(program) = self.program().await? else {
            return Ok(None);
        };
        if self.0.memory.lock().checked.as_ref() != Some(&program.fingerprint) {
            let name = match &program.form {
                Form::Binary(path) => path.display().to_string(),
                Form::Image(image) => image.reference.clone(),
            };
            version::accept(
                &name,
                &self.ask(&program, &["--version".into()]).await?.text,
            )?;
            self.0.memory.lock().checked = Some(program.fingerprint.clone());
        }
        Ok(Some(program))
    }

    pub(super) async fn validate(&self, program: &Program) -> Result<()> {
        let options = [
            "--mode",
            "validate",
            "--log-level",
            "error",
            "--config-path",
        ]
        .map(OsString::from);
        let answer = self
            .ask(
                program,
                &[&options[..], &[self.0.bootstrap.clone().into()]].concat(),
            )
            .await?;
        if answer.success {
            Ok(())
        } else {
            Err(Error::Invalid {
                reason: reasons::exit_reason(&answer.text),
            })
        }
    }

    async fn ask(&self, program: &Program, arguments: &[OsString]) -> Result<Answer> {
        match &program.form {
            Form::Binary(path) => {
                within(
                    ANSWER_DEADLINE,
                    "Envoy to answer",
                    binary::ask(path, arguments),
                )
                .await
            }
            Form::Image(image) => {
                let token = token();
                self.0
                    .containers
                    .launch(&token, image, arguments, &self.folders())
                    .await?;
                self.0.containers.answer(&token).await
            }
        }
    }

    /// What a container must see. A folder that does not exist yet is mounted once it does.
    pub(super) fn folders(&self) -> Vec<PathBuf> {
        let state_dir = self.0.layout.root();
        let mut folders = self.0.memory.lock().socket_dirs.clone();
        // Docker would refuse the whole container over a mount of the root.
        folders.retain(|folder| {
            folder.parent().is_some() && !folder.starts_with(state_dir) && folder.is_dir()
        });
        [state_dir.to_owned()].into_iter().chain(folders).collect()
    }
}

pub fn token() -> String {
    format!("{:08x}", fastrand::u32(..))
}

pub fn bootstrap_fingerprint(bootstrap_digest: &str) -> String {
    digest(bootstrap_digest, 16)
}

/// These cover the inode, because a mount keeps showing a folder that was deleted and made again.
pub fn folder_fingerprints(folders: &[PathBuf]) -> BTreeSet<String> {
    let of = |folder: &Path| {
        Some(digest(
            format!("{} {}", folder.metadata().ok()?.ino(), folder.display()),
            8,
        ))
    };
    folders.iter().filter_map(|folder| of(folder)).collect()
}
