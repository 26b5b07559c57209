//! A real agent, reader and planner, on the model of a host.

use std::{
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use cutover::{
    controller::{Manifests, Source, Statuses},
    fleet::{Agent, FleetSnapshot, FleetWatch, Record, Settings},
};
use cutover_core::{
    base::Timestamp,
    dry_run::Forecast,
    manifest::HostFacts,
    state::{
        observed::{EnvoyProcess, Observed, ObservedEnvoy},
        status::Status,
    },
};
use tempfile::TempDir;
use tokio::{sync::watch, task::JoinSet};

use crate::helpers::{open, until};

/// To drop it is to kill it.
pub struct ModelHost {
    pub feed: FleetWatch,
    statuses: Statuses,
    is_stuck: Arc<AtomicBool>,
    _tasks: JoinSet<()>,
    _folder: TempDir,
}

impl ModelHost {
    /// With a lease that is short, yet outlasts a busy machine's pauses.
    pub fn start(url: &str, name: &str) -> Self {
        Self::with(
            url,
            HostFacts {
                name: name.into(),
                ..HostFacts::default()
            },
            Duration::from_secs(4),
        )
    }

    pub fn with(url: &str, host: HostFacts, lease: Duration) -> Self {
        let folder = tempfile::tempdir().unwrap();

        let address = format!("{}.example", host.name);
        let settings = Settings {
            fleet: open(url),
            host: host.clone(),
            address,
            lease,
            folder: folder.path().into(),
            is_visitor: false,
        };
        let (agent, feed) = Agent::new(settings, FleetSnapshot::default());
        let mut source = Source::parse(url);
        if let Source::Fleet(source) = &mut source {
            source.follow_agent(open(url), feed.clone());
        }
        let mut manifests = Manifests::new(source, None, Duration::ZERO);
        manifests.set_host(host);
        let ((status, statuses), is_stuck, mut tasks) = (
            watch::channel(None),
            Arc::<AtomicBool>::default(),
            JoinSet::new(),
        );
        tasks.spawn(agent.run(statuses.clone()));
        tasks.spawn(converge(
            manifests,
            feed.subscribe(),
            status,
            is_stuck.clone(),
        ));
        Self {
            feed,
            statuses,
            is_stuck,
            _tasks: tasks,
            _folder: folder,
        }
    }

    /// From now on it takes releases, and converges on none.
    pub fn get_stuck(&self) {
        self.is_stuck.store(true, Ordering::Relaxed);
    }

    pub fn taken(&self) -> Option<u64> {
        self.feed.snapshot().release.map(|release| release.number)
    }

    pub fn has_converged_on(&self, release: &Record) -> bool {
        let status = self.statuses.borrow();
        let fleet = status
            .as_ref()
            .filter(|status| status.converged)
            .and_then(|status| status.fleet.as_ref());
        fleet.is_some_and(|fleet| fleet.release_id.as_ref() == Some(&release.id))
    }

    pub async fn await_release(&self, release: &Record) {
        until(
            &format!("a host runs release {}", release.number),
            async || self.has_converged_on(release),
        )
        .await;
    }

    pub async fn await_trouble(&self, words: &str) {
        let has_it = async || {
            self.feed
                .snapshot()
                .error
                .is_some_and(|trouble| trouble.contains(words))
        };
        until(&format!("a host's trouble has {words:?}"), has_it).await;
    }
}

async fn converge(
    mut manifests: Manifests,
    mut supply: watch::Receiver<FleetSnapshot>,
    statuses: watch::Sender<Option<Arc<Status>>>,
    is_stuck: Arc<AtomicBool>,
) {
    let envoy = ObservedEnvoy {
        process: EnvoyProcess::Absent,
        ..ObservedEnvoy::default()
    };
    let observed = Observed {
        containers: Some(Arc::default()),
        envoy,
        ..Observed::default()
    };
    let mut host = Forecast::new(
        observed,
        Default::default(),
        &Default::default(),
        Path::new("/sock"),
        Timestamp(1),
    );
    let mut current = None;
    while supply.changed().await.is_ok() {
        let release = supply.borrow_and_update().release.clone();
        if release == current || is_stuck.load(Ordering::Relaxed) {
            continue;
        }
        current = release;
        manifests.read(&host.stored.definitions());
        assert_eq!(manifests.problems(), []);
        let outcome = host.run(manifests.desired());
        let fleet = manifests
            .source()
            .as_fleet()
            .map(|fed| fed.status(manifests.host(), Vec::new()));
        statuses.send_replace(Some(Arc::new(Status {
            converged: outcome.is_converged,
            services: outcome.services,
            fleet,
            ..blank_status()
        })));
    }
}

fn blank_status() -> Status {
    let json = r#"{"converged": false, "message": "", "errors": [], "owner": "", "controller": {"running": true},
                   "envoy": {}, "services": [], "current": true, "drained": false}"#;
    serde_json::from_str(json).unwrap()
}
