//! `discover` and `backendApi`.

use std::{collections::BTreeMap, path::PathBuf};

use super::{Checker, protocol::TRAFFIC, value};
use crate::{
    base::VersionName,
    manifest::{BackendApi, Discover, Endpoint, Protocol, Version, written},
    yaml::{ScalarOr, finding::Span},
};

impl Checker<'_> {
    pub(super) fn discovered(&mut self, name: &VersionName, own: &written::Container) -> Version {
        self.only_for(TRAFFIC, "discover", own.discover.place());
        if let Some(at) = own
            .container_keys()
            .into_iter()
            .chain([own.endpoints.place()])
            .flatten()
            .min()
        {
            let hint = "a version is one of a container, a list of `endpoints`, and `discover`";
            self.findings
                .add(at, "a version with `discover` takes no other keys", hint);
        }
        let source = own
            .discover
            .located()
            .and_then(|(discover, at)| self.source(name, discover, at));
        Version::Discovered(source.unwrap_or(Discover::File(PathBuf::new())))
    }

    fn source(
        &mut self,
        version: &VersionName,
        discover: &written::Discover,
        at: Span,
    ) -> Option<Discover> {
        let written::Discover {
            file,
            dns,
            consul,
            etcd,
            fleet,
        } = discover;
        if [
            file.place(),
            dns.place(),
            consul.place(),
            etcd.place(),
            fleet.place(),
        ]
        .into_iter()
        .flatten()
        .count()
            != 1
        {
            let hint = "set one of `file`, `dns`, `consul`, `etcd` and `fleet`";
            self.findings
                .add(at, "`discover` needs exactly one place to look", hint);
        }
        match value!(dns) {
            Some(Endpoint::Tcp { host, port }) => return Some(Discover::Dns { host, port }),
            Some(Endpoint::Unix(_)) => self.findings.add(
                dns.at(),
                "a socket has no DNS name",
                "write it like `web.internal:8080`",
            ),
            None => {}
        }
        // `/web` must not take in `/web-admin`.
        let folder = |prefix: String| {
            if prefix.ends_with('/') {
                prefix
            } else {
                prefix + "/"
            }
        };
        (file
            .located()
            .map(|(path, at)| Discover::File(self.path(&path.0, at))))
        .or(value!(consul).map(Discover::Consul))
        .or(value!(etcd).map(folder).map(Discover::Etcd))
        .or(value!(fleet).map(|name| Discover::Fleet {
            service: name.as_str().into(),
            version: version.clone(),
        }))
    }

    pub(super) fn backend_api(&mut self, service: &written::Service) -> Option<BackendApi> {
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
                self.need(&keys.listen, at, "listen: 127.0.0.1:7530")?.0,
                Some(keys),
            ),
        };
        if !listen.ip().is_loopback() && !keys.is_some_and(|keys| keys.token_file.is_set()) {
            let hint = "listen on 127.0.0.1, or write `{listen: ..., tokenFile: PATH}`";
            self.findings
                .add(at, "off loopback, the backend API needs a token", hint);
        }
        let folders = keys.map(|keys| &keys.socket_dirs);
        if let Some(empty) = folders.filter(|folders| folders.is_empty_list()) {
            self.findings.add(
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
                .map(|(path, at)| self.path(&path.0, at)),
            socket_dirs: folders.map(|(path, at)| self.path(&path.0, at)).collect(),
            health_paths: BTreeMap::new(),
        })
    }

    fn refuse_beside_backend_api(&mut self, service: &written::Service) {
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
            self.findings.add(
                at,
                format!("`{key}` has no meaning with `backendApi`"),
                hint,
            );
        }
    }
}
