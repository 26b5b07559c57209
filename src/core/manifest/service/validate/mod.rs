//! Turns a raw Service into a validated one: fills in the defaults, and checks the rules between keys.

mod backend_api;
mod protocol;
mod rollout;
mod strategy;
mod traffic;
mod versions;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

pub use self::traffic::validate_retry;
use super::{Draft, Hook, Places, Protocol, Reference, Service, Version, raw};
use crate::{
    base::{ServiceName, VersionName, Weight},
    manifest::{
        container::command,
        validator::{Validator, value},
        values::{Name, OneOrMore, is_host_name},
    },
    yaml::{Field, finding::Span, text::quote},
};

type Versions = BTreeMap<VersionName, Version>;

/// Validates one Service document. `origin` is the name of its file, as messages show it.
pub fn validate(
    validator: Validator,
    document: &Field<raw::Service>,
    origin: &str,
) -> Option<Draft> {
    let (written, at) = document.located()?;
    let protocol = match written.protocol.get() {
        None | Some(raw::Protocol::Http) => Protocol::Http,
        Some(raw::Protocol::Grpc) => Protocol::Grpc,
        Some(raw::Protocol::Tcp) => Protocol::Tcp,
        Some(raw::Protocol::None) => Protocol::None,
    };
    let validator = ServiceValidator {
        base: validator,
        protocol,
        references: Vec::new(),
    };
    validator.service(written, at, origin)
}

struct ServiceValidator<'a> {
    base: Validator<'a>,
    /// The service's protocol, which decides which keys are allowed.
    protocol: Protocol,
    /// The files that the versions need, as far as they have been validated.
    references: Vec<Reference>,
}

impl ServiceValidator<'_> {
    fn service(mut self, written: &raw::Service, at: Span, origin: &str) -> Option<Draft> {
        self.base.need(&written.kind, at, "kind: Service");
        let name = self.base.need(&written.name, at, "name: web");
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
            self.base
                .refuse(written.canary.at(), message, "they may take 100% at most");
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
            retry: validate_retry(&mut self.base, &written.retry, value!(written.timeout)),
            circuit_breaker: traffic::circuit_breaker(&written.circuit_breaker),
            upstream: self.upstream(&written.upstream),
            rollout: written.rollout.get().map(|rollout| self.rollout(rollout)),
            strategy: self.strategy(written, &versions, default.as_ref()),
            depends_on: places.depends_on.keys().cloned().collect(),
            pre_start: self.pre_start(written, &versions),
            egress: places.egress.keys().cloned().collect(),
            maintenance: traffic::maintenance(written),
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

    fn hosts(&mut self, written: &raw::Service) -> (Vec<String>, BTreeMap<String, Span>) {
        let mut places = BTreeMap::new();
        let distinct = written
            .hosts
            .items()
            .into_iter()
            .filter(|(host, at)| places.insert(host.0.clone(), *at).is_none());
        let hosts: Vec<_> = distinct.map(|(host, _)| host.0.clone()).collect();
        self.base
            .at_most(10_000, hosts.len(), "hosts", written.hosts.at());
        if written.hosts.is_empty_list() {
            let hint = "add a name, or remove the key to take every host that no other service has";
            self.base
                .refuse(written.hosts.at(), "`hosts` is empty", hint);
        }
        if !hosts.is_empty() && !written.listen.is_set() && self.is_http() {
            let hint = "add `listen`; for the probe's host alone, use `health.host`";
            self.base.refuse(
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
        self.base
            .at_most(1000, targets.len(), "services in this list", field.at());
        targets
    }

    fn egress(
        &mut self,
        written: &raw::Service,
        versions: &Versions,
    ) -> BTreeMap<ServiceName, Span> {
        let targets = self.targets(&written.egress);
        let mut hosts = BTreeSet::new();
        for (name, at) in &targets {
            if !is_host_name(name.as_str()) {
                let message = format!(
                    "{} cannot be written in a `Host` header",
                    quote(name.as_str())
                );
                self.base.refuse(
                    *at,
                    message,
                    "name that service with letters, digits, `-`, `_` and `.`",
                );
            } else if !hosts.insert(name.as_str().to_ascii_lowercase()) {
                let message = format!(
                    "{} differs from another target only in case",
                    quote(name.as_str())
                );
                self.base.refuse(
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
            self.base.refuse(
                at,
                format!("`{key}` needs a container"),
                "remove it: every version here has `endpoints` or `discover`",
            );
        }
    }

    fn pre_start(&mut self, written: &raw::Service, versions: &Versions) -> Option<Hook> {
        let (hook, at) = written.hooks.get()?.pre_start.located()?;
        self.needs_container("hooks.preStart", Some(at), versions);
        if !hook.entrypoint.is_set() {
            self.base.need(&hook.command, at, "command: ./migrate");
        }
        Some(Hook {
            entrypoint: command(&hook.entrypoint),
            command: command(&hook.command),
            timeout: value!(hook.timeout).unwrap_or(Hook::TIMEOUT),
            is_for_fleet: hook.scope.get() == Some(&raw::HookScope::Fleet),
        })
    }

    fn is_http(&self) -> bool {
        self.protocol.takes_requests()
    }
}
