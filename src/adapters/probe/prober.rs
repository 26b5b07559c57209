//! Keeps one probing task for each target, and collects what they find.

use std::{collections::HashMap, path::PathBuf, sync::Arc};

use cutover_core::{
    base::InstanceId,
    manifest::{Health, Protocol},
    plan::{Probe, ProbeTarget},
    state::observed::ProbeState,
};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::Instant,
};

use super::{pace::Pace, watch::Watch};

/// Makes a container's socket ours, when the kernel refuses to link it. An error is a finding.
pub type OwnSocket =
    Arc<dyn Fn(InstanceId) -> BoxFuture<'static, Result<(), String>> + Send + Sync>;

type Conditions = Arc<HashMap<InstanceId, ProbeState>>;

/// Dropping it ends all probing. The links stay, since Envoy uses them.
pub struct Prober {
    link_dir: PathBuf,
    wake: Arc<Notify>,
    own_socket: OwnSocket,
    epoch: Instant,
    begun: u32,
    followed: HashMap<InstanceId, Followed>,
    conditions: Arc<Mutex<Conditions>>,
}

struct Followed {
    place: ProbeTarget,
    protocol: Protocol,
    /// Dropping it ends the task.
    health: watch::Sender<Arc<Health>>,
}

impl Prober {
    /// `wake` is notified whenever a probe has changed [`Self::states`].
    pub fn new(link_dir: PathBuf, wake: Arc<Notify>, own_socket: OwnSocket) -> Self {
        Self {
            link_dir,
            wake,
            own_socket,
            epoch: Instant::now(),
            begun: 0,
            followed: HashMap::new(),
            conditions: Arc::default(),
        }
    }

    /// Probes these from now on, and forgets all others. A target that is reached or asked in
    /// another way counts as new, so that no verdict outlives its question. Workers are passed over.
    pub fn set_targets(&mut self, targets: Vec<Probe>) {
        let probed = targets
            .into_iter()
            .filter(|target| target.protocol != Protocol::None);
        let mut wanted: HashMap<_, _> = probed
            .map(|target| (target.instance.clone(), target))
            .collect();
        let mut forgotten = Vec::new();
        self.followed.retain(|id, followed| {
            let is_same = |target: &&Probe| {
                target.target == followed.place
                    && target.protocol == followed.protocol
                    && target.health.is_same_probe_as(&followed.health.borrow())
            };
            let Some(target) = wanted.get(id).filter(is_same) else {
                forgotten.push(id.clone());
                return false;
            };
            if *followed.health.borrow() != target.health {
                followed.health.send_replace(target.health.clone());
            }
            wanted.remove(id);
            true
        });
        for id in forgotten {
            Arc::make_mut(&mut self.conditions.lock()).remove(&id);
        }
        for target in wanted.into_values() {
            self.begin(target);
        }
    }

    /// A target has no entry until its probes have told something.
    pub fn states(&self) -> Arc<HashMap<InstanceId, ProbeState>> {
        self.conditions.lock().clone()
    }

    fn begin(&mut self, target: Probe) {
        let watch = Watch::new(
            &target,
            &self.link_dir,
            &self.own_socket,
            Pace::new(self.epoch, self.begun),
        );
        self.begun = self.begun.wrapping_add(1);
        let Probe {
            instance: id,
            target: place,
            protocol,
            health,
            serving: _,
        } = target;
        let (health, settings) = watch::channel(health);
        self.followed.insert(
            id.clone(),
            Followed {
                place,
                protocol,
                health,
            },
        );
        let (conditions, wake, tie) =
            (self.conditions.clone(), self.wake.clone(), settings.clone());
        tokio::spawn(watch.run(settings, move |condition| {
            let mut conditions = conditions.lock();
            // Asked under the lock, so that a task's last report cannot bring back a forgotten target.
            if tie.has_changed().is_ok() {
                Arc::make_mut(&mut conditions).insert(id.clone(), condition.clone());
                wake.notify_one();
            }
        }));
    }
}
