//! Envoy's own life: starting it detached, adopting it again, hot-restarting and ending it.
//!
//! Nothing here is stored, and every method is safe to repeat after the controller was killed at
//! any point. Methods that change something take turns; `look` never waits for them.

mod binary;
mod clients;
mod command;
mod container;
mod detach;
mod error;
mod handover;
mod program;
mod roles;
mod running;
mod start;
mod version;

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use cutover_core::state::layout::Layout;
use parking_lot::Mutex;
use rustix::process::Signal;
use tokio::sync::watch;

use self::{container::Containers, handover::Handover, roles::Roles, running::Envoy};
pub use self::{
    error::{Error, Result},
    version::{MINIMUM, too_old},
};

const OFFICIAL_IMAGE: &str = "envoyproxy/envoy:v1.39.3";
/// SIGTERM lets Envoy flush its logs.
const GENTLY: &[Signal] = &[Signal::TERM, Signal::KILL];
/// How long a change waits for Docker to remove containers that have ended.
const TIDY_PATIENCE: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Launcher {
    Binary(PathBuf),
    Image(String),
    /// Someone else runs Envoy.
    External,
}

impl Launcher {
    /// `envoy` on PATH, or else the official image.
    pub fn found() -> Self {
        binary::on_path(Path::new("envoy"))
            .map_or_else(|| Self::Image(OFFICIAL_IMAGE.into()), Self::Binary)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProcessState {
    /// No Envoy of ours accepts connections, though one may be draining.
    Absent,
    External,
    Running {
        pid: u32,
        /// The binary, image, bootstrap or mounted folders are not the wanted ones.
        outdated: bool,
        predecessor: Option<Predecessor>,
    },
}

/// An Envoy that has handed over and is draining.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Predecessor {
    /// Clients are still connected, if only idly.
    pub busy: bool,
}

#[derive(Clone)]
pub struct Supervisor(Arc<Shared>);

struct Shared {
    launcher: Launcher,
    layout: Layout,
    bootstrap: PathBuf,
    handover: Handover,
    containers: Containers,
    turn: tokio::sync::Mutex<()>,
    memory: Mutex<Memory>,
    current: watch::Sender<Option<Envoy>>,
}

#[derive(Default)]
struct Memory {
    /// The last scan of /proc.
    envoys: Vec<Envoy>,
    /// Whether an earlier launcher left containers to remove.
    saw_container: bool,
    /// The fingerprint of the program whose version has passed.
    checked: Option<String>,
    /// The fingerprint of the wanted image, and when Docker was last asked for it.
    image: Option<String>,
    image_asked: Option<Instant>,
    socket_dirs: BTreeSet<PathBuf>,
}

impl Supervisor {
    pub fn new(launcher: Launcher, layout: &Layout) -> Self {
        let (owner, layout) = (layout.owner(), layout.clone());
        Self(Arc::new(Shared {
            launcher: match launcher {
                Launcher::Binary(path) => Launcher::Binary(binary::locate(path)),
                other => other,
            },
            bootstrap: layout.bootstrap(),
            handover: Handover::new(Path::new("/dev/shm"), &owner),
            containers: Containers::new(&layout),
            layout,
            turn: Default::default(),
            memory: Default::default(),
            current: Default::default(),
        }))
    }

    /// The host folders, beside the state directory, that an Envoy in a container must see.
    pub fn set_socket_dirs(&self, folders: BTreeSet<PathBuf>) {
        self.0.memory.lock().socket_dirs = folders;
    }

    /// During a hot restart this is the old Envoy, until the new one has taken over.
    pub async fn observe(&self, bootstrap_digest: &str) -> Result<ProcessState> {
        if self.0.launcher == Launcher::External {
            return Ok(ProcessState::External);
        }
        let idle = self.0.turn.try_lock();
        let known = self.0.memory.lock().envoys.clone();
        let unchanged = known
            .iter()
            .all(|envoy| envoy.is_alive(&self.0.bootstrap).unwrap_or(false));
        let roles = match idle.is_ok() && unchanged && !known.is_empty() {
            true => self.assign(known),
            false => self.rescan()?,
        };
        let Some(current) = roles.current else {
            return Ok(ProcessState::Absent);
        };
        // The controller may have been killed just before it could do this.
        if let Ok(_turn) = idle
            && let Err(error) = self.0.handover.release(&current.launch)
        {
            tracing::warn!(%error, "Envoy still depends on its predecessor");
        }
        let busy = roles
            .predecessors
            .iter()
            .map(|old| clients::has_clients(old.pid))
            .max();
        Ok(ProcessState::Running {
            pid: current.pid,
            outdated: self.is_outdated(&current.launch, bootstrap_digest).await,
            predecessor: busy.map(|busy| Predecessor { busy }),
        })
    }

    /// Checks that the binary or image is there, and is an Envoy that is new enough.
    pub async fn check(&self) -> Result<()> {
        self.change(async { self.checked_program().await.map(drop) })
            .await
    }

    /// Ends every Envoy that has handed over, cutting the connections that it still has.
    pub async fn stop_predecessor(&self) -> Result<()> {
        self.change(async {
            let roles = self.rescan()?;
            if let Some(current) = &roles.current {
                self.0.handover.release(&current.launch)?;
            }
            for old in &roles.predecessors {
                old.end(&self.0.bootstrap, GENTLY).await?;
            }
            Ok(())
        })
        .await
    }

    /// Ends every Envoy of ours, however it was launched, and removes what it leaves behind.
    pub async fn stop(&self) -> Result<()> {
        let _turn = self.0.turn.lock().await;
        self.end_all(GENTLY).await?;
        self.0.handover.remove()?;
        self.rescan()?;
        if self.uses_docker() {
            return self.0.containers.sweep(&[]).await;
        }
        // An earlier run may have left a container that has ended, but Docker may not be there.
        let _ = tokio::time::timeout(TIDY_PATIENCE, self.0.containers.sweep(&[])).await;
        Ok(())
    }

    /// Completes when the current Envoy ends, once for each. It follows hot restarts, and stays
    /// pending while there is no Envoy. Cancel-safe.
    pub async fn exited(&self) {
        let mut current = self.0.current.subscribe();
        loop {
            let envoy = current.borrow_and_update().clone();
            let ended = async {
                match envoy.map(|envoy| envoy.handle(&self.0.bootstrap)) {
                    Some(Ok(Some(handle))) => handle.ended().await,
                    Some(Ok(None)) => {}
                    // One that cannot be watched is left to the next look.
                    Some(Err(_)) | None => std::future::pending().await,
                }
            };
            tokio::select! {
                () = ended => break,
                _ = current.changed() => {}
            }
        }
        // Each end is reported once, so that a caller's loop cannot spin.
        self.0.current.send_replace(None);
    }

    /// Runs `work` in its turn, and then takes stock.
    async fn change(&self, work: impl Future<Output = Result<()>>) -> Result<()> {
        let _turn = self.0.turn.lock().await;
        let outcome = work.await;
        self.rescan()?;
        if self.uses_docker() {
            let envoys = self.0.memory.lock().envoys.clone();
            let keep: Vec<_> = envoys
                .iter()
                .map(|envoy| envoy.launch.token.as_str())
                .collect();
            // What is left now goes with the next change.
            if let Err(error) =
                error::within(TIDY_PATIENCE, "Docker", self.0.containers.sweep(&keep)).await
            {
                tracing::debug!(%error, "containers of ended Envoys are left");
            }
        }
        outcome
    }

    async fn end_all(&self, signals: &[Signal]) -> Result<()> {
        self.rescan()?;
        let envoys = self.0.memory.lock().envoys.clone();
        for envoy in &envoys {
            envoy.end(&self.0.bootstrap, signals).await?;
        }
        envoys
            .iter()
            .try_for_each(|envoy| self.0.handover.remove_segment(envoy.launch.base_id))
    }

    fn rescan(&self) -> Result<Roles> {
        // Held throughout, so that an older scan never overwrites a newer one.
        let mut memory = self.0.memory.lock();
        memory.envoys = running::scan(&self.0.bootstrap)?;
        memory.saw_container |= memory.envoys.iter().any(|envoy| envoy.launch.contained);
        Ok(self.assign(memory.envoys.clone()))
    }

    fn assign(&self, envoys: Vec<Envoy>) -> Roles {
        let roles = Roles::assign(envoys, |base_id, epoch| {
            self.0.handover.standing(base_id, epoch)
        });
        self.0.current.send_if_modified(|current| {
            // A death is left for `exited` to report.
            let changed = roles.current.is_some() && *current != roles.current;
            if changed {
                current.clone_from(&roles.current);
            }
            changed
        });
        roles
    }

    fn uses_docker(&self) -> bool {
        matches!(self.0.launcher, Launcher::Image(_)) || self.0.memory.lock().saw_container
    }
}
