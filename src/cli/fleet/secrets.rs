//! Secrets that are written in the manifests themselves, and would be published with them.

use cutover_core::{
    manifest::{Content, JwtKeys, StepAction, Version},
    yaml::Problem,
};

use crate::adapters::source::Reading;

/// Those that are secrets beyond doubt.
pub fn certain(reading: &Reading) -> Vec<Problem> {
    let mut problems = Vec::new();
    for object in &reading.objects {
        for step in object
            .pipeline()
            .iter()
            .flat_map(|pipeline| &pipeline.steps)
        {
            let StepAction::Validate(validate) = &step.action else {
                continue;
            };
            let has_key = (validate.jwt.iter())
                .any(|jwt| matches!(jwt.keys, JwtKeys::Secret(Content::Inline(_))));
            let has_users = validate
                .basic_auth
                .iter()
                .any(|auth| matches!(auth.users, Content::Inline(_)));
            for (key, _) in [("secret", has_key), ("users", has_users)]
                .into_iter()
                .filter(|(_, has)| *has)
            {
                let message = format!(
                    "`{key}` in step {} of {} would be published to the store",
                    step.name, object.name
                );
                let hint =
                    format!("keep it in a file on each host, and name that with `{key}File`");
                problems.push(Problem::new(&object.origin, &message, Some(&hint)));
            }
        }
    }
    problems
}

/// A warning for each variable that looks like one.
pub fn likely(reading: &Reading) -> Vec<String> {
    let mut warnings = Vec::new();
    for service in &reading.services {
        for version in service.versions.values() {
            let Version::Container(container) = version else {
                continue;
            };
            let secrets =
                container.spec.env.iter().filter(|(_, value)| {
                    container.redact(value.expose().to_owned()) != value.expose()
                });
            warnings.extend(secrets.map(|(name, _)| {
                format!(
                    "warning: {name} of {} looks like a secret, and `env` is published; `envFile` stays on the hosts",
                    service.name
                )
            }));
        }
    }
    warnings
}
