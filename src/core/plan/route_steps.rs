//! Says what a person would notice of a change to a service's routes.

use super::{Action, GAP, pass::Pass, service::ServicePass};
use crate::{
    manifest::Service,
    xds::{FileId, Proxy, RouteAction, ServiceRoute},
};

pub fn describe_routes<'a>(service: &ServicePass<'a>, pass: &mut Pass<'a>) {
    let old = &service.published_doors;
    let added = service.doors.iter().find(|door| !old.contains(door));
    let changed = added.or(old
        .iter()
        .copied()
        .find(|door| !service.doors.contains(door)));
    let Some(table) = changed.and_then(ServiceRoute::table) else {
        return;
    };

    let (before, after) = (
        ServiceRoute::main(old.iter().copied()),
        ServiceRoute::main(service.doors.iter()),
    );
    let texts = match (
        before.map(|door| &door.action),
        after.map(|door| &door.action),
        service.in_force(),
    ) {
        (None | Some(RouteAction::Unavailable), None | Some(RouteAction::Unavailable), _) => {
            Vec::new()
        }
        (_, None, _) | (_, _, None) => vec!["remove the routes".to_owned()],
        (_, Some(RouteAction::Unavailable), _) => vec![format!("answer 503: {GAP}")],
        (_, Some(RouteAction::Maintenance(_)), Some(definition))
            if definition.maintenance.is_none() =>
        {
            vec!["answer 503: no version has been added".to_owned()]
        }
        (_, Some(RouteAction::Maintenance(maintenance)), _) => {
            vec![format!("answer {} for maintenance", maintenance.status)]
        }
        (earlier, Some(RouteAction::Proxy(proxy)), Some(definition)) => {
            let earlier = earlier.and_then(RouteAction::proxy);
            let split = ServiceRoute::split(after);
            let mut texts = Vec::from_iter(
                (ServiceRoute::split(before) != split).then(|| service.describe_split(&split)),
            );
            texts.extend(new_picks(service, &definition, earlier, proxy));
            let has_moved = !old
                .iter()
                .map(|door| (&door.listener_keys, &door.hosts))
                .eq(service
                    .doors
                    .iter()
                    .map(|door| (&door.listener_keys, &door.hosts)));
            if earlier.is_some_and(|earlier| has_moved || settings_differ(earlier, proxy)) {
                texts.push("update the routes".to_owned());
            }
            texts
        }
    };
    for text in texts {
        pass.step(
            Some(&service.name),
            Action::Route,
            text,
            Some(FileId::Routes(table)),
        );
    }
}

/// The revisions that only their name leads to, and nothing did before.
fn new_picks(
    service: &ServicePass<'_>,
    definition: &Service,
    earlier: Option<&Proxy>,
    proxy: &Proxy,
) -> Vec<String> {
    let known = earlier
        .into_iter()
        .flat_map(Proxy::failovers)
        .chain(proxy.split.iter().map(|target| &target.failover));
    let known: Vec<_> = known.map(|path| &path.primary).collect();
    let new = proxy
        .header_routes
        .iter()
        .filter(|pick| !known.contains(&&pick.target.failover.primary));
    new.map(|pick| service.describe_pick(definition, pick))
        .collect()
}

fn settings_differ(old: &Proxy, new: &Proxy) -> bool {
    let Proxy {
        split: _,
        header_routes: _,
        mirrors,
        version_header,
        sticky,
        timeout,
        retry,
    } = old;
    (mirrors, version_header, sticky, timeout, retry)
        != (
            &new.mirrors,
            &new.version_header,
            &new.sticky,
            &new.timeout,
            &new.retry,
        )
}
