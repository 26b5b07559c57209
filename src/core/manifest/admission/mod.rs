//! Decides which files can be in force together.
//!
//! A conflict rejects the file that brings it, never the one whose definition is already in force.
//! A rejected file falls back on what it had in force, which can conflict in its turn, so the
//! checks are repeated until they reject nothing more.

mod dependencies;
mod missing;
mod objects;
mod services;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use self::objects::ObjectMember;
use super::{Draft, Object, ObjectDraft, ObjectName, Service, service::Places};
use crate::{
    base::ServiceName,
    yaml::{
        Finding,
        finding::{Findings, Span},
        text::quote,
    },
};

pub struct Candidate<'a> {
    pub origin: &'a str,
    pub drafts: &'a [Draft],
    pub objects: &'a [ObjectDraft],
    /// The values that were made up for a sample host, and so reject nothing.
    pub guessed: &'a BTreeSet<Span>,
    /// False for a file that is already rejected, or is being written.
    pub is_valid: bool,
}

/// What a manifest may name beside the candidates.
pub enum OtherManifests {
    Nothing,
    Names {
        services: BTreeSet<ServiceName>,
        objects: BTreeSet<ObjectName>,
    },
    Unknown,
}

/// The findings against each origin. One that is no candidate is a deleted file that is still needed.
pub fn admit(
    files: &[Candidate],
    in_force: &[Arc<Service>],
    objects_in_force: &[Arc<Object>],
    outside: &OtherManifests,
) -> BTreeMap<String, Vec<Finding>> {
    let mut judge = Judge {
        in_force: in_force
            .iter()
            .map(|service| (&service.name, &**service))
            .collect(),
        declared: files
            .iter()
            .flat_map(|file| file.drafts)
            .map(|draft| (&draft.service.name, &*draft.service))
            .collect(),
        objects_in_force: objects_in_force
            .iter()
            .map(|object| (&object.name, &**object))
            .collect(),
        declared_objects: files
            .iter()
            .flat_map(object_members)
            .map(|member| (&member.object.name, member.object))
            .collect(),
        guessed: files
            .iter()
            .map(|file| (file.origin, file.guessed))
            .collect(),
        outside,
        findings: BTreeMap::new(),
    };
    let mut rejected: BTreeSet<&str> = files
        .iter()
        .filter(|file| !file.is_valid)
        .map(|file| file.origin)
        .collect();
    loop {
        let held = in_force
            .iter()
            .filter(|service| rejected.contains(&*service.origin));
        let held = held.map(|service| Member {
            service,
            places: None,
        });
        let held_objects = objects_in_force
            .iter()
            .filter(|object| rejected.contains(&*object.origin));
        let held_objects = held_objects.map(|object| ObjectMember {
            object,
            places: None,
        });
        let proposed = files.iter().filter(|file| !rejected.contains(file.origin));
        let objects: Vec<_> = held_objects
            .chain(proposed.clone().flat_map(object_members))
            .collect();
        judge.review(
            &held.chain(proposed.flat_map(members)).collect::<Vec<_>>(),
            &objects,
            Scope::Host,
        );
        let before = rejected.len();
        rejected.extend(judge.findings.keys().copied());
        if rejected.len() == before {
            break;
        }
    }
    // These are rejected anyway, but their authors want to hear of everything at once.
    for file in files.iter().filter(|file| !file.is_valid) {
        judge.review(
            &members(file).collect::<Vec<_>>(),
            &object_members(file).collect::<Vec<_>>(),
            Scope::File,
        );
    }
    judge
        .findings
        .into_iter()
        .map(|(origin, findings)| (origin.to_owned(), findings.iter().cloned().collect()))
        .collect()
}

fn members<'a>(file: &Candidate<'a>) -> impl Iterator<Item = Member<'a>> + use<'a> {
    file.drafts.iter().map(|draft| Member {
        service: &draft.service,
        places: Some(&draft.places),
    })
}

fn object_members<'a>(file: &Candidate<'a>) -> impl Iterator<Item = ObjectMember<'a>> + use<'a> {
    file.objects.iter().map(|draft| ObjectMember {
        object: &draft.object,
        places: Some(&draft.places),
    })
}

#[derive(Clone, Copy, PartialEq)]
enum Scope {
    Host,
    File,
}

#[derive(Clone, Copy)]
struct Member<'a> {
    service: &'a Service,
    /// `None` for a definition that is held in force, which cannot be blamed.
    places: Option<&'a Places>,
}

impl Member<'_> {
    fn describe(&self) -> String {
        let Service { name, origin, .. } = self.service;
        describe(name.as_str(), origin, self.places.map(|places| places.name))
    }
}

/// A definition that is held in force is `at` no place.
fn describe(name: &str, origin: &str, at: Option<Span>) -> String {
    match at {
        Some(at) => format!("{} ({origin}:{})", quote(name), at.line),
        None => format!("{} (in force from {origin})", quote(name)),
    }
}

struct Judge<'a> {
    in_force: HashMap<&'a ServiceName, &'a Service>,
    /// In any file, even a rejected one.
    declared: HashMap<&'a ServiceName, &'a Service>,
    objects_in_force: HashMap<&'a ObjectName, &'a Object>,
    declared_objects: HashMap<&'a ObjectName, &'a Object>,
    guessed: HashMap<&'a str, &'a BTreeSet<Span>>,
    outside: &'a OtherManifests,
    findings: BTreeMap<&'a str, Findings>,
}

impl<'a> Judge<'a> {
    fn review(&mut self, members: &[Member<'a>], objects: &[ObjectMember<'a>], scope: Scope) {
        let (named, distinct) = self.names(members);
        self.listeners(&distinct);
        self.backend_apis(&distinct, objects);
        self.targets(&distinct, &named, scope);
        self.cycles(&distinct, &named);
        self.objects(objects, &named, scope);
    }

    /// What is in force under the member's name, if it came from the same file.
    fn before(&self, member: &Member) -> Option<&'a Service> {
        self.in_force
            .get(&member.service.name)
            .copied()
            .filter(|before| before.origin == member.service.origin)
    }

    fn blame(
        &mut self,
        member: &Member<'a>,
        at: impl Fn(&Places) -> Option<Span>,
        message: String,
        hint: &str,
    ) {
        if let Some(places) = member.places {
            self.reject(
                &member.service.origin,
                at(places).unwrap_or(places.name),
                message,
                hint,
            );
        }
    }

    fn reject(&mut self, origin: &'a str, at: Span, message: String, hint: &str) {
        if !self
            .guessed
            .get(origin)
            .is_some_and(|guessed| guessed.contains(&at))
        {
            self.findings
                .entry(origin)
                .or_default()
                .add(at, message, hint);
        }
    }
}
