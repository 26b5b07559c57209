//! Identifiers that cutover derives or Docker assigns. All are safe in names and paths.

use sha2::{Digest, Sha256};

use crate::base::{VersionName, text_type};

text_type! {
    /// The value of the ownership label: a digest of the state directory's path.
    Owner
}

text_type! {
    /// A version with its settings and image id, such as `v1-3f9a2c1b07`.
    RevisionId
}

text_type! {
    /// The first 12 digits of a container's id, or a digest that stands for an endpoint.
    InstanceId
}

text_type! {
    /// `sha256:...`
    ImageId
}

/// The first `digits` hexadecimal digits of the SHA-256 of `bytes`.
pub fn digest(bytes: impl AsRef<[u8]>, digits: usize) -> String {
    let mut text = hex::encode(Sha256::digest(bytes));
    text.truncate(digits);
    text
}

/// A short, readable hint of `name` in ASCII letters, digits and hyphens. Different names can
/// give the same hint, so it always stands beside a digest.
pub fn slug(name: &str) -> String {
    let words = name
        .split(|c: char| !c.is_ascii_alphanumeric())
        .filter(|word| !word.is_empty());
    let mut slug = words.collect::<Vec<_>>().join("-");
    slug.truncate(24);
    match slug.trim_end_matches('-') {
        "" => "x".to_owned(),
        trimmed => trimmed.to_owned(),
    }
}

impl RevisionId {
    /// `content` is all that tells this revision from any other on the host.
    pub fn derive(version: &VersionName, content: &str) -> Self {
        Self::from(format!("{}-{}", slug(version.as_str()), digest(content, 10)).as_str())
    }

    /// The digest alone, for the names of Envoy's statistics.
    pub fn key(&self) -> &str {
        self.as_str().rsplit('-').next().unwrap_or_default()
    }
}

impl InstanceId {
    pub fn of_endpoint(revision: &RevisionId, endpoint: &impl std::fmt::Display) -> Self {
        Self::from(digest(format!("{revision}\n{endpoint}"), 12).as_str())
    }
}
