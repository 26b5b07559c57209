//! Names the fields in which two definitions differ. It never gives a value that may be secret.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    base::Weight,
    manifest::{Container, ContainerSpec, Service, Version},
    state::stored::Revision,
};

/// The fields that no container, cluster or route shows.
const QUIET: [&str; 8] = [
    "backendApi",
    "health",
    "drain",
    "warmup",
    "rollout",
    "strategy",
    "dependsOn",
    "hooks",
];

/// Compares each named field of `$old` and `$new`. The pattern has no `..`, so a new field of the
/// type does not compile until it is named here.
macro_rules! differing {
    ($type:ident, $old:expr, $new:expr, [$($apart:ident),*], {$($field:ident: $key:literal),* $(,)?}) => {{
        let $type { $($apart: _,)* $($field,)* } = $old;
        let fields = [$((*$field != $new.$field, $key)),*];
        fields.into_iter().filter(|(differs, _)| *differs).map(|(_, key)| key.to_owned()).collect::<Vec<_>>()
    }};
}

pub fn changed_fields(old: &Service, new: &Service) -> Vec<String> {
    let mut changes = Vec::new();
    for name in keys(&old.versions, &new.versions) {
        match (old.versions.get(name), new.versions.get(name)) {
            (Some(old), Some(new)) => {
                changes.extend(
                    version_changes(old, new)
                        .iter()
                        .map(|field| format!("versions.{name}.{field}")),
                );
            }
            (None, _) => changes.push(format!("versions.{name} (added)")),
            (_, None) => changes.push(format!("versions.{name} (removed)")),
        }
    }
    if old.default != new.default {
        changes.push(format!("default ({} -> {})", old.default, new.default));
    }
    for name in keys(&old.canary, &new.canary) {
        let share = |service: &Service| service.canary.get(name).copied().unwrap_or(Weight::NONE);
        if share(old) != share(new) {
            changes.push(format!("canary.{name} ({} -> {})", share(old), share(new)));
        }
    }
    changes.extend(differing!(Service, old, new, [name, origin, versions, default, canary], {
        protocol: "protocol", listen: "listen", hosts: "hosts", health: "health", drain_timeout: "drain",
        version_header: "versionHeader", sticky: "sticky", warmup: "warmup", mirror: "mirror", timeout: "timeout",
        retry: "retry", circuit_breaker: "circuitBreaker", upstream: "upstream", rollout: "rollout",
        strategy: "strategy", depends_on: "dependsOn", pre_start: "hooks", egress: "egress",
        maintenance: "maintenance", backend_api: "backendApi",
    }));
    changes
}

/// Those of `changed_fields` that only the controller acts on.
pub fn quiet_fields(changes: &[String]) -> Vec<&str> {
    let is_quiet = |field: &&str| {
        QUIET.contains(field) || field.ends_with(".pull") || field.ends_with(".stopTimeout")
    };
    changes
        .iter()
        .map(String::as_str)
        .filter(is_quiet)
        .collect()
}

fn version_changes(old: &Version, new: &Version) -> Vec<String> {
    match (old, new) {
        (Version::Container(old), Version::Container(new)) => {
            let mut changes = spec_changes(&old.spec, &new.spec);
            if old.replicas != new.replicas {
                changes.push(format!("replicas ({} -> {})", old.replicas, new.replicas));
            }
            changes.extend(
                differing!(Container, &**old, new, [spec, replicas, from_env_file], {
                    pull: "pull", stop_timeout: "stopTimeout",
                }),
            );
            changes
        }
        _ if old == new => Vec::new(),
        (_, Version::Discovered(_)) => vec!["discover".to_owned()],
        (_, Version::Endpoints(_)) => vec!["endpoints".to_owned()],
        (_, Version::Container(_)) => vec!["image".to_owned()],
    }
}

/// Why `new` is another revision than `old`.
pub fn replacement_causes(old: &Revision, new: &Revision) -> Vec<String> {
    let specs = old.container().zip(new.container());
    let mut causes = specs
        .map(|(old, new)| spec_changes(&old.spec, &new.spec))
        .unwrap_or_default();
    causes.extend((old.protocol != new.protocol).then(|| "protocol".to_owned()));
    causes.extend((old.egress.is_empty() != new.egress.is_empty()).then(|| "egress".to_owned()));
    causes.extend(
        (causes.is_empty() && old.image_id() != new.image_id())
            .then(|| "the image's id".to_owned()),
    );
    causes
}

fn spec_changes(old: &ContainerSpec, new: &ContainerSpec) -> Vec<String> {
    let mut changes = Vec::new();
    if old.image != new.image {
        changes.push(format!("image ({} -> {})", old.image, new.image));
    }
    for (field, old, new) in [
        ("env", &old.env, &new.env),
        ("secrets", &old.secrets, &new.secrets),
    ] {
        let changed = keys(old, new)
            .into_iter()
            .filter(|key| old.get(*key) != new.get(*key));
        changes.extend(changed.map(|key| format!("{field}.{key}")));
    }
    changes.extend(differing!(ContainerSpec, old, new, [image, env, secrets], {
        entrypoint: "entrypoint", command: "command", volumes: "volumes", user: "user", working_dir: "workingDir",
        network: "network", aliases: "aliases", labels: "labels", nano_cpus: "resources.cpus",
        memory_bytes: "resources.memory", ulimits: "ulimits", read_only: "readOnly", cap_add: "capAdd",
        cap_drop: "capDrop", init: "init", logging: "logging", stop_signal: "stopSignal", listens: "socket or port",
    }));
    changes
}

fn keys<'a, K: Ord, V>(old: &'a BTreeMap<K, V>, new: &'a BTreeMap<K, V>) -> BTreeSet<&'a K> {
    old.keys().chain(new.keys()).collect()
}
