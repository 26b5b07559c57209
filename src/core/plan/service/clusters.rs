//! The service's clusters. They are added before any route names them, and removed after.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{Instance, ServicePass, instances::State};
use crate::{
    base::{InstanceId, RevisionId, Timestamp},
    manifest::{Protocol, Retry},
    plan::{Action, pass::Pass, retention},
    state::{status::Role, stored::Backing},
    xds::{ClusterEndpoint, Failover, FailoverCluster, FileId, RevisionCluster, ServiceClusters},
};

/// Up to this many pools get an entry for every pair ahead of need, so that any change of weights
/// or default is one write of routes. With more, a revision may briefly go without a stand-in.
const PAIRED_AHEAD: usize = 4;
/// While Envoy's routes are unknown, they may name any pair.
const PAIRED_WHEN_LOST: usize = 24;
const MOST_RETIRED_NAMES: usize = 24;

impl<'a> ServicePass<'a> {
    pub(super) fn check_routes(&mut self, pass: &Pass<'a>) {
        let is_written = self.published_doors.iter().copied().eq(&self.doors);
        let tcp_is_in_force = self.tcp_split(pass) == self.published.tcp
            && (self.published.tcp.is_none() || self.has_tcp_split(pass));
        self.routes_are_in_force = is_written && tcp_is_in_force && self.routes_confirmed;
    }

    pub(super) fn shape_clusters(&mut self, pass: &mut Pass<'a>) {
        let ids: BTreeSet<_> = self
            .memory
            .revisions
            .keys()
            .chain(self.published.revisions.keys())
            .collect();
        let pools = ids
            .into_iter()
            .filter_map(|id| Some((id.clone(), self.pool(id, pass)?)))
            .collect();
        let tcp = self
            .stopgap_split(&pools, pass)
            .or_else(|| self.tcp_split(pass));
        let mut clusters = ServiceClusters {
            failovers: self.entries(&pools, pass),
            revisions: pools,
            tcp,
        };
        if clusters == *self.published {
            return;
        }
        // Only when the file is written anyway, so that a converged host writes nothing.
        if self.routes_confirmed {
            drop_old_names(&mut clusters.failovers, pass.now);
        }
        self.describe_clusters(&clusters, pass);
        self.clusters = Arc::new(clusters);
    }

    fn pool(&self, id: &RevisionId, pass: &mut Pass<'a>) -> Option<RevisionCluster> {
        let published = self.published.revisions.get(id);
        let mut members = BTreeMap::new();
        for instance in self
            .instances_of(id)
            .iter()
            .filter(|instance| instance.is_ready())
        {
            let State::Ready {
                address: Some(address),
            } = instance.state
            else {
                continue;
            };
            let known = published.and_then(|pool| pool.endpoints.get(&instance.id));
            // An instance leaves its pool only once the routes have made way for that.
            let must_stay =
                (known.is_some() && !self.routes_are_in_force) || pass.routes_are_unknown();
            if self.kept.contains(&instance.id) || must_stay {
                let since = known
                    .filter(|member| member.address == *address)
                    .map_or(pass.serial, |member| member.since);
                let weight = self.warmth(&instance.id, pass.now);
                members.insert(
                    instance.id.clone(),
                    ClusterEndpoint {
                        address: address.clone(),
                        weight,
                        since,
                    },
                );
            }
        }
        let Some(revision) = self
            .memory
            .revisions
            .get(id)
            .filter(|_| !members.is_empty())
        else {
            return published
                .filter(|pool| self.must_keep(id, pool, pass))
                .cloned();
        };
        let service = self.choice.definition.as_ref();
        Some(RevisionCluster {
            version: revision.version.clone(),
            protocol: revision.protocol,
            upstream: service.map(|service| service.upstream).unwrap_or_default(),
            circuit_breaker: service
                .map(|service| service.circuit_breaker)
                .unwrap_or_default(),
            version_header: service
                .and_then(|service| Some(service.version_header.as_ref()?.name.clone())),
            external_servers: match &revision.backing {
                Backing::Endpoints(endpoints) => endpoints.clone(),
                Backing::Discovered(servers) => (servers.listed.union(&servers.unlisted))
                    .filter(|endpoint| members.contains_key(&InstanceId::of_endpoint(id, endpoint)))
                    .cloned()
                    .collect(),
                Backing::Container { .. } | Backing::Adopted { .. } => BTreeSet::new(),
            },
            endpoints: members,
            since: published.map_or(pass.serial, |pool| pool.since),
        })
    }

    /// Whether a pool with no instance worth keeping must stay as it is.
    fn must_keep(&self, id: &RevisionId, pool: &RevisionCluster, pass: &mut Pass<'a>) -> bool {
        let is_retiring = |instance: &&Instance<'a>| {
            instance.is_live()
                && !self.kept.contains(&instance.id)
                && pool.endpoints.contains_key(&instance.id)
        };
        !self.routes_are_in_force
            || self.routed.contains(id)
            || self
                .instances_of(id)
                .iter()
                .filter(is_retiring)
                .any(|instance| !self.is_drained(&instance.id, pass))
    }

    fn entries(
        &self,
        pools: &BTreeMap<RevisionId, RevisionCluster>,
        pass: &Pass<'a>,
    ) -> Vec<FailoverCluster> {
        let service = self.choice.definition.as_deref();
        let is_live = |path: &Failover| {
            pools.contains_key(&path.primary) && pools.contains_key(&path.fallback)
        };
        let mut paths: BTreeSet<Failover> = self
            .published
            .failovers
            .iter()
            .map(|entry| entry.failover.clone())
            .collect();
        // Lost routes may be from before a change of protocol.
        let was_http = || pools.values().any(|pool| pool.protocol != Protocol::Tcp);
        if service.is_none_or(|service| service.protocol != Protocol::Tcp)
            || (pass.routes_are_unknown() && was_http())
        {
            let (named, most): (Vec<_>, _) = if pass.routes_are_unknown() {
                (self.memory.revisions.keys().collect(), PAIRED_WHEN_LOST)
            } else {
                (pools.keys().collect(), PAIRED_AHEAD)
            };
            for first in named.iter().copied() {
                let fallbacks = named
                    .iter()
                    .copied()
                    .filter(|fallback| named.len() <= most || *fallback == first);
                paths.extend(fallbacks.map(|fallback| Failover {
                    primary: first.clone(),
                    fallback: fallback.clone(),
                }));
                paths.extend(Some(self.traffic.path(first)).filter(is_live));
            }
        }
        let retry = service
            .map(|service| service.retry.clone())
            .unwrap_or_default();
        let default = self
            .traffic
            .stand_ins
            .first()
            .filter(|id| pools.contains_key(id));
        let default = default.or_else(|| {
            self.likeliest_default(pools)
                .filter(|_| pass.routes_are_unknown())
        });
        let entry = |path: Failover| {
            let before = self.published.failover_cluster(&path);
            if is_live(&path) {
                let since = before
                    .filter(|entry| entry.retired.is_none())
                    .map_or(pass.serial, |entry| entry.since);
                return Some(FailoverCluster {
                    attempts: attempts(&path, &retry),
                    failover: path,
                    retired: None,
                    since,
                });
            }
            let attempts =
                before.map_or_else(|| attempts(&path, &retry), |before| before.attempts.clone());
            let pooled = |id| pools.get_key_value::<RevisionId>(id).map(|(id, _)| id);
            let stand_in = default.or(pooled(&path.primary)).or(pooled(&path.fallback));
            let attempts: Option<_> = attempts
                .iter()
                .map(|id| pooled(id).or(stand_in).cloned())
                .collect();
            let retired = before.and_then(|before| before.retired).or(Some(pass.now));
            let since = before.map_or(pass.serial, |before| before.since);
            Some(FailoverCluster {
                failover: path,
                attempts: attempts?,
                retired,
                since,
            })
        };
        paths.into_iter().filter_map(entry).collect()
    }

    /// The pool that is best to take the default's requests, before any has been tried through Envoy.
    pub(super) fn likeliest_default<'p>(
        &self,
        pools: &'p BTreeMap<RevisionId, RevisionCluster>,
    ) -> Option<&'p RevisionId> {
        let role = |id: &RevisionId| self.wanted.get(id).map_or(Role::Retiring, |want| want.role);
        let meant = pools.keys().filter(|id| role(id) <= Role::Standby);
        meant.min_by_key(|id| (role(id) == Role::Candidate, role(id)))
    }

    fn describe_clusters(&self, clusters: &ServiceClusters, pass: &mut Pass<'a>) {
        let mut step =
            |action, text| pass.step(Some(&self.name), action, text, Some(FileId::Clusters));
        for (id, pool) in &clusters.revisions {
            let is_updated = |before: &RevisionCluster| {
                (before.upstream, before.circuit_breaker) != (pool.upstream, pool.circuit_breaker)
            };
            match self.published.revisions.get(id) {
                None => step(
                    Action::AddCluster,
                    format!("add the cluster of {}", self.label(id)),
                ),
                Some(before) if is_updated(before) => step(
                    Action::UpdateCluster,
                    format!("update the cluster of {}", self.label(id)),
                ),
                Some(_) => {}
            }
        }
        match (&self.published.tcp, &clusters.tcp) {
            (_, None) => {}
            (Some(before), Some(after))
                if before.weights == after.weights && before.sticky == after.sticky => {}
            (_, Some(after)) if after.weights.is_empty() => step(
                Action::Route,
                format!("refuse connections: {}", crate::plan::GAP),
            ),
            (_, Some(_)) if self.traffic.split.is_empty() => {}
            (_, Some(_)) => step(Action::Route, self.describe_split(&self.traffic.split)),
        }
        for id in self
            .published
            .revisions
            .keys()
            .filter(|id| !clusters.revisions.contains_key(id))
        {
            step(
                Action::RemoveCluster,
                format!("remove the cluster of {}", self.label(id)),
            );
        }
    }
}

/// The first half of the tries stay with the revision, as one reset need not mean that it is dead.
/// The list is always of full length, so that routes and clusters need not change together.
fn attempts(path: &Failover, retry: &Retry) -> Vec<RevisionId> {
    let own = retry.attempts.div_ceil(2).max(1);
    (0..=Retry::MOST_ATTEMPTS)
        .map(|attempt| {
            if attempt < own {
                &path.primary
            } else {
                &path.fallback
            }
        })
        .cloned()
        .collect()
}

fn drop_old_names(entries: &mut Vec<FailoverCluster>, now: Timestamp) {
    let keeps = retention::keeps(
        entries.iter().filter_map(|entry| entry.retired).collect(),
        MOST_RETIRED_NAMES,
        now,
    );
    entries.retain(|entry| keeps(entry.retired));
}
