//! What `dependsOn` and `egress` name.

use std::collections::{BTreeSet, HashMap};

use super::{Judge, Member, OtherManifests, Scope, missing::Need, services::Named};
use crate::{
    base::ServiceName,
    manifest::{Service, service::Places},
    yaml::{
        finding::{Findings, Span},
        text::quote,
    },
};

#[derive(Clone, Copy, PartialEq)]
enum Link {
    DependsOn,
    Egress,
}

impl Link {
    fn targets(self, service: &Service) -> &BTreeSet<ServiceName> {
        match self {
            Self::DependsOn => &service.depends_on,
            Self::Egress => &service.egress,
        }
    }

    fn place(self, target: &ServiceName) -> impl Fn(&Places) -> Option<Span> {
        move |places| match self {
            Self::DependsOn => places.depends_on.get(target).copied(),
            Self::Egress => places.egress.get(target).copied(),
        }
    }
}

impl<'a> Judge<'a> {
    fn is_in_force(&self, member: &Member, link: Link, target: &ServiceName) -> bool {
        self.before(member)
            .is_some_and(|before| link.targets(before).contains(target))
    }

    pub(super) fn targets(&mut self, members: &[Member<'a>], named: &Named<'a>, scope: Scope) {
        for member in members {
            for link in [Link::DependsOn, Link::Egress] {
                for target in link.targets(member.service) {
                    match named.get(target) {
                        Some(callee) if link == Link::Egress => self.callable(member, callee),
                        None if !self.exists_elsewhere(target, scope) => {
                            self.absent_service(target, self.need(member, link, target), scope)
                        }
                        _ => {}
                    }
                }
            }
        }
    }

    pub(super) fn exists_elsewhere(&self, target: &ServiceName, scope: Scope) -> bool {
        let is_outside = match self.outside {
            OtherManifests::Nothing => false,
            OtherManifests::Names { services, .. } => services.contains(target),
            OtherManifests::Unknown => true,
        };
        is_outside
            || scope == Scope::File
                && (self.declared.contains_key(target) || self.in_force.contains_key(target))
    }

    fn callable(&mut self, caller: &Member<'a>, callee: &Member<'a>) {
        if callee.service.protocol.takes_requests() {
            return;
        }
        let (name, hint) = (
            &callee.service.name,
            "`egress` reaches only http and grpc services",
        );
        if callee.places.is_some() && self.is_in_force(caller, Link::Egress, name) {
            let message = format!("{} calls this service through `egress`", caller.describe());
            self.blame(callee, |places| Some(places.protocol), message, hint);
        } else {
            self.blame(
                caller,
                Link::Egress.place(name),
                format!("{} takes no HTTP requests", callee.describe()),
                hint,
            );
        }
    }

    fn need(&self, member: &Member<'a>, link: Link, target: &ServiceName) -> Need<'a> {
        Need {
            by: member.service.name.as_str(),
            described: member.describe(),
            named_in: "that service's `dependsOn` and `egress`",
            origin: &member.service.origin,
            at: member
                .places
                .map(|places| link.place(target)(places).unwrap_or(places.name)),
            is_in_force: self.is_in_force(member, link, target),
        }
    }

    /// A depth-first search with a stack of its own, as a chain can be as long as the host has services.
    pub(super) fn cycles(&mut self, members: &[Member<'a>], named: &Named<'a>) {
        // A service's index on the path, or `None` once it is finished.
        let mut visited: HashMap<&ServiceName, Option<usize>> = HashMap::new();
        let mut reported = 0;
        for root in members
            .iter()
            .filter(|member| !member.service.depends_on.is_empty())
        {
            if visited.contains_key(&root.service.name) {
                continue;
            }
            visited.insert(&root.service.name, Some(0));
            let mut path = vec![(*root, root.service.depends_on.iter())];
            while let Some((member, targets)) = path.last_mut() {
                let Some(target) = targets.next() else {
                    visited.insert(&member.service.name, None);
                    path.pop();
                    continue;
                };
                match (visited.get(target), named.get(target)) {
                    (Some(Some(start)), _) if reported < Findings::MOST => {
                        let cycle: Vec<_> = path
                            .iter()
                            .skip(*start)
                            .map(|(member, _)| *member)
                            .collect();
                        reported += usize::from(self.cycle(&cycle));
                    }
                    (None, Some(next)) => {
                        visited.insert(target, Some(path.len()));
                        path.push((*next, next.service.depends_on.iter()));
                    }
                    _ => {}
                }
            }
        }
    }

    /// Blames a link that is not yet in force, if there is one. Returns whether any could be blamed.
    fn cycle(&mut self, cycle: &[Member<'a>]) -> bool {
        const SHOWN: usize = 12;
        let links = cycle.iter().zip(cycle.iter().cycle().skip(1)).enumerate();
        let culprit = links
            .filter(|(_, (from, _))| from.places.is_some())
            .max_by_key(|(_, (from, to))| {
                !self.is_in_force(from, Link::DependsOn, &to.service.name)
            });
        let Some((index, (from, to))) = culprit else {
            return false;
        };
        let around = cycle
            .iter()
            .cycle()
            .skip(index)
            .take(cycle.len().min(SHOWN) + 1);
        let names: Vec<_> = around
            .map(|member| quote(member.service.name.as_str()))
            .collect();
        let rest = if cycle.len() > SHOWN { " -> …" } else { "" };
        let message = format!("`dependsOn` forms a cycle: {}{rest}", names.join(" -> "));
        self.blame(
            from,
            Link::DependsOn.place(&to.service.name),
            message,
            "none of these could start first; remove one link",
        );
        true
    }
}
