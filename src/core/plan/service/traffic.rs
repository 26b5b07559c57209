//! The weights in force. The manifest is one input; health, a rollout and a pin are others.

use std::collections::BTreeMap;

use super::{ServicePass, lanes::Division, release::Shares};
use crate::{
    base::{RevisionId, VersionName, Weight},
    manifest::{Maintenance, Protocol, Service},
    plan::pass::Pass,
    state::status::Role,
    xds::{Failover, FileId, HeaderRoute, Proxy, RouteAction, ServiceRoute, WeightedTarget},
};

#[derive(Default)]
pub struct Traffic {
    /// With the default last. Empty if nothing can serve.
    pub split: Division,
    /// The default's share alone, as callers inside the host get it.
    default: Division,
    /// Who answers for each version's name.
    picks: BTreeMap<VersionName, RevisionId>,
    pub mirrors: Division,
    /// The revisions that may stand in for another, best first.
    pub stand_ins: Vec<RevisionId>,
}

impl Traffic {
    pub fn path(&self, first: &RevisionId) -> Failover {
        let fallback = self
            .stand_ins
            .iter()
            .find(|other| *other != first)
            .unwrap_or(first);
        Failover {
            primary: first.clone(),
            fallback: fallback.clone(),
        }
    }
}

impl<'a> ServicePass<'a> {
    pub(super) fn share_traffic(
        &self,
        service: &Service,
        shares: Shares,
        pass: &Pass<'a>,
    ) -> Traffic {
        if service.protocol == Protocol::None {
            return Traffic::default();
        }
        let is_open = |id: &RevisionId| {
            self.size(id) > 0 && self.published.revisions.contains_key(id) && self.is_able(id, pass)
        };
        let open = |division: Division| -> Division {
            division.into_iter().filter(|(id, _)| is_open(id)).collect()
        };
        let others: BTreeMap<_, _> = shares
            .others
            .into_iter()
            .map(|(name, division)| (name, open(division)))
            .collect();
        let scaled = |weights: &BTreeMap<VersionName, Weight>| -> Division {
            let lanes = weights
                .iter()
                .filter_map(|(name, weight)| Some((others.get(name)?, *weight)));
            let parts = lanes.flat_map(|(division, weight)| {
                division
                    .iter()
                    .map(move |(id, part)| (id.clone(), part.of(weight)))
            });
            parts.filter(|(_, share)| *share > Weight::NONE).collect()
        };
        let canaries = if self.memory.pin.is_some() {
            Vec::new()
        } else {
            scaled(&service.canary)
        };
        let lane = open(shares.default);

        // A revision that is about to take over is better than nothing, so it comes last.
        let is_meant = |(id, share): &&(RevisionId, Weight)| {
            *share > Weight::NONE || self.memory.default_slot.contains(id)
        };
        let standby = self
            .memory
            .standby
            .iter()
            .map(|standby| &standby.revision)
            .filter(|id| is_open(id));
        let meant = lane
            .iter()
            .rev()
            .filter(is_meant)
            .chain(&canaries)
            .map(|(id, _)| id);
        let mut stand_ins: Vec<_> = meant.chain(standby).cloned().collect();
        if stand_ins.is_empty() {
            stand_ins.extend(
                lane.first()
                    .map(|(id, _)| id.clone())
                    .or_else(|| self.last_resort()),
            );
        }
        let Some(default) = stand_ins.first().cloned() else {
            return Traffic::default();
        };

        // A version that cannot answer hands its requests to the default.
        let mut picks: BTreeMap<_, _> = service
            .versions
            .keys()
            .map(|name| (name.clone(), default.clone()))
            .collect();
        let mut open_revisions: Vec<_> = self.wanted.iter().filter(|(id, _)| is_open(id)).collect();
        open_revisions
            .sort_by_key(|(_, want)| (want.role != Role::Standby, want.role == Role::Candidate));
        for (id, _) in open_revisions {
            let Some(version) = self
                .memory
                .revisions
                .get(id)
                .map(|revision| &revision.version)
            else {
                continue;
            };
            let asked = self
                .memory
                .desired
                .get(version)
                .and_then(|ask| ask.revision.as_ref());
            picks.insert(
                version.clone(),
                asked.filter(|asked| is_open(asked)).unwrap_or(id).clone(),
            );
        }

        let left = canaries
            .iter()
            .fold(Weight::ALL, |left, (_, share)| left.minus(*share));
        let in_lane = |whole: Weight| {
            lane.iter()
                .map(move |(id, part)| (id.clone(), part.of(whole)))
        };
        Traffic {
            split: complete(canaries.iter().cloned().chain(in_lane(left)), &default),
            default: complete(in_lane(Weight::ALL), &default),
            picks,
            mirrors: scaled(&service.mirror),
            stand_ins,
        }
    }

    /// With nothing healthy, the default keeps its route: a probe can be wrong, and 503 cannot help.
    fn last_resort(&self) -> Option<RevisionId> {
        let is_held = |id: &&RevisionId| {
            let Some(pool) = self.published.revisions.get(*id) else {
                return false;
            };
            let mut members = self
                .instances_of(id)
                .iter()
                .filter(|instance| pool.endpoints.contains_key(&instance.id));
            // An instance that must stop before its successor can start has to lose its route.
            let is_in_the_way = self.count(id, |instance| self.kept.contains(&instance.id)) == 0
                && members.any(super::Instance::is_live);
            self.routed.contains(*id) && self.size(id) > 0 && !is_in_the_way
        };
        self.memory.default_slot.iter().find(is_held).cloned()
    }

    /// What a door of the service answers. `is_egress` is for callers inside the host.
    pub fn answer(&self, service: &Service, is_egress: bool, pass: &Pass<'a>) -> RouteAction {
        if let Some(maintenance) = &service.maintenance {
            return RouteAction::Maintenance(maintenance.clone());
        }
        let traffic = &self.traffic;
        let target = |path: Failover, share: Weight| {
            let version = self.memory.revisions.get(&path.primary)?.version.clone();
            self.is_warm(&path, pass).then_some(WeightedTarget {
                failover: path,
                version,
                weight: share,
            })
        };
        // Until Envoy has warmed the pair, a revision goes without a stand-in.
        let guarded = |id: &RevisionId, share| {
            target(traffic.path(id), share).or_else(|| target(Failover::only(id), share))
        };
        let division = if is_egress {
            &traffic.default
        } else {
            &traffic.split
        };
        let split: Vec<_> = division
            .iter()
            .filter_map(|(id, share)| guarded(id, *share))
            .collect();
        if split.is_empty() && service.versions.is_empty() {
            // Unlike `Unavailable`, this is as desired, so the port opens for it.
            return RouteAction::Maintenance(Maintenance {
                status: 503,
                body: "no version has been added\n".into(),
            });
        }
        if split.is_empty() {
            return RouteAction::Unavailable;
        }
        let is_moot = |name: &VersionName, id: &RevisionId| match split.as_slice() {
            _ if !is_egress && service.version_header.is_none() => true,
            [only] => only.failover.primary == *id && traffic.mirrors.is_empty(),
            // Two revisions of one name share its callers as they share the rest.
            several => is_egress && several.iter().all(|target| target.version == *name),
        };
        let picks = traffic.picks.iter().filter(|(name, id)| !is_moot(name, id));
        RouteAction::Proxy(Box::new(Proxy {
            header_routes: picks
                .filter_map(|(name, id)| {
                    Some(HeaderRoute {
                        requested_version: name.clone(),
                        target: guarded(id, Weight::ALL)?,
                    })
                })
                .collect(),
            mirrors: traffic
                .mirrors
                .iter()
                .filter_map(|(id, share)| target(Failover::only(id), *share))
                .collect(),
            split,
            version_header: service.version_header.clone(),
            sticky: service.sticky.clone(),
            timeout: service.timeout,
            retry: service.retry.clone(),
        }))
    }

    /// Whether a route may name `path`. What the published routes name was confirmed before them,
    /// and with it all that was written no later, even if Envoy cannot be asked now.
    fn is_warm(&self, path: &Failover, pass: &Pass<'a>) -> bool {
        let Some(entry) = self
            .published
            .failover_cluster(path)
            .filter(|entry| entry.retired.is_none())
        else {
            return false;
        };
        let proxies = self
            .published_doors
            .iter()
            .filter_map(|door| door.action.proxy());
        let mut named = proxies
            .flat_map(Proxy::failovers)
            .filter_map(|named| self.published.failover_cluster(named));
        pass.is_confirmed(FileId::Clusters, entry.since)
            || named.any(|named| named.since >= entry.since)
    }

    /// The split as it was last written.
    pub(super) fn published_split(&self) -> Division {
        match &self.published.tcp {
            Some(tcp) => tcp
                .weights
                .iter()
                .map(|(id, share)| (id.clone(), *share))
                .collect(),
            None => ServiceRoute::split(ServiceRoute::main(self.published_doors.iter().copied())),
        }
    }

    pub(super) fn split_is_published(&self) -> bool {
        let has_port = self.published.tcp.is_some()
            || self
                .published_doors
                .iter()
                .any(|door| door.address().is_some());
        let has_split = self.in_force().is_some_and(|service| {
            (service.listen.is_some() || has_port) && service.maintenance.is_none()
        });
        let published = self.published_split();
        !has_split
            || (published.len() == self.traffic.split.len()
                && published
                    .iter()
                    .all(|part| self.traffic.split.contains(part)))
    }

    pub fn describe_split(&self, split: &[(RevisionId, Weight)]) -> String {
        let parts: Vec<_> = split
            .iter()
            .rev()
            .map(|(id, share)| format!("{share} to {}", self.label(id)))
            .collect();
        format!("route {}", parts.join(", "))
    }

    pub fn describe_pick(&self, service: &Service, pick: &HeaderRoute) -> String {
        let by = service
            .version_header
            .as_ref()
            .map_or("the caller's version", |header| header.name.as_str());
        format!(
            "route `{by}: {}` to {}",
            pick.requested_version,
            self.label(&pick.target.failover.primary)
        )
    }
}

/// Merges the parts of each revision, and gives what is left of 100% to `default`, which goes last.
fn complete(parts: impl Iterator<Item = (RevisionId, Weight)>, default: &RevisionId) -> Division {
    let mut division: Division = Vec::new();
    for (id, share) in parts.filter(|(id, share)| id != default && *share > Weight::NONE) {
        match division.iter_mut().find(|(other, _)| *other == id) {
            Some((_, sum)) => *sum = sum.plus(share),
            None => division.push((id, share)),
        }
    }
    let rest = division
        .iter()
        .fold(Weight::ALL, |rest, (_, share)| rest.minus(*share));
    division.extend((rest > Weight::NONE).then(|| (default.clone(), rest)));
    division
}
