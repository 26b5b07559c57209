//! How many instances each revision should have, and for what purpose.

use std::collections::BTreeMap;

use crate::{base::RevisionId, state::status::Role};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ReplicaTarget {
    pub replicas: u32,
    pub role: Role,
}

/// The revisions that should run. A revision that is not here is retiring.
#[derive(Debug, Default)]
pub struct ReplicaTargets(BTreeMap<RevisionId, ReplicaTarget>);

impl ReplicaTargets {
    /// A revision that is needed for several purposes gets the larger size and the higher role.
    pub(super) fn add(&mut self, id: &RevisionId, replicas: u32, role: Role) {
        let target = self
            .0
            .entry(id.clone())
            .or_insert(ReplicaTarget { replicas, role });
        target.replicas = target.replicas.max(replicas);
        target.role = target.role.min(role);
    }

    pub fn iter(&self) -> impl Iterator<Item = (&RevisionId, ReplicaTarget)> {
        self.0.iter().map(|(id, target)| (id, *target))
    }

    pub fn ids(&self) -> impl Iterator<Item = &RevisionId> {
        self.0.keys()
    }

    pub fn contains(&self, id: &RevisionId) -> bool {
        self.0.contains_key(id)
    }

    pub fn replicas(&self, id: &RevisionId) -> u32 {
        self.0.get(id).map_or(0, |target| target.replicas)
    }

    pub fn role(&self, id: &RevisionId) -> Role {
        self.0.get(id).map_or(Role::Retiring, |target| target.role)
    }
}
