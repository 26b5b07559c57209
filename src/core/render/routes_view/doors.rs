//! The routes by which a service shares out the requests that a rule gives it.

use std::slice;

use super::route::{CopyView, Fixed, Hash, HeaderTest, ProxyView, RouteView, TargetView};
use crate::{
    base::ServiceName,
    manifest::{Sticky, regex_literal},
    render::{peers, relay_cluster, seconds},
    xds::{Forward, RouteAction, ServiceRoute, TableId, WeightedTarget, failover_cluster_name},
};

/// Each is `base` with more tests and an action. With no door, the service has left the host.
pub fn routes(
    base: &RouteView,
    service: &ServiceName,
    door: Option<&ServiceRoute>,
    forward: &Forward,
    table: TableId,
) -> Vec<RouteView> {
    let route = || RouteView {
        service: service.to_string(),
        ..base.clone()
    };
    let fixed = |status, body| {
        vec![RouteView {
            fixed: Some(Fixed::new(status, body)),
            ..route()
        }]
    };
    let proxy = match door.map(|door| &door.action) {
        None | Some(RouteAction::Unavailable) => return fixed(503, "no healthy instance\n"),
        Some(RouteAction::Maintenance(maintenance)) => {
            return fixed(maintenance.status, &maintenance.body);
        }
        Some(RouteAction::Proxy(proxy)) => proxy,
    };
    let proxied = |targets: &[WeightedTarget], mirrors: &[WeightedTarget], hash| {
        let view = |target: &WeightedTarget| TargetView {
            cluster: failover_cluster_name(service, &target.failover),
            weight: target.weight.hundredths(),
            version: target.version.clone(),
        };
        let retry = forward.retry.as_ref().unwrap_or(&proxy.retry);
        let view = ProxyView {
            targets: targets.iter().map(view).collect(),
            mirrors: mirrors.iter().map(view).collect(),
            copy: forward.mirror.clone().map(|(relay, share)| CopyView {
                cluster: relay_cluster(table),
                relay,
                weight: share.hundredths(),
            }),
            version_header: proxy
                .version_header
                .as_ref()
                .map(|header| header.name.clone()),
            hash,
            timeout: seconds(forward.timeout.or(proxy.timeout).unwrap_or_default()),
            retries: retry.attempts,
            retry_statuses: retry.on.clone(),
            per_try_timeout: retry.per_try_timeout.map(seconds),
        };
        RouteView {
            proxy: Some(view),
            ..route()
        }
    };

    let is_egress = door.is_some_and(ServiceRoute::is_egress);
    let mut routes = Vec::new();
    for pick in &proxy.header_routes {
        let mut route = proxied(slice::from_ref(&pick.target), &[], None);
        match &proxy.version_header {
            _ if is_egress => route.headers.push(HeaderTest::new(
                "x-cutover-caller",
                "exact",
                &pick.requested_version,
            )),
            None => continue,
            Some(header) => {
                route.headers.push(HeaderTest::new(
                    &header.name,
                    "exact",
                    &pick.requested_version,
                ));
                route.peers = header.from.iter().flat_map(peers).collect();
                if header.from.is_empty() {
                    route.from_loopback = true;
                    // The listener keeps there the `X-Forwarded-For` that the request came with.
                    route
                        .headers
                        .push(HeaderTest::new("x-cutover-forwarded", "absent", ""));
                }
            }
        }
        routes.push(route);
    }

    let split = |hash| proxied(&proxy.split, &proxy.mirrors, hash);
    let by_header = |name: &str| {
        Some(Hash {
            header: Some(name.to_owned()),
            cookie: None,
        })
    };
    match &proxy.sticky {
        None => routes.push(split(None)),
        Some(Sticky::SourceIp) => routes.push(split(Some(Hash::default()))),
        Some(Sticky::Header(name)) => routes.push(split(by_header(name))),
        Some(Sticky::Cookie(name)) => {
            let mut returning = split(Some(Hash {
                header: None,
                cookie: Some(name.clone()),
            }));
            let pattern = format!("(.*[;,] *)?{}=[^;].*", regex_literal(name));
            returning
                .headers
                .push(HeaderTest::new("cookie", "regex", pattern));
            let new = RouteView {
                issues_cookie: Some(name.clone()),
                ..split(by_header("x-request-id"))
            };
            routes.extend([returning, new]);
        }
    }
    routes
}
