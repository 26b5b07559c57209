//! Bringing an Envoy up: from nothing, or in place of another.

use std::time::Duration;

use rustix::process::Signal;
use tokio::time::sleep;

use super::{
    Error, GENTLY, Result, Supervisor, binary,
    command::Launch,
    error::within,
    handover::Standing,
    program::{Form, Program, bootstrap_fingerprint, folder_fingerprints, token},
    running::{Envoy, Handle},
};
use crate::adapters::envoy::{Admin, logs, reasons};

/// Covers a first round of health checks, which Envoy waits for before it takes over.
const START_DEADLINE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(5);

impl Supervisor {
    /// Starts Envoy unless one is serving, and returns once its admin interface answers.
    pub async fn start(&self, bootstrap_digest: &str) -> Result<()> {
        self.change(async {
            if self.rescan()?.current.is_some() {
                return Ok(());
            }
            let Some(program) = self.checked_program().await? else {
                return Ok(());
            };
            self.start_cold(&program, bootstrap_digest).await
        })
        .await
    }

    /// Hot-restarts Envoy, and returns once the new one has taken over. On failure the old one
    /// goes on serving, though it may have closed its admin socket.
    ///
    /// The new Envoy serves what it can load from the files, so they should be ones that the old
    /// one has accepted.
    pub async fn replace(&self, bootstrap_digest: &str) -> Result<()> {
        self.change(async {
            let Some(program) = self.checked_program().await? else {
                return Ok(());
            };
            if self.finish_interrupted().await? {
                return Ok(());
            }
            self.validate(&program).await?;
            let roles = self.rescan()?;
            let Some(current) = roles.current else {
                return self.start_cold(&program, bootstrap_digest).await;
            };
            if !self.0.handover.is_possible(&current.launch) {
                tracing::warn!(
                    "Envoy's files in /dev/shm were removed, so it has to stop before it can start"
                );
                return self.start_cold(&program, bootstrap_digest).await;
            }
            self.0.handover.release(&current.launch)?;
            // Envoy's socket names allow three generations at a time.
            for old in &roles.predecessors {
                if old.launch.epoch.saturating_add(1) < current.launch.epoch {
                    old.end(&self.0.bootstrap, GENTLY).await?;
                }
            }
            self.0.handover.prepare(&current.launch)?;
            let Launch { base_id, epoch, .. } = current.launch;
            let launch =
                self.describe(&program, bootstrap_digest, base_id, epoch.saturating_add(1));
            let outcome = self
                .launch(&program, &launch, self.taken_over(&current))
                .await;
            self.conclude().await?;
            outcome
        })
        .await
    }

    async fn start_cold(&self, program: &Program, bootstrap_digest: &str) -> Result<()> {
        // Nothing serves meanwhile, so nothing is waited for.
        self.end_all(&[Signal::KILL]).await?;
        let launch = self.describe(program, bootstrap_digest, self.0.handover.reset()?, 0);
        let admin = Admin::new(self.0.layout.admin_socket());
        // Envoy binds that socket early, but answers only once it has loaded its bootstrap.
        let answering = async {
            while admin.server().await.is_err() {
                sleep(POLL).await;
            }
            Ok(())
        };
        let outcome = self.launch(program, &launch, answering).await;
        if outcome.is_err() {
            self.end_all(&[Signal::KILL]).await?;
        }
        outcome
    }

    /// Sees through a hot restart that a killed controller began, and tells whether it succeeded.
    /// Killing the successor outright could catch the old Envoy answering it, which is fatal.
    async fn finish_interrupted(&self) -> Result<bool> {
        let roles = self.rescan()?;
        let (Some(current), Some(successor)) = (roles.current, roles.successors.first()) else {
            return Ok(false);
        };
        let handle = successor.handle(&self.0.bootstrap)?;
        let outcome = unless_it_ends(handle, self.taken_over(&current)).await;
        self.conclude().await?;
        Ok(matches!(outcome, Ok(true)))
    }

    async fn taken_over(&self, old: &Envoy) -> Result<()> {
        while self
            .0
            .handover
            .standing(old.launch.base_id, old.launch.epoch)
            != Standing::Superseded
        {
            if !old.is_alive(&self.0.bootstrap)? {
                return Err(Error::Abandoned);
            }
            sleep(POLL).await;
        }
        Ok(())
    }

    /// Frees a successor that has taken over, and ends one that has not.
    async fn conclude(&self) -> Result<()> {
        let roles = self.rescan()?;
        for successor in &roles.successors {
            successor.end(&self.0.bootstrap, &[Signal::KILL]).await?;
        }
        roles
            .current
            .map_or(Ok(()), |current| self.0.handover.release(&current.launch))
    }

    fn describe(
        &self,
        program: &Program,
        bootstrap_digest: &str,
        base_id: u32,
        epoch: u32,
    ) -> Launch {
        let contained = matches!(program.form, Form::Image(_));
        Launch {
            base_id,
            epoch,
            token: token(),
            contained,
            program: program.fingerprint.clone(),
            bootstrap: bootstrap_fingerprint(bootstrap_digest),
            folders: if contained {
                folder_fingerprints(&self.folders())
            } else {
                Default::default()
            },
        }
    }

    /// Launches Envoy and waits until `ready`, or explains why it died.
    async fn launch(
        &self,
        program: &Program,
        launch: &Launch,
        ready: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let log_path = logs::envoy_log(&self.0.layout);
        let log = logs::open(&log_path).map_err(Error::file("open", &log_path))?;
        let log_start = log.metadata().map_or(0, |log| log.len());
        let mut arguments = launch.arguments(&self.0.bootstrap, &self.0.handover);
        let pid = match &program.form {
            Form::Binary(path) => binary::launch(path, &arguments, log).await?,
            Form::Image(image) => {
                arguments.extend(["--log-path".into(), log_path.clone().into()]);
                self.0
                    .containers
                    .launch(&launch.token, image, &arguments, &self.folders())
                    .await?
            }
        };
        let process = Handle::open(pid)?;
        let unseen = pid != 0 && process.is_none();
        if unless_it_ends(process, ready).await? {
            // In another PID namespace, Docker's pid is that of some other process.
            let found = self.rescan()?.current.is_some();
            return if found || !launch.contained {
                Ok(())
            } else {
                Err(Error::Invisible)
            };
        }
        let mut output = logs::since(&log_path, log_start).unwrap_or_default();
        if launch.contained {
            // What fails before Envoy has opened its log shows only here.
            match self.0.containers.answer(&launch.token).await {
                Ok(answer) => output += &answer.text,
                Err(Error::Deadline { .. }) if unseen => return Err(Error::Invisible),
                Err(_) => {}
            }
        }
        Err(Error::Died {
            reason: reasons::exit_reason(&output),
        })
    }
}

/// Waits for `ready`. False if the process ends first.
async fn unless_it_ends(
    process: Option<Handle>,
    ready: impl Future<Output = Result<()>>,
) -> Result<bool> {
    let Some(process) = process else {
        return Ok(false);
    };
    tokio::select! {
        biased;
        () = process.ended() => Ok(false),
        ready = within(START_DEADLINE, "Envoy to start", ready) => ready.map(|()| true),
    }
}
