//! What gateways and pipelines claim, and what they name.

use std::collections::{BTreeMap, btree_map::Entry};

use super::{Judge, OtherManifests, Scope, missing::Need, services::Named};
use crate::{
    base::ServiceName,
    manifest::{Object, ObjectName, Service, validator::ObjectPlaces},
    yaml::{finding::Span, text::quote},
};

#[derive(Clone, Copy)]
pub struct ObjectMember<'a> {
    pub object: &'a Object,
    /// `None` for a definition that is held in force, which cannot be blamed.
    pub places: Option<&'a ObjectPlaces>,
}

type Objects<'a> = BTreeMap<&'a ObjectName, ObjectMember<'a>>;

impl<'a> ObjectMember<'a> {
    pub(super) fn describe(&self) -> String {
        let Object { name, origin, .. } = self.object;
        super::describe(name.as_str(), origin, self.places.map(|places| places.name))
    }

    fn need(&self, at: impl Fn(&ObjectPlaces) -> Option<Span>, is_in_force: bool) -> Need<'a> {
        let at = self.places.map(|places| at(places).unwrap_or(places.name));
        Need {
            by: self.object.name.as_str(),
            described: self.describe(),
            named_in: "there",
            origin: &self.object.origin,
            at,
            is_in_force,
        }
    }
}

/// What `object` needs of `service`, if the service does not offer it.
fn misfit(object: &Object, service: &Service) -> Option<String> {
    let (fits, need) = match object.required_protocol(&service.name) {
        Some(protocol) => (
            service.protocol == protocol,
            format!("`protocol: {}`", protocol.name()),
        ),
        None => (
            service.protocol.takes_requests(),
            "`protocol: http` or `grpc`".to_owned(),
        ),
    };
    (!fits).then_some(need)
}

impl<'a> Judge<'a> {
    pub(super) fn objects(
        &mut self,
        members: &[ObjectMember<'a>],
        services: &Named<'a>,
        scope: Scope,
    ) {
        // What is in force comes first, so that it keeps what it has.
        let mut members = members.to_vec();
        members.sort_by_key(|member| {
            (
                !self.is_unchanged(member),
                self.object_before(member).is_none(),
            )
        });
        let mut objects = Objects::new();
        members.retain(|member| match objects.entry(&member.object.name) {
            Entry::Vacant(free) => {
                free.insert(*member);
                true
            }
            Entry::Occupied(owner) => {
                let message = format!("there is already a {}", owner.get().describe());
                self.blame_object(
                    member,
                    |places| Some(places.name),
                    message,
                    "rename or remove one of them",
                );
                false
            }
        });
        self.ports(&members, services);
        for member in &members {
            for name in member.object.services() {
                self.named_service(member, name, services, scope);
            }
            for name in member.object.pipelines() {
                self.named_pipeline(member, name, &objects, scope);
            }
            self.ending(member, &members, scope);
        }
    }

    fn object_before(&self, member: &ObjectMember) -> Option<&'a Object> {
        self.objects_in_force
            .get(&member.object.name)
            .copied()
            .filter(|old| old.origin == member.object.origin)
    }

    fn is_unchanged(&self, member: &ObjectMember) -> bool {
        self.object_before(member)
            .is_some_and(|old| old.spec == member.object.spec)
    }

    pub(super) fn blame_object(
        &mut self,
        member: &ObjectMember<'a>,
        at: impl Fn(&ObjectPlaces) -> Option<Span>,
        message: String,
        hint: &str,
    ) {
        if let Some(places) = member.places {
            self.reject(
                &member.object.origin,
                at(places).unwrap_or(places.name),
                message,
                hint,
            );
        }
    }

    fn ports(&mut self, members: &[ObjectMember<'a>], services: &Named<'a>) {
        let ports = |object: &Object| -> Vec<u16> {
            object.addresses().into_iter().map(|at| at.port()).collect()
        };
        let mut claims = Vec::new();
        for member in members {
            let held = self.object_before(member).map(ports).unwrap_or_default();
            claims.extend(
                ports(member.object)
                    .into_iter()
                    .map(|port| (!held.contains(&port), member, port)),
            );
        }
        claims.sort_by_key(|(is_new, ..)| *is_new);
        let (mut owners, hint) = (BTreeMap::new(), "a gateway needs a port of its own");
        for (is_new, member, port) in claims {
            let at = |places: &ObjectPlaces| places.ports.get(&port).copied();
            let owner = *owners.entry(port).or_insert(member);
            if owner.object.name != member.object.name {
                self.blame_object(
                    member,
                    at,
                    format!("the port {port} is taken by {}", owner.describe()),
                    hint,
                );
            }
            for other in services
                .values()
                .filter(|other| other.service.listen.is_some_and(|at| at.port() == port))
            {
                if is_new || other.places.is_none() {
                    self.blame_object(
                        member,
                        at,
                        format!("the port {port} is taken by {}", other.describe()),
                        hint,
                    );
                } else {
                    let message = format!("the port {port} is taken by {}", member.describe());
                    self.blame(
                        other,
                        |places| Some(places.listen),
                        message,
                        "give that gateway a route to this service",
                    );
                }
            }
        }
    }

    fn named_service(
        &mut self,
        member: &ObjectMember<'a>,
        name: &ServiceName,
        services: &Named<'a>,
        scope: Scope,
    ) {
        let at = |places: &ObjectPlaces| places.services.get(name).copied();
        let before = self
            .object_before(member)
            .filter(|old| old.services().contains(name));
        if let Some(target) = services.get(name) {
            let Some(need) = misfit(member.object, target.service) else {
                return;
            };
            if target.places.is_some()
                && before.is_some_and(|old| misfit(old, target.service).is_some())
            {
                let message = format!("{} needs this service to have {need}", member.describe());
                self.blame(
                    target,
                    |places| Some(places.protocol),
                    message,
                    "first lead that elsewhere",
                );
            } else {
                let message = format!("{} has the wrong protocol", target.describe());
                self.blame_object(
                    member,
                    at,
                    message,
                    &format!("a service needs {need} to be used here"),
                );
            }
        } else if !self.exists_elsewhere(name, scope) {
            self.absent_service(name, member.need(at, before.is_some()), scope);
        }
    }

    fn named_pipeline(
        &mut self,
        member: &ObjectMember<'a>,
        name: &ObjectName,
        objects: &Objects<'a>,
        scope: Scope,
    ) {
        let is_known =
            self.declared_objects.contains_key(name) || self.objects_in_force.contains_key(name);
        let is_outside = match self.outside {
            OtherManifests::Nothing => false,
            OtherManifests::Names { objects, .. } => objects.contains(name),
            OtherManifests::Unknown => true,
        };
        if objects.contains_key(name) || is_outside || scope == Scope::File && is_known {
            return;
        }
        let was_named = self
            .object_before(member)
            .is_some_and(|old| old.pipelines().any(|other| other == name));
        let need = member.need(|places| places.pipelines.get(name).copied(), was_named);
        self.absent_pipeline(name, need, scope);
    }

    /// Only a gateway's `before` may end with no answer, since a route comes after it.
    fn ending(&mut self, member: &ObjectMember<'a>, members: &[ObjectMember<'a>], scope: Scope) {
        let is_in_doubt = member
            .places
            .is_some_and(|places| places.last_step == Span::default());
        if is_in_doubt
            || !member
                .object
                .pipeline()
                .is_some_and(|pipeline| pipeline.falls_through())
        {
            return;
        }
        let name = &member.object.name;
        let hint = "end it with `proxy` or `respond`; only a gateway's `before` may leave the answer to the route";
        let routes_to_it = |other: &&ObjectMember| {
            other
                .object
                .gateway()
                .is_some_and(|gateway| gateway.route_pipelines().any(|other| other == name))
        };
        let is_before = |object: &&Object| {
            object
                .gateway()
                .is_some_and(|gateway| gateway.before.as_ref() == Some(name))
        };
        let message = format!(
            "the pipeline {} can end with no answer",
            quote(name.short())
        );
        let is_excused = self.is_unchanged(member)
            || self
                .declared_objects
                .values()
                .chain(self.objects_in_force.values())
                .any(is_before)
            || !matches!(self.outside, OtherManifests::Nothing)
            || scope == Scope::File;
        match members.iter().find(routes_to_it) {
            Some(gateway) if self.is_unchanged(member) => self.blame_object(
                gateway,
                |places| places.pipelines.get(name).copied(),
                message,
                hint,
            ),
            None if is_excused => {}
            _ => self.blame_object(member, |places| Some(places.last_step), message, hint),
        }
    }
}
