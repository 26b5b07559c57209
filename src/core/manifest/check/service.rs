//! A service's versions, their shares, and how they are replaced.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{Checker, Draft, Places, container::command, value};
use crate::{
    base::{ServiceName, VersionName, Weight},
    manifest::{
        Hook, Service, Strategy, Version, VolumeSource,
        written::{self, Amount, Name, OneOrMore, Percent},
    },
    yaml::{
        Entries, Field,
        finding::{Span, suggest},
        text::quote,
    },
};

type Versions = BTreeMap<VersionName, Version>;

const MOST_VERSIONS: usize = 1000;

impl Checker<'_> {
    pub(super) fn service(
        mut self,
        written: &written::Service,
        at: Span,
        origin: &str,
    ) -> Option<Draft> {
        self.need(&written.kind, at, "kind: Service");
        let name = self.need(&written.name, at, "name: web");
        if !written.protocol.is_wrong() {
            self.keys_fit_protocol(written);
        }
        let versions = self.versions(written, at);
        let default = self.default_version(written, &versions);
        let canary = self.shares(&written.canary, "canary", &versions, default.as_ref());
        let total: u64 = canary
            .values()
            .map(|share| u64::from(share.hundredths()))
            .sum();
        if total > Weight::ALL.hundredths().into() {
            let message = format!("the canaries' shares add up to {}%", total as f64 / 100.0);
            self.findings
                .add(written.canary.at(), message, "they may take 100% at most");
        }
        let (hosts, host_places) = self.hosts(written);
        let places = Places {
            name: written.name.at(),
            listen: written.listen.at(),
            backend_api: written.backend_api.at(),
            protocol: written.protocol.place().unwrap_or(at),
            hosts: host_places,
            depends_on: self.targets(&written.depends_on),
            egress: self.egress(written, &versions),
        };
        // With its hosts in doubt, a service would seem to claim the whole port.
        let claim_is_known =
            !(written.hosts.is_set() && hosts.is_empty() || written.protocol.is_wrong());
        let service = Service {
            name: name.map_or("", |name| &name.0).into(),
            origin: origin.to_owned(),
            protocol: self.protocol,
            listen: value!(written.listen).filter(|_| claim_is_known),
            health: self.health(&written.health, &hosts),
            hosts,
            canary,
            drain_timeout: written
                .drain
                .get()
                .and_then(|drain| value!(drain.timeout))
                .unwrap_or(Service::DRAIN_TIMEOUT),
            version_header: self.version_header(written),
            sticky: self.sticky(&written.sticky),
            warmup: value!(written.warmup).filter(|warmup| !warmup.is_zero()),
            mirror: self.shares(&written.mirror, "mirror", &versions, default.as_ref()),
            timeout: value!(written.timeout),
            retry: self.retry(written),
            circuit_breaker: super::traffic::circuit_breaker(&written.circuit_breaker),
            upstream: self.upstream(&written.upstream),
            rollout: written.rollout.get().map(|rollout| self.rollout(rollout)),
            strategy: self.strategy(written, &versions, default.as_ref()),
            depends_on: places.depends_on.keys().cloned().collect(),
            pre_start: self.pre_start(written, &versions),
            egress: places.egress.keys().cloned().collect(),
            maintenance: super::traffic::maintenance(written),
            backend_api: self.backend_api(written),
            default: default.unwrap_or_else(|| "".into()),
            versions,
        };
        name.map(|_| Draft {
            service: Arc::new(service),
            references: self.references,
            places,
        })
    }

    fn versions(&mut self, written: &written::Service, at: Span) -> Versions {
        if written.backend_api.is_set() {
            return Versions::new();
        }
        let Some(entries) = self.need(&written.versions, at, "versions: {v1: {image: web:1.0}}")
        else {
            return Versions::new();
        };
        if written.versions.is_empty_mapping() {
            self.findings.add(
                written.versions.at(),
                "`versions` is empty",
                "add one, like `v1: {image: web:1.0}`",
            );
        }
        self.at_most(
            MOST_VERSIONS,
            entries.0.len(),
            "versions",
            written.versions.at(),
        );
        if let Some(shared) = written.container.get() {
            for (key, place) in [
                ("endpoints", shared.endpoints.place()),
                ("discover", shared.discover.place()),
            ] {
                if let Some(at) = place {
                    self.findings.add(
                        at,
                        format!("`{key}` cannot be shared"),
                        "move it into a version",
                    );
                }
            }
        }
        let named = entries
            .0
            .iter()
            .filter_map(|(name, own)| Some((VersionName::from(&*name.get()?.0), own)));
        named
            .map(|(name, own)| (name.clone(), self.version(&name, own, &written.container)))
            .collect()
    }

    fn known_version(&mut self, name: &Name, at: Span, versions: &Versions) -> Option<VersionName> {
        let name = VersionName::from(&*name.0);
        if versions.contains_key(&name) {
            return Some(name);
        }
        if !versions.is_empty() && !self.findings.is_full() {
            let hint = suggest(name.as_str(), versions.keys().map(VersionName::as_str));
            self.findings.add(
                at,
                format!("there is no version {}", quote(name.as_str())),
                hint,
            );
        }
        None
    }

    fn default_version(
        &mut self,
        written: &written::Service,
        versions: &Versions,
    ) -> Option<VersionName> {
        if written.default.is_set() {
            return self.known_version(written.default.get()?, written.default.at(), versions);
        }
        let first = versions.keys().next()?;
        if versions.len() > 1 {
            let hint = format!("say which takes the traffic, like `default: {first}`");
            self.findings.add(
                written.versions.at(),
                "there are several versions and no `default`",
                hint,
            );
            return None;
        }
        Some(first.clone())
    }

    fn shares(
        &mut self,
        field: &Field<Entries<Name, Percent>>,
        key: &str,
        versions: &Versions,
        default: Option<&VersionName>,
    ) -> BTreeMap<VersionName, Weight> {
        let mut shares = BTreeMap::new();
        for (name, share) in field.get().iter().flat_map(|entries| &entries.0) {
            let Some(version) = name
                .located()
                .and_then(|(name, at)| self.known_version(name, at, versions))
            else {
                continue;
            };
            if Some(&version) == default {
                let message = format!(
                    "{} is the default, so it cannot be a {key}",
                    quote(version.as_str())
                );
                self.findings
                    .add(name.at(), message, format!("remove it from `{key}`"));
            }
            shares.insert(version, value!(share).unwrap_or_default());
        }
        shares
    }

    fn hosts(&mut self, written: &written::Service) -> (Vec<String>, BTreeMap<String, Span>) {
        let mut places = BTreeMap::new();
        let distinct = written
            .hosts
            .items()
            .into_iter()
            .filter(|(host, at)| places.insert(host.0.clone(), *at).is_none());
        let hosts: Vec<_> = distinct.map(|(host, _)| host.0.clone()).collect();
        self.at_most(10_000, hosts.len(), "hosts", written.hosts.at());
        if written.hosts.is_empty_list() {
            let hint = "add a name, or remove the key to take every host that no other service has";
            self.findings
                .add(written.hosts.at(), "`hosts` is empty", hint);
        }
        if !hosts.is_empty() && !written.listen.is_set() && self.is_http() {
            let hint = "add `listen`; for the probe's host alone, use `health.host`";
            self.findings.add(
                written.hosts.at(),
                "`hosts` has no meaning without `listen`",
                hint,
            );
        }
        (hosts, places)
    }

    fn targets(&mut self, field: &Field<OneOrMore<Name>>) -> BTreeMap<ServiceName, Span> {
        let targets: BTreeMap<_, _> = field
            .items()
            .into_iter()
            .map(|(name, at)| (name.0.as_str().into(), at))
            .collect();
        self.at_most(1000, targets.len(), "services in this list", field.at());
        targets
    }

    fn egress(
        &mut self,
        written: &written::Service,
        versions: &Versions,
    ) -> BTreeMap<ServiceName, Span> {
        let targets = self.targets(&written.egress);
        let mut hosts = BTreeSet::new();
        for (name, at) in &targets {
            if !written::is_host_name(name.as_str()) {
                let message = format!(
                    "{} cannot be written in a `Host` header",
                    quote(name.as_str())
                );
                self.findings.add(
                    *at,
                    message,
                    "name that service with letters, digits, `-`, `_` and `.`",
                );
            } else if !hosts.insert(name.as_str().to_ascii_lowercase()) {
                let message = format!(
                    "{} differs from another target only in case",
                    quote(name.as_str())
                );
                self.findings.add(
                    *at,
                    message,
                    "a `Host` header cannot tell them apart; rename one",
                );
            }
        }
        self.needs_container(
            "egress",
            written.egress.place().filter(|_| !targets.is_empty()),
            versions,
        );
        targets
    }

    fn needs_container(&mut self, key: &str, place: Option<Span>, versions: &Versions) {
        let has_none = !versions.is_empty()
            && versions
                .values()
                .all(|version| !matches!(version, Version::Container(_)));
        if let Some(at) = place.filter(|_| has_none) {
            self.findings.add(
                at,
                format!("`{key}` needs a container"),
                "remove it: every version here has `endpoints` or `discover`",
            );
        }
    }

    fn pre_start(&mut self, written: &written::Service, versions: &Versions) -> Option<Hook> {
        let (hook, at) = written.hooks.get()?.pre_start.located()?;
        self.needs_container("hooks.preStart", Some(at), versions);
        if !hook.entrypoint.is_set() {
            self.need(&hook.command, at, "command: ./migrate");
        }
        Some(Hook {
            entrypoint: command(&hook.entrypoint),
            command: command(&hook.command),
            timeout: value!(hook.timeout).unwrap_or(Hook::TIMEOUT),
            is_for_fleet: hook.scope.get() == Some(&written::HookScope::Fleet),
        })
    }

    fn strategy(
        &mut self,
        written: &written::Service,
        versions: &Versions,
        default: Option<&VersionName>,
    ) -> Strategy {
        let replicas = match default.and_then(|default| versions.get(default)) {
            Some(Version::Container(container)) => container.replicas,
            _ => 1,
        };
        if written.strategy.get() == Some(&written::Strategy::Recreate) {
            let obstacles = [
                ("`canary`", written.canary.place()),
                ("`mirror`", written.mirror.place()),
                ("`rollout`", written.rollout.place()),
                ("`maxSurge`", written.max_surge.place()),
                (
                    "several versions",
                    written.versions.place().filter(|_| versions.len() > 1),
                ),
                (
                    "more than one replica",
                    written.strategy.place().filter(|_| replicas > 1),
                ),
            ];
            for (what, at) in obstacles
                .into_iter()
                .filter_map(|(what, place)| Some((what, place?)))
            {
                let hint =
                    "`recreate` never runs two instances at once; use `surge` if that is safe";
                self.findings
                    .add(at, format!("`strategy: recreate` cannot have {what}"), hint);
            }
            return Strategy::Recreate;
        }
        if !written.strategy.is_set() {
            self.refuse_writable_volumes(written);
        }
        let max = value!(written.max_surge).map(|amount| match amount {
            Amount::Instances(count) => count,
            Amount::OfReplicas(share) => (replicas * share.hundredths())
                .div_ceil(Weight::ALL.hundredths())
                .max(1),
        });
        Strategy::Surge { max }
    }

    fn refuse_writable_volumes(&mut self, written: &written::Service) {
        let containers = written
            .versions
            .entries()
            .map(|(_, own, _)| own)
            .filter(|own| !own.endpoints.is_set() && !own.discover.is_set());
        let mut mounts = containers.flat_map(|own| {
            written
                .container
                .get()
                .map_or(&own.volumes, |shared| own.volumes.or(&shared.volumes))
                .items()
        });
        let writable = mounts.find(|(written::Mount((_, volume)), _)| {
            !volume.read_only && volume.source != VolumeSource::Tmpfs
        });
        if let Some((_, at)) = writable {
            let hint = "add `strategy: recreate` if two instances must never share it, as with a database; otherwise `strategy: surge`";
            self.findings.add(
                at,
                "a service with a writable volume must state its `strategy`",
                hint,
            );
        }
    }
}
