//! Revisions whose servers are looked up. The list is no part of a revision's identity: when it
//! changes, the same revision has other members.

use std::collections::BTreeSet;

use super::{
    Instance, ServicePass,
    instances::{Origin, State},
};
use crate::{
    base::RevisionId,
    manifest::Endpoint,
    plan::{Action, Condition, pass::Pass},
    state::stored::{Backing, Servers},
    xds::FileId,
};

/// How many servers a message names.
const MOST_NAMED: usize = 5;

impl<'a> ServicePass<'a> {
    pub(super) fn servers(&self, id: &RevisionId) -> Option<&Servers> {
        match &self.memory.revisions.get(id)?.backing {
            Backing::Discovered(servers) => Some(servers),
            Backing::Container { .. } | Backing::Endpoints(_) | Backing::Adopted { .. } => None,
        }
    }

    fn discovered(&self) -> impl Iterator<Item = (&RevisionId, &Servers)> {
        self.memory
            .revisions
            .keys()
            .filter_map(|id| Some((id, self.servers(id)?)))
    }

    fn servers_mut(&mut self, id: &RevisionId) -> Option<&mut Servers> {
        let Backing::Discovered(servers) = &mut self.memory.revisions.get_mut(id)?.backing else {
            return None;
        };
        Some(servers)
    }

    /// Takes in each lookup that has succeeded. One that has failed changes nothing.
    pub(super) fn follow_lookups(&mut self, pass: &mut Pass<'a>) {
        let mut changes = Vec::new();
        for (id, servers) in self.discovered().filter(|(id, _)| self.is_in_play(id)) {
            if let Some(Ok(found)) = pass.observed.lookups.get(&servers.source)
                && **found != servers.listed
            {
                self.describe_list(id, &servers.listed, found, pass);
                changes.push((id.clone(), found));
            }
        }
        for (id, found) in changes {
            self.servers_mut(&id)
                .into_iter()
                .for_each(|servers| servers.relist(found));
        }
    }

    /// For an instance that has drained.
    pub(super) fn forget_server(&mut self, id: &RevisionId, instance: &Instance<'a>) {
        if let (Some(servers), Origin::Endpoint(endpoint)) =
            (self.servers_mut(id), &instance.origin)
        {
            servers.unlisted.remove(endpoint);
        }
    }

    fn describe_list(
        &self,
        id: &RevisionId,
        old: &BTreeSet<Endpoint>,
        new: &BTreeSet<Endpoint>,
        pass: &mut Pass<'a>,
    ) {
        for (verb, change) in [
            ("add to", new.difference(old)),
            ("take from", old.difference(new)),
        ] {
            if let Some(servers) = some_of(change.map(Endpoint::to_string).collect()) {
                self.step(
                    pass,
                    Action::UpdateCluster,
                    format!("{verb} the servers of {}: {servers}", self.label(id)),
                );
            }
        }
    }

    /// A server that is no longer listed drains. Those of the default stay until a listed one
    /// serves, so that neither an empty list nor a wrong one takes the service down.
    pub(super) fn discovered_instances(
        &self,
        id: &RevisionId,
        servers: &Servers,
        pass: &Pass<'a>,
    ) -> Vec<Instance<'a>> {
        let mut instances: Vec<_> = servers
            .listed
            .iter()
            .map(|endpoint| self.endpoint_instance(id, endpoint, pass))
            .collect();
        let serves = |instance: &Instance<'a>| {
            let member = self.published.endpoint(&instance.id);
            instance.is_ready()
                && member.is_some_and(|member| pass.is_confirmed(FileId::Clusters, member.since))
        };
        let is_needed = self.memory.default_slot.contains(id) && !instances.iter().any(serves);
        instances.extend(servers.unlisted.iter().map(|endpoint| {
            let instance = self.endpoint_instance(id, endpoint, pass);
            if is_needed && self.member_address(&instance.id).is_some() {
                return instance;
            }
            Instance {
                state: State::Starting { finding: None },
                is_stopping: true,
                ..instance
            }
        }));
        instances
    }

    /// Asks for the lookups to go on, and says which of them keep the service from being as desired.
    pub(super) fn list_lookups(&mut self, pass: &mut Pass<'a>) {
        let mut waits = Vec::new();
        for (id, servers) in self.discovered().filter(|(id, _)| self.is_in_play(id)) {
            pass.plan.lookups.insert(servers.source.clone());
            let (what, source, kept) = (
                self.label(id),
                servers.source.clone(),
                self.count(id, Instance::is_live),
            );
            let is_asked_for = self.memory.is_desired(id);
            waits.push(match pass.observed.lookups.get(&source) {
                None => Condition::Lookup { what, source },
                Some(Err(error)) => Condition::LookupFailed {
                    what,
                    source,
                    error: error.clone(),
                    kept,
                },
                // The revision is new, and takes the list in with the next pass.
                Some(Ok(found)) if **found != servers.listed => Condition::Lookup { what, source },
                Some(Ok(found)) if !found.is_empty() => continue,
                Some(Ok(_)) if kept > 0 => Condition::LookupFailed {
                    what,
                    source,
                    error: "it lists no server".to_owned(),
                    kept,
                },
                Some(Ok(_)) if is_asked_for => Condition::NoServers { what, source },
                Some(Ok(_)) => continue,
            });
        }
        waits.into_iter().for_each(|wait| self.wait(wait));
    }

    /// How many of a revision's `size` instances must be ready. Nothing here can heal a discovered
    /// server, and among many some are always down, so they hold up no release while others serve.
    pub(super) fn must_be_ready(&self, id: &RevisionId, size: u32, pass: &Pass<'a>) -> u32 {
        match self.servers(id) {
            Some(_) if self.count(id, Instance::is_live) == 0 => 0,
            Some(_) => self.enough(id, pass).min(size),
            None => size,
        }
    }

    /// The discovered servers that get no traffic while others do, and why.
    pub(super) fn ejections(&self) -> impl Iterator<Item = String> {
        let serving = self
            .discovered()
            .filter(|(id, _)| self.count(id, Instance::is_ready) > 0);
        serving.filter_map(|(id, _)| {
            let sick = self
                .instances_of(id)
                .iter()
                .filter_map(|instance| match &instance.origin {
                    Origin::Endpoint(endpoint) => {
                        Some(format!("{endpoint} ({})", instance.finding()?))
                    }
                    Origin::Container { .. } => None,
                });
            Some(format!(
                "{} goes without {}",
                self.label(id),
                some_of(sick.collect())?
            ))
        })
    }
}

fn some_of(mut items: Vec<String>) -> Option<String> {
    if items.len() > MOST_NAMED {
        let others = items.split_off(MOST_NAMED).len();
        items.push(format!("and {others} more"));
    }
    (!items.is_empty()).then(|| items.join(", "))
}
