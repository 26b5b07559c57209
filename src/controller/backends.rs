//! The controller's side of the backend API: an edit becomes desired state, and is answered once
//! the ordinary passes have put it in force.

use std::sync::Arc;

use cutover_core::{
    base::{ServiceName, VersionName},
    plan::Desired,
    state::{
        status::{ServiceStatus, Status, StatusError},
        stored::{Edit, EditError, HostState, StoredState, Update},
    },
};
use tokio::sync::watch;

use super::Controller;
use crate::api::backend::{BackendRequest, Receipt};

/// An edit whose caller is waiting.
pub struct Pending {
    service: ServiceName,
    version: VersionName,
    awaited: watch::Sender<Option<String>>,
}

/// Gives each service with a backend API the versions that are stored for it.
pub fn fill_in(desired: &mut Desired, remembered: &StoredState) {
    let last_good = |name: &ServiceName| remembered.services.get(name)?.definition.as_ref();
    for (name, service) in desired
        .services
        .iter_mut()
        .filter(|(_, service)| service.backend_api.is_some())
    {
        let filled = remembered.backends(name).fill(service);
        *service = last_good(name)
            .filter(|old| ***old == filled)
            .cloned()
            .unwrap_or_else(|| Arc::new(filled));
    }
    // The API of a rejected manifest goes on, with its last good definition.
    for (name, backends) in remembered
        .host
        .backends
        .iter()
        .filter(|_| !desired.is_complete)
    {
        let Some(old) = last_good(name).filter(|old| old.backend_api.is_some()) else {
            continue;
        };
        let filled = backends.fill(old);
        if filled != **old {
            desired
                .services
                .entry(name.clone())
                .or_insert_with(|| Arc::new(filled));
        }
    }
}

impl Controller {
    pub(super) fn run_errand(&mut self, errand: BackendRequest) {
        match errand {
            BackendRequest::Read { service, reply } => {
                drop(reply.send(self.remembered.backends(&service)))
            }
            BackendRequest::Edit {
                service,
                version,
                edit,
                reply,
            } => drop(reply.send(self.edit(service, version, edit))),
        }
    }

    fn edit(
        &mut self,
        service: ServiceName,
        version: VersionName,
        edit: Edit,
    ) -> Result<Receipt, EditError> {
        let before = self.remembered.backends(&service);
        let after = before.edited(&version, edit)?;
        let is_change = after != before;
        if is_change {
            let mut host = HostState::clone(&self.remembered.host);
            host.backends.insert(service.clone(), after);
            self.remember(vec![Update::Host(Arc::new(host))]);
            self.read_source();
        }
        let (sender, awaited) = watch::channel(Some(String::new()));
        self.pending_edits.push(Pending {
            service,
            version,
            awaited: sender,
        });
        Ok(Receipt {
            is_change,
            saved: Box::pin(self.saver.saved()),
            awaited,
        })
    }

    /// Opens and closes the APIs as the definitions in force say, and gives what keeps any closed.
    pub(super) fn serve_backend_apis(&mut self) -> Vec<StatusError> {
        let (desired, remembered) = (self.manifests.desired(), &self.remembered);
        let is_orphan = |name: &ServiceName| {
            let last_good = remembered
                .services
                .get(name)
                .and_then(|memory| memory.definition.as_ref());
            let mut definitions = last_good.into_iter().chain(desired.services.get(name));
            desired.is_complete && definitions.all(|service| service.backend_api.is_none())
        };
        if remembered.host.backends.keys().any(is_orphan) {
            let mut host = HostState::clone(&remembered.host);
            host.backends.retain(|name, _| !is_orphan(name));
            self.remember(vec![Update::Host(Arc::new(host))]);
        }
        let in_force = self
            .remembered
            .services
            .values()
            .filter_map(|memory| memory.definition.as_ref());
        let trouble = |(service, message)| StatusError {
            service: Some(service),
            ..StatusError::new(StatusError::BACKEND_API, message)
        };
        self.backend_apis
            .follow(in_force)
            .into_iter()
            .map(trouble)
            .collect()
    }

    /// Tells the callers whose edits `status` shows to be in force.
    pub(super) fn confirm_edits(&mut self, status: &Status) {
        self.pending_edits.retain(
            |Pending {
                 service,
                 version,
                 awaited,
             }| {
                let Some(status) = status.service(service) else {
                    return false;
                };
                let is_done = is_in_force(version, status, &self.remembered);
                awaited
                    .send((!is_done).then(|| status.message.clone()))
                    .is_ok()
                    && !is_done
            },
        );
    }
}

/// Whether Envoy treats `version` as the stored backends say now. A later edit may have overtaken
/// the caller's, and the other versions may be in any state.
fn is_in_force(version: &VersionName, status: &ServiceStatus, remembered: &StoredState) -> bool {
    let Some(memory) = remembered.services.get(&status.name) else {
        return false;
    };
    let Some(definition) = &memory.definition else {
        return false;
    };
    let backends = remembered.backends(&status.name);
    if status.traffic_is_unconfirmed || backends.fill(definition) != **definition {
        return false;
    }
    let mut revisions = status
        .revisions
        .iter()
        .filter(|revision| revision.version == *version);
    let Some(ask) = memory.desired.get(version) else {
        return revisions.next().is_none();
    };
    revisions.any(|revision| {
        let is_reached = memory
            .revisions
            .get(&revision.id)
            .is_some_and(|revision| revision.run.reached);
        let holds_default =
            memory.stable() == Some(&revision.id) && status.traffic.contains_key(version);
        ask.revision.as_ref() == Some(&revision.id)
            && is_reached
            && revision.ready > 0
            && (holds_default || !backends.is_default(version))
    })
}
