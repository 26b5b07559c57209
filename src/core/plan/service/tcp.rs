//! The split of a TCP service. Its listener names one cluster for good, and a release edits that.

use std::collections::BTreeMap;

use super::ServicePass;
use crate::{
    base::{InstanceId, RevisionId, Weight},
    manifest::{Protocol, Service, Sticky},
    plan::pass::Pass,
    xds::{ClusterEndpoint, FileId, Listener, RevisionCluster, TcpEndpoint, TcpSplit},
};

impl<'a> ServicePass<'a> {
    pub(super) fn tcp_split(&self, pass: &Pass<'a>) -> Option<TcpSplit> {
        let published = self.published.tcp.as_ref();
        let Some(service) = self.in_force().filter(|service| {
            service.protocol == Protocol::Tcp && (service.listen.is_some() || self.has_tcp_gateway)
        }) else {
            // The cluster outlasts the listener that names it.
            let split = published?;
            let Some(listeners) = &pass.observed.published.listeners else {
                return Some(split.clone());
            };
            let is_named = |listener: &Listener| matches!(listener, Listener::Tcp { service, .. } if *service == self.name);
            let is_gone = !listeners.listeners.iter().any(is_named)
                && pass.is_confirmed(FileId::Listeners, listeners.config_version);
            return (!is_gone).then(|| split.clone());
        };
        let shares: BTreeMap<_, _> = self.traffic.split.iter().cloned().collect();
        let fallback = self
            .traffic
            .stand_ins
            .iter()
            .find(|id| !shares.contains_key(id));
        let tiers = shares
            .iter()
            .map(|(id, share)| (id, *share, false))
            .chain(fallback.map(|id| (id, Weight::ALL, true)));
        let members = tiers
            .flat_map(|(id, share, is_fallback)| self.tcp_members(id, share, is_fallback, pass))
            .collect();
        Some(self.split_of(members, shares, &service, pass))
            .filter(|split| published.is_some() || !split.endpoints.is_empty())
    }

    /// While Envoy's files are not known, a listener may be serving from the split. So it is written
    /// at once, and leads to the likeliest pool until one has been tried through Envoy.
    pub(super) fn stopgap_split(
        &self,
        pools: &BTreeMap<RevisionId, RevisionCluster>,
        pass: &Pass<'a>,
    ) -> Option<TcpSplit> {
        let was_tcp = pools.values().any(|pool| pool.protocol == Protocol::Tcp);
        let service = self
            .choice
            .definition
            .as_ref()
            .filter(|service| was_tcp || service.protocol == Protocol::Tcp)?;
        if !pass.routes_are_unknown() || pools.is_empty() || !self.traffic.split.is_empty() {
            return None;
        }
        let likeliest = self.likeliest_default(pools);
        let members = likeliest.into_iter().flat_map(|id| {
            let pool = &pools[id];
            pool.endpoints.iter().map(move |(instance, member)| {
                let (revision, version) = (id.clone(), pool.version.clone());
                (
                    instance.clone(),
                    TcpEndpoint {
                        revision,
                        version,
                        endpoint: member.clone(),
                        is_fallback: false,
                    },
                )
            })
        });
        let shares = likeliest
            .into_iter()
            .map(|id| (id.clone(), Weight::ALL))
            .collect();
        Some(self.split_of(members.collect(), shares, service, pass))
    }

    fn split_of(
        &self,
        members: BTreeMap<InstanceId, TcpEndpoint>,
        shares: BTreeMap<RevisionId, Weight>,
        service: &Service,
        pass: &Pass<'a>,
    ) -> TcpSplit {
        let published = self.published.tcp.as_ref();
        let mut split = TcpSplit {
            endpoints: members,
            weights: shares,
            sticky: service.sticky == Some(Sticky::SourceIp),
            upstream: service.upstream,
            since: published.map_or(pass.serial, |split| split.since),
        };
        if Some(&split) != published {
            split.since = pass.serial;
        }
        split
    }

    fn tcp_members(
        &self,
        id: &RevisionId,
        share: Weight,
        is_fallback: bool,
        pass: &Pass<'a>,
    ) -> Vec<(InstanceId, TcpEndpoint)> {
        let Some(pool) = self.published.revisions.get(id) else {
            return Vec::new();
        };
        let serving = self.serving(id, pass);
        let is_serving =
            |member: &InstanceId| serving.iter().any(|instance| instance.id == *member);
        let is_chosen = |member: &InstanceId| self.kept.contains(member) && is_serving(member);
        // With no better choice, as for a last resort, the whole pool is taken.
        let has_choice = pool.endpoints.keys().any(is_chosen);
        let members: Vec<_> = pool
            .endpoints
            .iter()
            .filter(|(member, _)| !has_choice || is_chosen(member))
            .collect();
        let whole: u32 = members.iter().map(|(_, member)| member.weight).sum();
        let member = |(instance, member): (&InstanceId, &ClusterEndpoint)| {
            let member = ClusterEndpoint {
                weight: (share.hundredths() * member.weight / whole.max(1)).max(1),
                ..member.clone()
            };
            (
                instance.clone(),
                TcpEndpoint {
                    revision: id.clone(),
                    version: pool.version.clone(),
                    endpoint: member,
                    is_fallback,
                },
            )
        };
        members.into_iter().map(member).collect()
    }

    /// Whether a listener may name the split.
    pub fn has_tcp_split(&self, pass: &Pass<'a>) -> bool {
        self.published
            .tcp
            .as_ref()
            .is_some_and(|split| pass.is_confirmed(FileId::Clusters, split.since))
    }
}
