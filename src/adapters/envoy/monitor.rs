//! Keeps what is known of Envoy fresh: within milliseconds while something waits on it, and every
//! second otherwise.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use cutover_core::{
    state::{
        layout::Layout,
        observed::{EnvoyProcess, ObservedEnvoy, ObservedPredecessor},
    },
    xds::{ConfigVersion, FileId},
};
use tokio::sync::{Notify, mpsc, oneshot, watch};

use super::{
    admin::{
        Admin, {self},
    },
    lag::Lag,
    logs,
    process::{ProcessState, Supervisor, too_old},
};
use crate::adapters::os::{errors::causes, system};

const AT_REST: Duration = Duration::from_secs(1);
/// Envoy needs about this long to load a small file, and asking sooner would only slow it.
const FIRST_ASK: Duration = Duration::from_millis(2);
const SLOWEST_ASK: Duration = Duration::from_millis(100);
/// How long Envoy may be out of reach before only a new one can help.
const SOCKET_IS_LOST: Duration = Duration::from_secs(2);

/// What the controller waits for.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Interest {
    pub bootstrap_digest: String,
    /// The writes that Envoy has yet to confirm.
    pub unconfirmed: BTreeMap<FileId, ConfigVersion>,
    pub awaits_confirmation: bool,
    pub awaits_drain: bool,
    /// A start or a hot restart is under way.
    pub is_changing: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct EnvoySnapshot {
    pub observed: ObservedEnvoy,
    pub pid: Option<u32>,
    pub version: Option<String>,
    /// The bootstrap that the process was last compared with.
    pub bootstrap_digest: String,
    /// Why it has refused files that it has yet to confirm.
    pub rejections: Vec<String>,
}

#[derive(Clone)]
pub struct Monitor {
    interest: watch::Sender<Interest>,
    sight: watch::Receiver<EnvoySnapshot>,
    refreshes: mpsc::UnboundedSender<oneshot::Sender<()>>,
}

impl Monitor {
    /// `wake` is notified whenever [`Self::sight`] has changed.
    pub fn start(
        supervisor: Supervisor,
        admin: Admin,
        layout: &Layout,
        interest: Interest,
        wake: Arc<Notify>,
    ) -> Self {
        let (interest, asked) = watch::channel(interest);
        let (report, sight) = watch::channel(EnvoySnapshot::default());
        let (refreshes, queue) = mpsc::unbounded_channel();
        let watch = Watch {
            supervisor,
            admin,
            log: logs::envoy_log(layout),
            sight: EnvoySnapshot::default(),
            is_live: false,
            looked: None,
            unreachable: None,
            lag: Lag::default(),
        };
        tokio::spawn(watch.run(asked, queue, report, wake));
        Self {
            interest,
            sight,
            refreshes,
        }
    }

    pub fn snapshot(&self) -> EnvoySnapshot {
        self.sight.borrow().clone()
    }

    pub fn is_changing(&self) -> bool {
        self.interest.borrow().is_changing
    }

    pub fn set_interest(&self, interest: Interest) {
        self.interest
            .send_if_modified(|current| std::mem::replace(current, interest) != *current);
    }

    /// Returns once [`Self::sight`] shows Envoy as it is now.
    pub async fn refresh(&self) {
        let (done, refreshed) = oneshot::channel();
        if self.refreshes.send(done).is_ok() {
            let _ = refreshed.await;
        }
    }
}

struct Watch {
    supervisor: Supervisor,
    admin: Admin,
    log: PathBuf,
    sight: EnvoySnapshot,
    is_live: bool,
    looked: Option<Instant>,
    unreachable: Option<Instant>,
    lag: Lag,
}

impl Watch {
    async fn run(
        mut self,
        mut interest: watch::Receiver<Interest>,
        mut refreshes: mpsc::UnboundedReceiver<oneshot::Sender<()>>,
        report: watch::Sender<EnvoySnapshot>,
        wake: Arc<Notify>,
    ) {
        let (mut pause, mut refreshed) = (FIRST_ASK, None::<oneshot::Sender<()>>);
        loop {
            let asked = interest.borrow_and_update().clone();
            let began = Instant::now();
            self.sample(&asked).await;
            if report
                .send_if_modified(|sight| std::mem::replace(sight, self.sight.clone()) != *sight)
            {
                wake.notify_one();
            }
            refreshed.take().map(|done| done.send(()));

            // Never more than half of the time of Envoy's main thread.
            pause = (pause * 3 / 2)
                .min(SLOWEST_ASK)
                .max(began.elapsed().min(AT_REST));
            let is_eager = asked.awaits_confirmation
                || asked.awaits_drain
                || (self.sight.pid.is_some() && !self.is_live);
            tokio::select! {
                () = tokio::time::sleep(if is_eager { pause } else { AT_REST }) => {}
                () = self.supervisor.exited() => self.looked = None,
                Some(done) = refreshes.recv() => (refreshed, self.looked, pause) = (Some(done), None, FIRST_ASK),
                changed = interest.changed() => {
                    if changed.is_err() {
                        return;
                    }
                    pause = FIRST_ASK;
                    tokio::time::sleep(FIRST_ASK).await;
                }
            }
        }
    }

    async fn sample(&mut self, interest: &Interest) {
        let is_due = self
            .looked
            .is_none_or(|looked| looked.elapsed() >= AT_REST - SLOWEST_ASK);
        if is_due
            || self.sight.observed.admin_error.is_some()
            || self.sight.bootstrap_digest != interest.bootstrap_digest
        {
            self.look(interest).await;
        }
        (
            self.sight.observed.in_flight,
            self.sight.observed.admin_error,
        ) = (None, None);
        if self.sight.observed.process == EnvoyProcess::Absent {
            return self.sight.rejections.clear();
        }
        match self.ask(interest).await {
            Ok(()) => self.unreachable = None,
            // One that is starting has no socket yet.
            Err(admin::Error::Connect { .. }) if interest.is_changing => self.unreachable = None,
            Err(error) => {
                let is_gone = matches!(error, admin::Error::Connect { .. });
                self.unreachable = is_gone.then(|| self.unreachable.unwrap_or_else(Instant::now));
                self.sight.observed.admin_error = Some(causes(&error));
                self.is_live = false;
            }
        }
        let is_deaf = self.lag.is_deaf();
        if is_deaf && self.sight.observed.admin_error.is_none() {
            self.sight.observed.admin_error =
                Some("it no longer notices changes to its files".to_owned());
        }
        if let EnvoyProcess::Running { outdated, .. } = &mut self.sight.observed.process {
            *outdated |= is_deaf
                || self
                    .unreachable
                    .is_some_and(|since| since.elapsed() > SOCKET_IS_LOST);
        }
    }

    async fn look(&mut self, interest: &Interest) {
        self.looked = Some(Instant::now());
        self.sight
            .bootstrap_digest
            .clone_from(&interest.bootstrap_digest);
        let earlier = match self.sight.observed.process {
            EnvoyProcess::Running { predecessor, .. } => predecessor,
            _ => None,
        };
        let (process, pid) = match self.supervisor.observe(&interest.bootstrap_digest).await {
            Ok(ProcessState::Absent) => (EnvoyProcess::Absent, None),
            Ok(ProcessState::External) => (EnvoyProcess::External, self.admin.pid().await),
            Ok(ProcessState::Running {
                pid,
                outdated,
                predecessor,
            }) => {
                let since = earlier.map_or_else(system::now, |earlier| earlier.since);
                let predecessor = predecessor.map(|old| ObservedPredecessor {
                    busy: old.busy,
                    since,
                });
                (
                    EnvoyProcess::Running {
                        pid,
                        outdated,
                        predecessor,
                    },
                    Some(pid),
                )
            }
            Err(error) => return tracing::warn!("cannot look for Envoy: {}", causes(&error)),
        };
        if pid != self.sight.pid {
            (self.sight.version, self.is_live, self.unreachable) = (None, false, None);
            self.lag = Lag::default();
        }
        (self.sight.observed.process, self.sight.pid) = (process, pid);
    }

    async fn ask(&mut self, interest: &Interest) -> Result<(), admin::Error> {
        if !self.is_live {
            let server = self.admin.server().await?;
            self.sight.observed.admin_error =
                too_old(&server.version).map(|error| error.to_string());
            self.is_live = server.is_live && self.sight.observed.admin_error.is_none();
            self.sight.version = Some(server.version);
            if !self.is_live {
                self.sight
                    .observed
                    .admin_error
                    .get_or_insert_with(|| "it is still starting".to_owned());
                return Ok(());
            }
        }
        let loaded = Arc::new(
            self.admin
                .loaded(self.sight.observed.loaded.as_deref())
                .await?,
        );
        // The requests of an Envoy that has handed over are in nobody's statistics.
        let has_predecessor = matches!(
            self.sight.observed.process,
            EnvoyProcess::Running {
                predecessor: Some(_),
                ..
            }
        );
        if interest.awaits_drain && !has_predecessor && !interest.is_changing {
            self.sight.observed.in_flight = Some(Arc::new(self.admin.in_flight().await?));
        }
        let behind = self.lag.compare(&interest.unconfirmed, &loaded.files);
        self.sight.observed.loaded = Some(loaded);
        self.sight.rejections = self.lag.explain(&self.admin, &self.log, &behind).await?;
        Ok(())
    }
}
