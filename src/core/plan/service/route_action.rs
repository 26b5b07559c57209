//! Turns the traffic split into the action of a route, using only clusters that Envoy has loaded.

use super::{
    Decided,
    input::{ServiceInput, Split},
};
use crate::{
    base::{RevisionId, VersionName, Weight},
    manifest::Maintenance,
    xds::{Failover, FileId, HeaderRoute, Proxy, RouteAction, WeightedTarget},
};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Caller {
    Public,
    Egress,
}

impl Decided<'_> {
    /// The action for requests that come through `listen` or a gateway.
    pub fn public_action(&self) -> RouteAction {
        route_action(self, &self.traffic.split, Caller::Public)
    }

    /// The action for calls from other services on this host.
    pub fn egress_action(&self) -> RouteAction {
        route_action(self, &self.traffic.egress_split, Caller::Egress)
    }
}

fn route_action(decided: &Decided<'_>, weights: &Split, caller: Caller) -> RouteAction {
    let Some(service) = decided.input.active() else {
        return RouteAction::Unavailable;
    };
    if let Some(maintenance) = &service.maintenance {
        return RouteAction::Maintenance(maintenance.clone());
    }
    let traffic = &decided.traffic;
    let target = |failover: Failover, weight| {
        let version = decided.revisions.get(&failover.primary)?.version.clone();
        is_loaded(&decided.input, &failover).then_some(WeightedTarget {
            failover,
            version,
            weight,
        })
    };
    // Until Envoy has loaded the failover cluster of a pair, the revision goes without a fallback.
    let with_fallback = |id: &RevisionId, weight| {
        target(traffic.failover(id), weight).or_else(|| target(Failover::only(id), weight))
    };

    let split: Vec<_> = weights
        .iter()
        .filter_map(|(id, weight)| with_fallback(id, *weight))
        .collect();
    if split.is_empty() {
        // A service with no versions is as its manifest wants it. Its port opens for this action,
        // which it would not for `Unavailable`.
        return if service.versions.is_empty() {
            RouteAction::Maintenance(Maintenance {
                status: 503,
                body: "no version has been added\n".into(),
            })
        } else {
            RouteAction::Unavailable
        };
    }

    // A header route is left out where it would change nothing.
    let is_redundant = |name: &VersionName, id: &RevisionId| match split.as_slice() {
        _ if caller == Caller::Public && service.version_header.is_none() => true,
        [only] => only.failover.primary == *id && traffic.mirrors.is_empty(),
        // Two revisions of one version divide its callers in the same way as all other requests.
        several => caller == Caller::Egress && several.iter().all(|target| target.version == *name),
    };
    let mut header_routes = Vec::new();
    for (name, id) in traffic
        .by_version
        .iter()
        .filter(|(name, id)| !is_redundant(name, id))
    {
        if let Some(target) = with_fallback(id, Weight::ALL) {
            header_routes.push(HeaderRoute {
                requested_version: name.clone(),
                target,
            });
        }
    }
    let mirrors = traffic
        .mirrors
        .iter()
        .filter_map(|(id, weight)| target(Failover::only(id), *weight));
    RouteAction::Proxy(Box::new(Proxy {
        split,
        header_routes,
        mirrors: mirrors.collect(),
        version_header: service.version_header.clone(),
        sticky: service.sticky.clone(),
        timeout: service.timeout,
        retry: service.retry.clone(),
    }))
}

/// Whether a route may name this failover cluster.
///
/// A cluster that the published routes name was confirmed before they were written, and so was every
/// cluster of the same or an earlier write. That still holds while Envoy cannot be asked.
fn is_loaded(input: &ServiceInput<'_>, failover: &Failover) -> bool {
    let clusters = &input.published.clusters;
    let Some(cluster) = clusters
        .failover_cluster(failover)
        .filter(|cluster| cluster.retired.is_none())
    else {
        return false;
    };
    let proxies = input
        .published
        .routes
        .iter()
        .filter_map(|route| route.action.proxy());
    let mut named = proxies
        .flat_map(Proxy::failovers)
        .filter_map(|named| clusters.failover_cluster(named));
    input.host.is_confirmed(FileId::Clusters, cluster.since)
        || named.any(|named| named.since >= cluster.since)
}
