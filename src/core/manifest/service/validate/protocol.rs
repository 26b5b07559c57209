//! Rejects the keys that have no effect with a service's protocol, so that nobody relies on them.

use super::ServiceValidator;
use crate::{
    manifest::{
        service::{
            Protocol::{self, Grpc, Http, Tcp},
            raw,
        },
        values::Flag,
    },
    yaml::{Field, ScalarOr, finding::Span},
};

pub const TRAFFIC: &[Protocol] = &[Http, Grpc, Tcp];

const REQUESTS: &[Protocol] = &[Http, Grpc];

/// Where a setting is turned on. Turning one off makes sense for any protocol.
fn turned_on<T>(field: &Field<ScalarOr<Flag, T>>) -> Option<Span> {
    field
        .place()
        .filter(|_| !matches!(field.get(), Some(ScalarOr::Scalar(Flag(false)))))
}

impl ServiceValidator<'_> {
    pub(super) fn only_for(&mut self, protocols: &[Protocol], key: &str, place: Option<Span>) {
        if let Some(at) = place.filter(|_| !protocols.contains(&self.protocol)) {
            let names: Vec<_> = protocols.iter().map(|protocol| protocol.name()).collect();
            let message = format!(
                "`{key}` has no meaning with `protocol: {}`",
                self.protocol.name()
            );
            self.base.refuse(
                at,
                message,
                format!("remove it: it is only for {}", names.join(", ")),
            );
        }
    }

    pub(super) fn keys_fit_protocol(&mut self, service: &raw::Service) {
        self.only_for(TRAFFIC, "listen", service.listen.place());
        self.only_for(TRAFFIC, "canary", service.canary.place());
        self.only_for(TRAFFIC, "drain", service.drain.place());
        self.only_for(TRAFFIC, "sticky", service.sticky.place());
        self.only_for(TRAFFIC, "warmup", service.warmup.place());
        self.only_for(TRAFFIC, "retry", turned_on(&service.retry));
        self.only_for(TRAFFIC, "upstream", service.upstream.place());
        self.only_for(REQUESTS, "circuitBreaker", service.circuit_breaker.place());
        self.only_for(REQUESTS, "hosts", service.hosts.place());
        self.only_for(
            REQUESTS,
            "versionHeader",
            turned_on(&service.version_header),
        );
        self.only_for(REQUESTS, "mirror", service.mirror.place());
        self.only_for(REQUESTS, "timeout", service.timeout.place());
        self.only_for(REQUESTS, "maintenance", turned_on(&service.maintenance));
        if let Some(health) = service.health.get() {
            self.only_for(&[Http], "health.path", health.path.place());
            self.only_for(&[Http], "health.status", health.status.place());
            self.only_for(&[Grpc], "health.service", health.service.place());
            self.only_for(REQUESTS, "health.host", health.host.place());
            self.only_for(REQUESTS, "health.headers", health.headers.place());
        }
        if let Some(rollout) = service.rollout.get() {
            self.only_for(TRAFFIC, "rollout.steps", rollout.steps.place());
            self.only_for(REQUESTS, "rollout.analysis", turned_on(&rollout.analysis));
        }
        if self.protocol == Tcp {
            self.keys_fit_tcp(service);
        }
    }

    fn keys_fit_tcp(&mut self, service: &raw::Service) {
        if let Some(sticky) = service.sticky.get() {
            self.only_for(REQUESTS, "sticky.header", sticky.header.place());
            self.only_for(REQUESTS, "sticky.cookie", sticky.cookie.place());
        }
        if let Some(ScalarOr::Other(retry)) = service.retry.get() {
            self.only_for(REQUESTS, "retry.on", retry.on.place());
            self.only_for(
                REQUESTS,
                "retry.perTryTimeout",
                retry.per_try_timeout.place(),
            );
        }
        if let Some(upstream) = service.upstream.get() {
            self.only_for(
                REQUESTS,
                "upstream.idleTimeout",
                upstream.idle_timeout.place(),
            );
            self.only_for(REQUESTS, "upstream.keepAlive", upstream.keep_alive.place());
            self.only_for(
                REQUESTS,
                "upstream.maxRequestsPerConnection",
                upstream.max_requests_per_connection.place(),
            );
        }
    }
}
