//! Validates `backendApi`, and rejects the keys that cannot be combined with it.

use std::collections::BTreeMap;

use super::ServiceValidator;
use crate::{
    manifest::service::{BackendApi, Protocol, raw},
    yaml::ScalarOr,
};

impl ServiceValidator<'_> {
    pub(super) fn backend_api(&mut self, service: &raw::Service) -> Option<BackendApi> {
        self.only_for(
            &[Protocol::Http, Protocol::Grpc],
            "backendApi",
            service.backend_api.span(),
        );
        let (api, at) = service.backend_api.located()?;
        self.reject_keys_with_backend_api(service);
        let (listen, keys) = match api {
            ScalarOr::Scalar(listen) => (listen.0, None),
            ScalarOr::Other(keys) => (
                self.base
                    .require(&keys.listen, at, "listen: 127.0.0.1:7530")?
                    .0,
                Some(keys),
            ),
        };
        if !listen.ip().is_loopback() && !keys.is_some_and(|keys| keys.token_file.is_set()) {
            let hint = "listen on 127.0.0.1, or write `{listen: ..., tokenFile: PATH}`";
            self.base.report(
                at,
                "the backend API needs a token unless it listens on loopback",
                hint,
            );
        }
        let folders = keys.map(|keys| &keys.socket_dirs);
        if let Some(empty) = folders.filter(|folders| folders.is_empty_list()) {
            self.base.report(
                empty.at(),
                "`socketDirs` is empty",
                "list a folder, or remove it to allow any",
            );
        }
        let folders = folders.into_iter().flat_map(|folders| folders.items());
        Some(BackendApi {
            listen,
            token_file: keys
                .and_then(|keys| keys.token_file.located())
                .map(|(path, at)| self.base.path(&path.0, at)),
            socket_dirs: folders
                .map(|(path, at)| self.base.path(&path.0, at))
                .collect(),
            health_paths: BTreeMap::new(),
        })
    }

    fn reject_keys_with_backend_api(&mut self, service: &raw::Service) {
        let keys = [
            ("versions", service.versions.span()),
            ("container", service.container.span()),
            ("default", service.default.span()),
            ("canary", service.canary.span()),
            ("mirror", service.mirror.span()),
            ("rollout", service.rollout.span()),
            ("strategy", service.strategy.span()),
            ("maxSurge", service.max_surge.span()),
            ("hooks", service.hooks.span()),
            ("egress", service.egress.span()),
        ];
        for (key, at) in keys
            .into_iter()
            .filter_map(|(key, span)| Some((key, span?)))
        {
            let hint = "remove one of them: with the API, a script starts the versions and picks the default";
            self.base.report(
                at,
                format!("`{key}` has no meaning with `backendApi`"),
                hint,
            );
        }
    }
}
