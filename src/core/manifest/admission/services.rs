//! What only one service can have: a name, and a place on a listener.

use std::{
    collections::{BTreeMap, HashMap, HashSet, hash_map::Entry},
    net::{IpAddr, Ipv6Addr, SocketAddr},
};

use super::{Judge, Member, objects::ObjectMember};
use crate::{
    base::{ServiceName, overlap},
    manifest::{Protocol, Service},
    yaml::text::quote,
};

pub type Named<'a> = HashMap<&'a ServiceName, Member<'a>>;

/// Each host, or `None` for all the others.
fn hosts(service: &Service) -> impl Iterator<Item = Option<&str>> {
    service
        .hosts
        .iter()
        .map(|host| Some(host.as_str()))
        .chain(service.hosts.is_empty().then_some(None))
}

impl<'a> Judge<'a> {
    /// The owner of each name, and the same members in a stable order.
    pub(super) fn names(&mut self, members: &[Member<'a>]) -> (Named<'a>, Vec<Member<'a>>) {
        let (old, new): (Vec<&Member>, Vec<_>) = members
            .iter()
            .partition(|member| self.before(member).is_some());
        let mut named = Named::with_capacity(members.len());
        let mut distinct = Vec::with_capacity(members.len());
        for member in old.into_iter().chain(new) {
            match named.entry(&member.service.name) {
                Entry::Vacant(free) => distinct.push(*free.insert(*member)),
                Entry::Occupied(owner) => {
                    let message = format!("there is already a service {}", owner.get().describe());
                    self.blame(
                        member,
                        |places| Some(places.name),
                        message,
                        "rename or remove one of them",
                    );
                }
            }
        }
        (named, distinct)
    }

    /// A backend API shares its address with nothing. Of two that clash, the newcomer is blamed.
    pub(super) fn backend_apis(&mut self, members: &[Member<'a>], objects: &[ObjectMember<'a>]) {
        const HINT: &str = "a backend API needs a port of its own";
        let api = |service: &Service| Some(service.backend_api.as_ref()?.listen);
        let is_held = |judge: &Self, member: &Member| {
            judge.before(member).and_then(api) == api(member.service)
        };
        let mut apis: Vec<_> = members
            .iter()
            .filter_map(|member| Some((member, api(member.service)?)))
            .collect();
        apis.sort_by_key(|(member, _)| !is_held(self, member));
        for (index, &(member, address)) in apis.iter().enumerate() {
            let taken_by = |owner: String| format!("{address} is taken by {owner}");
            let by_api =
                |member: &Member| taken_by(format!("the backend API of {}", member.describe()));
            let is_in_force = is_held(self, member);
            let earlier = apis[..index]
                .iter()
                .find(|(_, other)| overlap(*other, address));
            let mut clashes = Vec::from_iter(earlier.map(|(owner, _)| by_api(owner)));
            for other in members
                .iter()
                .filter(|other| other.service.listen.is_some_and(|at| overlap(at, address)))
            {
                if is_in_force && other.places.is_some() {
                    self.blame(other, |places| Some(places.listen), by_api(member), HINT);
                } else {
                    clashes.push(taken_by(other.describe()));
                }
            }
            for other in objects {
                let mut addresses = other.object.addresses().into_iter();
                match addresses.find(|at| overlap(*at, address)) {
                    Some(at) if is_in_force && other.places.is_some() => {
                        self.blame_object(
                            other,
                            |places| places.ports.get(&at.port()).copied(),
                            by_api(member),
                            HINT,
                        );
                    }
                    Some(_) => clashes.push(taken_by(other.describe())),
                    None => {}
                }
            }
            if let Some(message) = clashes.into_iter().next() {
                self.blame(member, |places| Some(places.backend_api), message, HINT);
            }
        }
    }

    pub(super) fn listeners(&mut self, members: &[Member<'a>]) {
        let mut claims = Vec::new();
        for member in members {
            let service = member.service;
            let Some(address) = service.listen else {
                continue;
            };
            let is_tcp = |service: &Service| service.protocol == Protocol::Tcp;
            let before = self
                .before(member)
                .filter(|old| old.listen == service.listen && is_tcp(old) == is_tcp(service));
            let held: HashSet<_> = before.into_iter().flat_map(hosts).collect();
            claims
                .extend(hosts(service).map(|host| (!held.contains(&host), member, address, host)));
        }
        claims.sort_by_key(|(is_new, ..)| *is_new);
        let mut ports: HashMap<u16, BTreeMap<IpAddr, &Member>> = HashMap::new();
        let mut taken: HashMap<(SocketAddr, Option<&str>), &Member> = HashMap::new();
        for (_, member, address, host) in claims {
            let bound = ports.entry(address.port()).or_default();
            // The wildcard of each family sorts first in it, so these two are all that can overlap.
            let firsts = bound
                .iter()
                .take(1)
                .chain(bound.range(IpAddr::from(Ipv6Addr::UNSPECIFIED)..).take(1));
            let mut firsts =
                firsts.map(|(ip, owner)| (SocketAddr::new(*ip, address.port()), owner));
            if let Some((theirs, owner)) =
                firsts.find(|(at, _)| *at != address && overlap(*at, address))
            {
                let message = format!(
                    "{address} overlaps {theirs}, where {} listens",
                    owner.describe()
                );
                self.blame(
                    member,
                    |places| Some(places.listen),
                    message,
                    "use the very same address, or another port",
                );
                continue;
            }
            let first = *bound.entry(address.ip()).or_insert(member);
            let owner = *taken.entry((address, host)).or_insert(member);
            let is_other = |other: &Member| other.service.name != member.service.name;
            if is_other(first)
                && [first, member]
                    .iter()
                    .any(|either| either.service.protocol == Protocol::Tcp)
            {
                let message = format!("{address} is taken by {}", first.describe());
                self.blame(
                    member,
                    |places| Some(places.listen),
                    message,
                    "a tcp service needs a port of its own",
                );
            } else if let Some(host) = host.filter(|_| is_other(owner)) {
                let message = format!(
                    "the host {} on {address} is taken by {}",
                    quote(host),
                    owner.describe()
                );
                self.blame(
                    member,
                    |places| places.hosts.get(host).copied(),
                    message,
                    "a host leads to one service",
                );
            } else if is_other(owner) {
                let message = format!("{address} is taken by {}", owner.describe());
                let hint = "services that share a `listen` are told apart by `hosts`, and only one may have none";
                self.blame(member, |places| Some(places.listen), message, hint);
            }
        }
    }
}
