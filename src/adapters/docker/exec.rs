//! `cutover exec`: runs an operator's command in a running instance, or in a new one-off container.

use bollard::{
    container::AttachContainerResults,
    exec::{StartExecOptions, StartExecResults},
    models::ExecConfig,
    query_parameters::{
        AttachContainerOptionsBuilder, ResizeContainerTTYOptionsBuilder, ResizeExecOptionsBuilder,
    },
};
use cutover_core::{base::InstanceId, state::observed::ContainerState};

use super::{
    Engine, Error, Launch, Result,
    engine::{POLL_INTERVAL, QUICK_TIMEOUT, READ_TIMEOUT, WRITE_TIMEOUT},
    labels::{
        Purpose, {self},
    },
    remove::ONE_OFF_STOP_TIMEOUT,
    run_dir::RunDir,
    start::Created,
    terminal,
};
use crate::adapters::os::errors::causes;

impl Engine {
    /// Runs `command` in the container, attached to this process's standard streams, and returns
    /// its exit code.
    pub async fn exec(&self, id: &InstanceId, command: Vec<String>) -> Result<i64> {
        self.existing(id.as_str()).await?;
        let operation = &format!("run a command in container {id}");
        let tty = terminal::is_interactive();
        let config = ExecConfig {
            cmd: Some(command),
            tty: Some(tty),
            attach_stdin: Some(true),
            attach_stdout: Some(true),
            attach_stderr: Some(true),
            ..Default::default()
        };
        let exec = &self
            .call(operation, WRITE_TIMEOUT, |docker| {
                docker.create_exec(id.as_str(), config)
            })
            .await?
            .id;
        let options = StartExecOptions {
            tty,
            ..Default::default()
        };
        let started = self
            .call(operation, WRITE_TIMEOUT, |docker| {
                docker.start_exec(exec, Some(options))
            })
            .await?;
        let StartExecResults::Attached { output, input } = started else {
            return Err(Error::new(operation, "Docker did not attach to it"));
        };
        let resize = |rows: u16, columns: u16| {
            let size = ResizeExecOptionsBuilder::new()
                .h(rows.into())
                .w(columns.into())
                .build();
            self.call(operation, QUICK_TIMEOUT, move |docker| {
                docker.resize_exec(exec, size)
            })
        };
        let run = async {
            let streams = AttachContainerResults { output, input };
            terminal::attach_stdio(streams, tty, resize)
                .await
                .map_err(|cause| Error::new(operation, cause))?;
            // Docker records the exit a moment after the output has ended.
            loop {
                let state = self
                    .call(operation, READ_TIMEOUT, |docker| docker.inspect_exec(exec))
                    .await?;
                if state.running != Some(true) {
                    return state
                        .exit_code
                        .ok_or_else(|| Error::new(operation, "Docker gave no exit code"));
                }
                tokio::time::sleep(POLL_INTERVAL).await;
            }
        };
        // Signals are caught, so that the terminal leaves raw mode before this process exits.
        let interruption =
            terminal::interruption().map_err(|error| Error::new(operation, error))?;
        tokio::select! {
            outcome = run => outcome,
            code = interruption => Ok(code),
        }
    }

    /// Like [`Self::exec`], but in a new container of the revision, where `command` replaces the
    /// entrypoint. The container is removed afterwards, also on SIGINT, SIGTERM or SIGHUP.
    pub async fn run_once(&self, launch: Launch, command: Vec<String>) -> Result<i64> {
        let tty = terminal::is_interactive();
        let purpose = Purpose::OneOff {
            command: &command,
            terminal: tty,
        };
        let name = labels::container_name(&self.owner, &launch.identity, purpose);
        let interruption =
            terminal::interruption().map_err(|error| Error::new("catch signals", error))?;
        let run_dir = RunDir::lock(self.layout.mounts().join(&name)).await?;
        let created = match self.create(&launch, &name, &run_dir, purpose).await {
            Ok(created) => created,
            Err(error) => {
                run_dir.delete();
                return Err(error);
            }
        };
        drop(run_dir);
        let id = created.id.clone();
        let outcome = tokio::select! {
            biased;
            code = interruption => Ok(code),
            outcome = self.run_attached(created, &name, tty) => outcome,
        };
        if let Err(error) = self.remove(&id, ONE_OFF_STOP_TIMEOUT).await {
            tracing::warn!("{}", causes(&error));
        }
        outcome
    }

    /// Starts a one-off container with our standard streams attached, and returns its exit code.
    async fn run_attached(&self, created: Created, name: &str, tty: bool) -> Result<i64> {
        let operation = &format!("attach to container {name}");
        // Attach before starting the container, so that no output is missed.
        let options = AttachContainerOptionsBuilder::new()
            .stream(true)
            .stdin(true)
            .stdout(true)
            .stderr(true);
        let options = Some(options.build());
        let streams = self
            .call(operation, WRITE_TIMEOUT, |docker| {
                docker.attach_container(name, options)
            })
            .await?;
        self.join_and_start(created, name).await?;
        let resize = |rows: u16, columns: u16| {
            let size = ResizeContainerTTYOptionsBuilder::new()
                .h(rows.into())
                .w(columns.into())
                .build();
            self.call(operation, QUICK_TIMEOUT, move |docker| {
                docker.resize_container_tty(name, size)
            })
        };
        terminal::attach_stdio(streams, tty, resize)
            .await
            .map_err(|cause| Error::new(operation, cause))?;
        loop {
            if let ContainerState::Exited { code, .. } = self.existing(name).await?.state {
                return Ok(code);
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
}
