//! Which revision each version stands for, and which revisions are worth remembering.

use std::{collections::BTreeSet, sync::Arc};

use super::{Instance, ServicePass};
use crate::{
    base::{ImageId, RevisionId, VersionName},
    manifest::{Protocol, Pull, Service, Version},
    plan::pass::Pass,
    state::{
        observed::ContainerRole,
        stored::{Backing, DesiredRevision, PreStart, Revision, RunState, Servers, Settings},
    },
};

impl<'a> ServicePass<'a> {
    /// Makes a record for each running revision that has none, as after the state was lost.
    pub(super) fn adopt_containers(&mut self, pass: &Pass<'a>) {
        let definition = self.choice.definition.as_deref();
        for seen in pass.containers.get(&self.name).into_iter().flatten() {
            let identity = &seen.identity;
            let revision = self
                .memory
                .revisions
                .entry(identity.revision.clone())
                .or_insert_with(|| {
                    let backing = Backing::Adopted {
                        image_id: seen.image_id.clone(),
                    };
                    adopted(&identity.version, identity.protocol, backing, definition)
                });
            if identity.role != ContainerRole::PreStart {
                revision.pre_start = PreStart::Done;
            }
        }
    }

    /// The same for endpoints, of which only the published pool tells.
    pub(super) fn adopt_endpoints(&mut self) {
        for (id, pool) in self
            .published
            .revisions
            .iter()
            .filter(|(_, pool)| !pool.external_servers.is_empty())
        {
            self.memory.revisions.entry(id.clone()).or_insert_with(|| {
                let backing = Backing::Endpoints(pool.external_servers.clone());
                let revision = adopted(
                    &pool.version,
                    pool.protocol,
                    backing,
                    self.choice.definition.as_deref(),
                );
                Revision {
                    pre_start: PreStart::Done,
                    ..revision
                }
            });
        }
    }

    pub(super) fn resolve_versions(&mut self, service: &Arc<Service>, pass: &mut Pass<'a>) {
        let is_unchanged = self
            .memory
            .resolved
            .as_ref()
            .is_some_and(|resolved| Arc::ptr_eq(resolved, service));
        self.memory.resolved = Some(service.clone());
        let mut earlier = std::mem::take(&mut self.memory.desired);
        for (name, version) in &service.versions {
            let settings = || Settings::of(service, name, version);
            let kept = earlier
                .remove(name)
                .filter(|ask| is_unchanged || ask.settings == settings());
            let mut ask = kept.unwrap_or_else(|| DesiredRevision {
                settings: settings(),
                since: pass.now,
                revision: None,
            });
            let before = ask.revision.clone();
            self.resolve(service, (name, version), &mut ask, pass);
            if let Some(id) = ask
                .revision
                .as_ref()
                .filter(|_| !is_unchanged || ask.revision != before)
            {
                self.refresh(id, service, version);
            }
            self.memory.desired.insert(name.clone(), ask);
        }
    }

    fn resolve(
        &mut self,
        service: &Service,
        (name, version): (&VersionName, &Version),
        ask: &mut DesiredRevision,
        pass: &mut Pass<'a>,
    ) {
        let known = ask
            .revision
            .take()
            .filter(|id| self.memory.revisions.contains_key(id));
        ask.revision = known.or_else(|| self.running_with(name, &ask.settings));
        let (image_id, backing) = match version {
            Version::Endpoints(_) | Version::Discovered(_) if ask.revision.is_some() => return,
            Version::Endpoints(endpoints) => (None, Backing::Endpoints(endpoints.clone())),
            Version::Discovered(source) => (
                None,
                Backing::Discovered(Servers::new(source.clone(), BTreeSet::new())),
            ),
            Version::Container(container) => {
                let may_move = self.choice.held_by.is_none() && !self.choice.is_restored;
                let image = match (&ask.revision, container.pull) {
                    (None, _) => self.fetch_image(container, ask.since, &service.health, pass),
                    (Some(_), Pull::Always(interval)) if may_move => {
                        self.follow_tag(container, interval, pass)
                    }
                    (Some(_), _) => None,
                };
                let Some(image_id) = image else { return };
                (
                    Some(image_id.clone()),
                    Backing::Container {
                        container: Arc::from(container.clone()),
                        image_id,
                    },
                )
            }
        };
        let id = ask.settings.revision(name, image_id.as_ref());
        let has_hook = service.pre_start.is_some() && image_id.is_some();
        self.memory
            .revisions
            .entry(id.clone())
            .or_insert_with(|| Revision {
                version: name.clone(),
                protocol: service.protocol,
                backing,
                health: Arc::new(service.health_of(name)),
                egress: service.egress.clone(),
                pre_start: if has_hook {
                    PreStart::Due
                } else {
                    PreStart::Done
                },
                run: RunState::default(),
            });
        ask.revision = Some(id);
    }

    /// A revision with these settings, which keeps its image even if the tag has moved.
    fn running_with(&self, name: &VersionName, settings: &Settings) -> Option<RevisionId> {
        let memory = &self.memory;
        let past = memory
            .history
            .iter()
            .rev()
            .filter(|_| self.choice.is_restored);
        let adopted = memory
            .revisions
            .iter()
            .filter(|(_, revision)| revision.is_adopted())
            .map(|(id, _)| id);
        let has_settings = |id: &&RevisionId| {
            memory
                .revisions
                .get(*id)
                .is_some_and(|revision| settings.revision(name, revision.image_id()) == **id)
        };
        past.chain(memory.active_revisions())
            .chain(adopted)
            .find(has_settings)
            .cloned()
    }

    /// Takes over the settings that can change without replacing an instance.
    fn refresh(&mut self, id: &RevisionId, service: &Service, version: &Version) {
        let Some(revision) = self.memory.revisions.get_mut(id) else {
            return;
        };
        revision.health = Arc::new(service.health_of(&revision.version));
        revision.egress.clone_from(&service.egress);
        if let (Version::Container(container), Some(image_id)) =
            (version, revision.image_id().cloned())
        {
            revision.backing = Backing::Container {
                container: Arc::from(container.clone()),
                image_id,
            };
        }
        // It was adopted from its pool, which does not tell where the list came from.
        if let (Version::Discovered(source), Backing::Endpoints(listed)) =
            (version, &revision.backing)
        {
            revision.backing = Backing::Discovered(Servers::new(source.clone(), listed.clone()));
        }
        if service.pre_start.is_none() {
            revision.pre_start = PreStart::Done;
        }
    }

    /// Whether the revision serves, stands by or is asked for.
    pub(super) fn is_in_play(&self, id: &RevisionId) -> bool {
        let asked = self
            .memory
            .desired
            .values()
            .filter_map(|ask| ask.revision.as_ref());
        let mut all = self
            .memory
            .active_revisions()
            .chain(asked)
            .chain(self.memory.pin.iter().map(|pin| &pin.to));
        !self.choice.is_leaving && all.any(|other| other == id)
    }

    /// Whether anything of the revision is left on the host or in Envoy.
    pub(super) fn has_remains(&self, id: &RevisionId, pass: &Pass<'a>) -> bool {
        let lingers = |instance: &Instance<'a>| {
            instance.container().is_some() || self.memory.draining.contains_key(&instance.id)
        };
        self.instances_of(id).iter().any(lingers)
            || self.published.revisions.contains_key(id)
            || self.clusters.revisions.contains_key(id)
            || self.hooks.iter().any(|hook| hook.identity.revision == *id)
            || pass
                .starts_of(&self.name)
                .iter()
                .any(|(revision, _, record)| *revision == id && record.running)
    }

    pub(super) fn forget_revisions(&mut self, pass: &Pass<'a>) {
        // While its tag is looked up again, a revision must not lose the result of its hook.
        let may_be_asked_for = |id: &RevisionId| {
            let mut unresolved = self
                .memory
                .desired
                .iter()
                .filter(|(_, ask)| ask.revision.is_none());
            unresolved.any(|(name, ask)| ask.settings.revision(name, self.image_of(id)) == *id)
        };
        let may_be_routed = |id: &RevisionId| {
            pass.routes_are_unknown()
                && self
                    .memory
                    .revisions
                    .get(id)
                    .is_some_and(|revision| revision.protocol != Protocol::None)
        };
        let is_needed = |id: &&RevisionId| {
            self.wanted.contains_key(id)
                || may_be_asked_for(id)
                || may_be_routed(id)
                || self.is_in_play(id)
                || self.memory.history.contains(id)
                || self.has_remains(id, pass)
        };
        let needed: BTreeSet<_> = self
            .memory
            .revisions
            .keys()
            .filter(is_needed)
            .cloned()
            .collect();
        self.memory.revisions.retain(|id, _| needed.contains(id));
        for (id, revision) in &mut self.memory.revisions {
            if !self.wanted.contains_key(id) {
                revision.run = RunState {
                    reached: revision.run.reached,
                    ..RunState::default()
                };
            }
            revision.run.reached &= self.clusters.revisions.contains_key(id);
        }
    }

    pub(super) fn image_of(&self, id: &RevisionId) -> Option<&ImageId> {
        self.memory.revisions.get(id)?.image_id()
    }

    /// How many instances the revision has in full. An adopted one has what is left of it.
    pub(super) fn replicas(&self, id: &RevisionId) -> u32 {
        match self
            .memory
            .revisions
            .get(id)
            .map(|revision| &revision.backing)
        {
            Some(Backing::Container { container, .. }) => container.replicas,
            Some(Backing::Endpoints(_) | Backing::Adopted { .. }) => {
                self.count(id, Instance::is_live)
            }
            // With none it would seem to be complete, and take over.
            Some(Backing::Discovered(_)) => self.count(id, Instance::is_live).max(1),
            None => 0,
        }
    }
}

fn adopted(
    version: &VersionName,
    protocol: Protocol,
    backing: Backing,
    definition: Option<&Service>,
) -> Revision {
    Revision {
        version: version.clone(),
        protocol,
        backing,
        health: Arc::new(
            definition
                .map(|service| service.health_of(version))
                .unwrap_or_default(),
        ),
        egress: definition
            .map(|service| service.egress.clone())
            .unwrap_or_default(),
        pre_start: PreStart::Due,
        run: RunState::default(),
    }
}
