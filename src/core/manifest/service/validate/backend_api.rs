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
            service.backend_api.place(),
        );
        let (api, at) = service.backend_api.located()?;
        self.refuse_beside_backend_api(service);
        let (listen, keys) = match api {
            ScalarOr::Scalar(listen) => (listen.0, None),
            ScalarOr::Other(keys) => (
                self.base
                    .need(&keys.listen, at, "listen: 127.0.0.1:7530")?
                    .0,
                Some(keys),
            ),
        };
        if !listen.ip().is_loopback() && !keys.is_some_and(|keys| keys.token_file.is_set()) {
            let hint = "listen on 127.0.0.1, or write `{listen: ..., tokenFile: PATH}`";
            self.base
                .refuse(at, "off loopback, the backend API needs a token", hint);
        }
        let folders = keys.map(|keys| &keys.socket_dirs);
        if let Some(empty) = folders.filter(|folders| folders.is_empty_list()) {
            self.base.refuse(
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

    fn refuse_beside_backend_api(&mut self, service: &raw::Service) {
        let keys = [
            ("versions", service.versions.place()),
            ("container", service.container.place()),
            ("default", service.default.place()),
            ("canary", service.canary.place()),
            ("mirror", service.mirror.place()),
            ("rollout", service.rollout.place()),
            ("strategy", service.strategy.place()),
            ("maxSurge", service.max_surge.place()),
            ("hooks", service.hooks.place()),
            ("egress", service.egress.place()),
        ];
        for (key, at) in keys
            .into_iter()
            .filter_map(|(key, place)| Some((key, place?)))
        {
            let hint = "remove one of them: with the API, a script starts the versions and picks the default";
            self.base.refuse(
                at,
                format!("`{key}` has no meaning with `backendApi`"),
                hint,
            );
        }
    }
}
