//! Parses image references such as `registry/name:tag@digest`, by the same rules as Docker.

use std::fmt;

use cutover_core::state::status::printable;

use super::{Error, Result};

pub(super) const DOCKER_HUB: &str = "docker.io";

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Reference<'a> {
    pub repository: &'a str,
    /// The digest if there is one, or else the tag. It is never empty, because Docker would then
    /// pull every tag.
    pub tag_or_digest: &'a str,
}

impl<'a> Reference<'a> {
    /// Splits a reference. It goes into the path of a request to Docker, so text that would change
    /// the meaning of that path is rejected. All other validation is left to Docker.
    pub(super) fn parse(text: &'a str) -> Result<Self> {
        let (name, digest) = text
            .split_once('@')
            .map_or((text, None), |(name, digest)| (name, Some(digest)));
        let (repository, tag) = match name.rsplit_once(':') {
            Some((repository, tag)) if !tag.contains('/') => (repository, tag),
            _ => (name, "latest"),
        };
        let tag_or_digest = digest.unwrap_or(tag);
        let has_valid_chars = text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "._-:/@[]".contains(c));
        let has_invalid_segment = repository
            .split('/')
            .any(|part| part.is_empty() || part.starts_with('.'));
        if !has_valid_chars
            || has_invalid_segment
            || tag_or_digest.is_empty()
            || tag_or_digest.contains('/')
        {
            return Err(Error::new(
                format!("use image `{}`", printable(text)),
                "it is not an image reference",
            ));
        }
        Ok(Self {
            repository,
            tag_or_digest,
        })
    }

    pub(super) fn registry(&self) -> &'a str {
        match self.repository.split_once('/') {
            Some((host, _)) if host.contains(['.', ':']) || host == "localhost" => {
                registry_of(host)
            }
            _ => DOCKER_HUB,
        }
    }
}

impl fmt::Display for Reference<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let separator = if self.tag_or_digest.contains(':') {
            '@'
        } else {
            ':'
        };
        write!(f, "{}{separator}{}", self.repository, self.tag_or_digest)
    }
}

/// The registry that a host name or a URL refers to. All aliases of Docker Hub give [`DOCKER_HUB`].
pub(super) fn registry_of(address: &str) -> &str {
    let address = address.split_once("://").map_or(address, |(_, rest)| rest);
    match address.split_once('/').map_or(address, |(host, _)| host) {
        "index.docker.io" | "registry-1.docker.io" | "registry.hub.docker.com" => DOCKER_HUB,
        host => host,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reference_always_names_one_image_and_its_registry() {
        for (text, canonical, registry) in [
            ("web", "web:latest", DOCKER_HUB),
            ("team/web:1.10", "team/web:1.10", DOCKER_HUB),
            (
                "index.docker.io/team/web",
                "index.docker.io/team/web:latest",
                DOCKER_HUB,
            ),
            (
                "localhost:5000/web",
                "localhost:5000/web:latest",
                "localhost:5000",
            ),
            (
                "example.com/web:1@sha256:ab",
                "example.com/web@sha256:ab",
                "example.com",
            ),
        ] {
            let reference = Reference::parse(text).unwrap();
            assert_eq!(
                (reference.to_string().as_str(), reference.registry()),
                (canonical, registry)
            );
        }
    }

    #[test]
    fn text_that_would_change_the_request_is_refused() {
        for text in [
            "",
            "web:",
            "web@",
            "../containers/x",
            "web?force=1",
            "a b",
            "web@x/../y",
        ] {
            assert!(Reference::parse(text).is_err(), "{text}");
        }
    }
}
