//! The loop. Events only wake it: each pass looks at everything, and one task decides.
//! A [switch](Controller::switch) is the early part of the pass that follows it.

mod backends;
mod chores;
mod commands;
pub mod control;
mod down;
mod effects;
mod files;
mod fleet_source;
mod journal;
mod manifests;
mod metrics;
mod observation;
mod pass;
mod report;
mod spares;
mod templates;

use std::{collections::BTreeSet, net::IpAddr, path::PathBuf, sync::Arc, time::Duration};

use anyhow::Context;
use cutover_core::{
    base::Timestamp,
    plan::Step,
    state::{
        layout::Layout,
        observed::{JobKey, Observed},
        status::Status,
        stored::{HostState, StoredState, Update},
    },
};
pub use down::down;
pub use effects::launch;
pub use files::drift_step;
pub use manifests::Manifests;
pub use metrics::Metrics;
pub use observation::Observation;
pub use templates::renderer;
use tokio::{
    sync::{Notify, mpsc, watch},
    time::{Instant, MissedTickBehavior, interval, sleep, timeout},
};

use self::{
    control::Call,
    effects::{Effects, Report},
    files::Files,
    journal::Journal,
    templates::Templates,
};
use crate::{
    adapters::{
        acme::{Certifier, LocalChallenges},
        discovery::Discovery,
        docker::{Engine, Inventory},
        envoy::{
            Admin, Interest, Monitor,
            process::{Launcher, Supervisor},
        },
        os::{errors::causes, system},
        probe::{OwnSocket, Prober},
        source::Watcher,
        statuses::Statuses,
        store::{self, Lock, Saver},
        webhook::Client,
    },
    api::backend::{
        BackendRequest, {self},
    },
    fleet::SharedChallenges,
};

/// How often the rendered files and the templates are checked.
const TICK: Duration = Duration::from_secs(1);
/// In ticks: how often everything is looked at even if nothing has stirred, and how often what
/// containers left behind is deleted.
const RESYNC_EVERY: u64 = 5;
const SWEEP_EVERY: u64 = 60;
const QUICK_PASS: Duration = Duration::from_millis(5);
/// About how much longer Envoy takes to read a route table than the controller to arrive at it.
const READING_PER_WRITING: u32 = 4;
const LONGEST_HEAD_START: Duration = Duration::from_millis(100);
/// How long an exit waits for the disk, for webhooks and for the removal of old images.
const PARTING: Duration = Duration::from_secs(5);

pub struct Settings {
    pub layout: Layout,
    pub launcher: Launcher,
    pub templates: Option<PathBuf>,
}

pub struct Controller {
    layout: Layout,
    manifests: Manifests,
    watcher: Watcher,
    observed: Observed,
    remembered: StoredState,
    files: Files,
    saver: Saver,
    journal: Journal,
    prober: Prober,
    discovery: Discovery,
    backend_apis: backend::Servers,
    errands: mpsc::Receiver<BackendRequest>,
    pending_edits: Vec<backends::Pending>,
    certifier: Certifier,
    effects: Effects,
    reports: mpsc::UnboundedReceiver<Report>,
    calls: mpsc::Receiver<Call>,
    /// Anything but the source has changed.
    wake: Arc<Notify>,
    source_changed: Arc<Notify>,
    wake_at: Option<Timestamp>,
    /// Addresses that Envoy may hold, which no new container may get.
    held_addresses: BTreeSet<IpAddr>,
    status: watch::Sender<Option<Arc<Status>>>,
    vitals: Arc<Metrics>,
    _lock: Lock,
}

impl Controller {
    /// Takes the state directory. It changes nothing that serves until it is run.
    pub fn new(settings: Settings, manifests: Manifests) -> anyhow::Result<Self> {
        let Settings {
            layout,
            launcher,
            templates,
        } = settings;
        let templates = Templates::open(&layout, templates)?;
        let lock = store::claim(&layout)?;
        let stored = store::load(&layout)?;
        let (wake, source_changed) = (Arc::new(Notify::new()), Arc::new(Notify::new()));
        let client = Client::new();
        let mut journal = Journal::new(client.clone());
        for (path, reason) in &stored.damaged {
            journal.trouble(
                "damaged",
                format!(
                    "{} is damaged, as {reason}; it is set aside, and rebuilt from what is running",
                    path.display()
                ),
            );
        }
        if let Err(error) = stored.set_aside_damaged(&layout) {
            tracing::warn!("{}", causes(&error));
        }

        let files = Files::new(layout.clone(), templates);
        let engine = Engine::new(&layout);
        let supervisor = Supervisor::new(launcher, &layout);
        let admin = Admin::new(layout.admin_socket());
        let interest = Interest {
            bootstrap_digest: files.bootstrap_digest(),
            ..Interest::default()
        };
        let (report_to, reports) = mpsc::unbounded_channel();
        let effects = Effects {
            layout: layout.clone(),
            inventory: Inventory::watch(engine.clone(), wake.clone()),
            monitor: Monitor::start(
                supervisor.clone(),
                admin.clone(),
                &layout,
                interest,
                wake.clone(),
            ),
            client,
            engine,
            supervisor,
            admin,
            report_to,
        };
        let mut calls = control::listen(&layout).context("cannot open the control socket")?;
        if let Some(fed) = manifests.fed() {
            calls = fed.attach(source_changed.clone(), calls);
        }
        let changed = source_changed.clone();
        let (errand_to, errands) = mpsc::channel(64);
        let mut controller = Self {
            watcher: Watcher::new(move || changed.notify_one())?,
            observed: Observed {
                published: stored.published,
                ..Observed::default()
            },
            remembered: stored.state,
            saver: Saver::start(layout.clone(), wake.clone())?,
            prober: Prober::new(
                layout.links(),
                wake.clone(),
                own_socket(effects.engine.clone()),
            ),
            discovery: Discovery::new(manifests.fleet(), wake.clone(), source_changed.clone()),
            backend_apis: backend::Servers::new(layout.clone(), errand_to),
            errands,
            pending_edits: Vec::new(),
            calls,
            certifier: Certifier::new(
                layout.clone(),
                Arc::new(store::load_orders(&layout)?),
                match manifests.fleet() {
                    Some(fleet) => Arc::new(SharedChallenges::new(fleet)),
                    None => Arc::new(LocalChallenges::default()),
                },
                wake.clone(),
            ),
            wake_at: None,
            held_addresses: BTreeSet::new(),
            status: watch::channel(None).0,
            vitals: Arc::default(),
            _lock: lock,
            layout,
            manifests,
            files,
            journal,
            effects,
            reports,
            wake,
            source_changed,
        };
        controller.read_source();
        Ok(controller)
    }

    /// The status after each pass.
    pub fn statuses(&self) -> Statuses {
        self.status.subscribe()
    }

    pub fn vitals(&self) -> Arc<Metrics> {
        self.vitals.clone()
    }

    /// From now on, keeps the steps that it takes for [`Self::stop`] to return.
    pub fn keep_steps(&mut self) {
        self.journal.keep_steps();
    }

    /// Fails if Envoy would have to be started and cannot be. One that runs is left to serve.
    pub async fn check_envoy(&self) -> anyhow::Result<()> {
        self.effects.monitor.refresh().await;
        if self.manifests.desired().needs_envoy() && self.effects.monitor.snapshot().pid.is_none() {
            self.effects.check_envoy().await?;
        }
        Ok(())
    }

    /// Never ends. It may be dropped at any point at which it waits.
    pub async fn run(&mut self) -> std::convert::Infallible {
        self.remember_source();
        let mut tick = interval(TICK);
        tick.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut ticks, mut is_stirred) = (0, true);
        self.repair_files();
        loop {
            let began = Instant::now();
            if std::mem::replace(&mut is_stirred, true) {
                self.settle();
            }
            self.vitals.note_turn();
            // On a large host observations are let pile up, so that one pass takes in many.
            let breath = Some(began.elapsed()).filter(|taken| *taken > QUICK_PASS);
            let alarm = self.wake_at.map(|moment| moment.since(system::now()));
            tokio::select! {
                biased;
                () = self.source_changed.notified() => self.take_edit().await,
                Some(call) = self.calls.recv() => {
                    self.answer(call);
                    is_stirred = false;
                }
                Some(errand) = self.errands.recv() => self.run_errand(errand),
                _ = tick.tick() => {
                    is_stirred = self.tend(ticks);
                    ticks += 1;
                }
                report = stirring(breath, alarm, &mut self.reports, &self.wake) => {
                    report.into_iter().for_each(|report| self.take_report(report));
                }
            }
        }
    }

    /// Leaves everything serving.
    pub async fn stop(mut self) -> Vec<Step> {
        let finish = async {
            let _ = self.saver.saved().await;
            while self
                .observed
                .jobs
                .iter()
                .any(|(key, job)| job.running && matches!(key, JobKey::RemoveImage(_)))
            {
                let Some(report) = self.reports.recv().await else {
                    break;
                };
                self.take_report(report);
            }
            self.journal.flush(PARTING).await;
        };
        let _ = timeout(PARTING, finish).await;
        let _ = std::fs::remove_file(self.layout.control_socket());
        self.journal.into_steps()
    }

    /// The chores of one tick. Says whether they call for a pass.
    fn tend(&mut self, ticks: u64) -> bool {
        let is_resync = ticks.is_multiple_of(RESYNC_EVERY);
        // A close can go unheard, as on a network file system.
        let is_reread = is_resync || !self.manifests.being_written().is_empty();
        if is_reread {
            self.read_source();
        }
        if is_resync {
            self.effects.rotate_logs();
        }
        if ticks % SWEEP_EVERY == 1 {
            self.effects.sweep(&self.observed.published);
        }
        // An Envoy that is starting deletes the old socket before it binds its own.
        if self.observed.envoy.admin_error.is_none() && !self.effects.monitor.is_changing() {
            spares::keep(&self.layout);
        }
        let had_trouble = self.files.has_trouble();
        self.repair_files() || is_reread || had_trouble || self.files.has_trouble()
    }

    /// After a switch Envoy gets a head start, since on a small machine a pass would slow its reading.
    async fn take_edit(&mut self) {
        let began = Instant::now();
        self.read_source();
        if self.switch() {
            sleep((began.elapsed() * READING_PER_WRITING).min(LONGEST_HEAD_START)).await;
        }
    }

    fn read_source(&mut self) {
        let in_force = self.remembered.definitions();
        let before = self.manifests.problems().to_vec();
        self.manifests.hold(&self.remembered);
        self.manifests.read_and_follow(&in_force, &mut self.watcher);
        self.manifests.fill_in(&self.remembered);
        self.discovery.read_files();
        for problem in self
            .manifests
            .problems()
            .iter()
            .filter(|problem| !before.contains(problem) || self.status.borrow().is_none())
        {
            self.journal.trouble("rejected", problem.to_string());
        }
        self.effects.share_socket_dirs(
            self.manifests.desired().services.values().chain(&in_force),
            &self.discovery.lookups(),
        );
    }

    /// For the commands that look at the host while no controller runs.
    fn remember_source(&mut self) {
        let (source, node) = (
            self.manifests.absolute_path(),
            Some(self.manifests.source().host().clone()),
        );
        if self.remembered.host.source != source || self.remembered.host.node != node {
            let host = HostState {
                source,
                node,
                ..HostState::clone(&self.remembered.host)
            };
            self.remember(vec![Update::Host(Arc::new(host))]);
        }
    }

    /// In force at once, and saved soon, with the events so far.
    fn remember(&mut self, updates: Vec<Update>) {
        updates
            .iter()
            .for_each(|update| self.remembered.apply(update.clone()));
        self.saver.save(updates, self.journal.take_events());
    }

    fn take_report(&mut self, report: Report) {
        match report {
            Report::Progress(key, progress) => self.observed.jobs.progress(&key, progress),
            Report::Ended { key, result, began } => {
                if let Err(error) = &result {
                    self.vitals.failed_jobs.inc();
                    self.journal
                        .job_failed(&key, &error.message, &self.observed.jobs);
                }
                self.observed
                    .jobs
                    .end(key, result, (began, system::now()), fastrand::u32(..));
            }
        }
    }
}

/// Ends when a job, an observation or the clock calls for a pass. It is safe to cancel.
async fn stirring(
    breath: Option<Duration>,
    alarm: Option<Duration>,
    reports: &mut mpsc::UnboundedReceiver<Report>,
    wake: &Notify,
) -> Option<Report> {
    let alarm = sleep(alarm.unwrap_or(Duration::MAX));
    if let Some(breath) = breath {
        sleep(breath).await;
    }
    tokio::select! {
        biased;
        Some(report) = reports.recv() => Some(report),
        () = wake.notified() => None,
        () = alarm => None,
    }
}

fn own_socket(engine: Engine) -> OwnSocket {
    Arc::new(move |instance| {
        let engine = engine.clone();
        Box::pin(async move {
            engine
                .own_socket(&instance)
                .await
                .map_err(|error| causes(&error))
        })
    })
}
