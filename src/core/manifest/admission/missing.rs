//! Which file is at fault when a service or pipeline is named and not there.

use super::{Judge, Scope};
use crate::{
    base::ServiceName,
    manifest::{Kind, ObjectName},
    yaml::{
        finding::{Findings, Span, closest},
        text::quote,
    },
};

/// The definition that names it.
pub struct Need<'a> {
    /// Its own name, which is no use as a suggestion.
    pub by: &'a str,
    pub described: String,
    /// Where a person should look for the name.
    pub named_in: &'static str,
    pub origin: &'a str,
    /// `None` for a definition that is held in force, which cannot be blamed.
    pub at: Option<Span>,
    /// Whether what is in force names it too.
    pub is_in_force: bool,
}

struct Absent<'a> {
    kind: Kind,
    in_force_from: Option<&'a str>,
    declared_in: Option<&'a str>,
}

impl<'a> Judge<'a> {
    pub(super) fn absent_service(&mut self, name: &ServiceName, need: Need<'a>, scope: Scope) {
        let absent = Absent {
            kind: Kind::Service,
            in_force_from: self
                .in_force
                .get(name)
                .map(|service| service.origin.as_str()),
            declared_in: self
                .declared
                .get(name)
                .map(|service| service.origin.as_str()),
        };
        let by = need.by;
        self.absent(name.as_str(), absent, need, scope, |judge| {
            let others = judge
                .declared
                .keys()
                .map(|name| name.as_str())
                .filter(|name| *name != by);
            closest(name.as_str(), others).map(quote)
        });
    }

    pub(super) fn absent_pipeline(&mut self, name: &ObjectName, need: Need<'a>, scope: Scope) {
        let absent = Absent {
            kind: Kind::Pipeline,
            in_force_from: self
                .objects_in_force
                .get(name)
                .map(|object| object.origin.as_str()),
            declared_in: self
                .declared_objects
                .get(name)
                .map(|object| object.origin.as_str()),
        };
        self.absent(name.short(), absent, need, scope, |judge| {
            let pipelines = judge
                .declared_objects
                .values()
                .filter(|object| object.kind() == Kind::Pipeline);
            closest(name.short(), pipelines.map(|object| object.name.short())).map(quote)
        });
    }

    /// `meant` looks at every name, so it is asked only while its answer can be shown.
    fn absent(
        &mut self,
        name: &str,
        absent: Absent<'a>,
        need: Need<'a>,
        scope: Scope,
        meant: impl FnOnce(&Self) -> Option<String>,
    ) {
        let what = format!("{} {}", absent.kind.noun(), quote(name));
        let was_removed =
            |origin: &&str| scope == Scope::Host && need.is_in_force && *origin != need.origin;
        if let Some(origin) = absent.in_force_from.filter(was_removed) {
            let message = format!("the {what} is gone, but {} needs it", need.described);
            let hint = format!("put it back, or first take it out of {}", need.named_in);
            return self.reject(origin, Span::default(), message, &hint);
        }
        let Some(at) = need.at else { return };
        if let Some(origin) = absent.declared_in {
            let hint = format!("fix {origin} first");
            self.reject(
                need.origin,
                at,
                format!("the {what} is in a rejected file"),
                &hint,
            );
        } else if !self
            .findings
            .get(need.origin)
            .is_some_and(Findings::is_full)
        {
            let hint = meant(self).map_or("define it, or correct the name".to_owned(), |meant| {
                format!("did you mean {meant}?")
            });
            self.reject(need.origin, at, format!("there is no {what}"), &hint);
        }
    }
}
