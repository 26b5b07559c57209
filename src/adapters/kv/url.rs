//! `etcd://HOST:PORT[,HOST:PORT]/PREFIX?OPTIONS`, and the same for `consul://`.
//!
//! A URL shows in process lists and logs, so it names files and never holds a secret.

use std::{
    env, fmt, fs,
    path::{self, Path, PathBuf},
    str::FromStr,
};

use super::Error;
use crate::adapters::os::files::read_secret;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Etcd,
    Consul,
}

#[derive(Clone, Debug)]
pub struct StoreUrl {
    pub kind: Kind,
    /// Each is `HOST:PORT`. Never empty.
    pub endpoints: Vec<String>,
    /// With no slash at either end. It may be empty.
    pub prefix: String,
    pub(super) tls: Option<Tls>,
    pub(super) user: Option<String>,
    /// etcd's password, or Consul's token.
    pub(super) secret: Option<Secret>,
    pub(super) datacenter: Option<String>,
}

#[derive(Clone, Debug)]
pub(super) struct Tls {
    /// The system's authorities when not set.
    pub ca: Option<PathBuf>,
    /// A certificate and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
}

#[derive(Clone, Debug)]
pub(super) enum Secret {
    File(PathBuf),
    Variable(&'static str),
}

impl Secret {
    /// Read at each use, so that it can be rotated.
    pub fn read(&self) -> Result<String, Error> {
        match self {
            Self::File(path) => read_secret(path).map_err(Error::Setup),
            Self::Variable(name) => Ok(env::var(name)
                .unwrap_or_default()
                .trim_end_matches(['\r', '\n'])
                .into()),
        }
    }
}

pub(super) fn read(path: &Path) -> Result<Vec<u8>, Error> {
    fs::read(path).map_err(|error| Error::Setup(format!("cannot read {}: {error}", path.display())))
}

impl Kind {
    fn scheme(self) -> &'static str {
        match self {
            Self::Etcd => "etcd",
            Self::Consul => "consul",
        }
    }

    /// Each option, with the variable of the store's own client that stands in for it.
    fn options(self) -> &'static [(&'static str, Option<&'static str>)] {
        match self {
            Self::Etcd => &[
                ("tls", None),
                ("ca", Some("ETCDCTL_CACERT")),
                ("cert", Some("ETCDCTL_CERT")),
                ("key", Some("ETCDCTL_KEY")),
                ("user", Some("ETCDCTL_USER")),
                ("passwordFile", None),
            ],
            Self::Consul => &[
                ("tls", Some("CONSUL_HTTP_SSL")),
                ("ca", Some("CONSUL_CACERT")),
                ("cert", Some("CONSUL_CLIENT_CERT")),
                ("key", Some("CONSUL_CLIENT_KEY")),
                ("tokenFile", Some("CONSUL_HTTP_TOKEN_FILE")),
                ("dc", None),
            ],
        }
    }

    fn endpoint(self, text: &str) -> Result<String, String> {
        let refusal = || format!("{text:?} is not HOST:PORT");
        // A scheme that has no default port, so that every port is kept.
        let url = ::url::Url::parse(&format!("store://{text}")).map_err(|_| refusal())?;
        let host = url
            .host_str()
            .filter(|host| ::url::Host::parse(host).is_ok())
            .ok_or_else(refusal)?;
        Ok(format!(
            "{host}:{}",
            url.port()
                .unwrap_or(if self == Self::Etcd { 2379 } else { 8500 })
        ))
    }
}

impl StoreUrl {
    /// `None` for a source that is a path.
    pub fn of_source(source: &Path) -> Option<Result<Self, String>> {
        let text = source.to_str()?;
        let (scheme, _) = text.split_once("://")?;
        scheme
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || c == '+')
            .then(|| text.parse())
    }

    fn parse(text: &str, variable: impl Fn(&str) -> Option<String>) -> Result<Self, String> {
        let (kind, rest) = match text.split_once("://") {
            Some(("etcd", rest)) => (Kind::Etcd, rest),
            Some(("consul", rest)) => (Kind::Consul, rest),
            _ => {
                return Err(
                    "a store's URL starts with etcd:// or consul://; add ?tls=true for TLS".into(),
                );
            }
        };
        let (place, query) = rest.split_once('?').unwrap_or((rest, ""));
        if place.contains('@') {
            return Err(
                "a store's URL must not hold credentials; use passwordFile= or tokenFile=".into(),
            );
        }
        let (hosts, prefix) = place.split_once('/').unwrap_or((place, ""));
        let prefix = prefix.trim_end_matches('/');
        let is_segment = |segment: &str| {
            !matches!(segment, "" | "." | "..")
                && segment
                    .chars()
                    .all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
        };
        if !prefix.is_empty() && !prefix.split('/').all(is_segment) {
            return Err(format!(
                "the prefix {prefix:?} must be words of letters, digits and ._- between slashes"
            ));
        }

        let given: Vec<_> = ::url::form_urlencoded::parse(query.as_bytes()).collect();
        let known = |name: &str| kind.options().iter().find(|(known, _)| *known == name);
        if let Some((name, _)) = given
            .iter()
            .find(|(name, value)| known(name).is_none() || value.is_empty())
        {
            let names: Vec<_> = kind.options().iter().map(|(name, _)| *name).collect();
            return Err(format!(
                "the option {name:?} is empty or unknown; there are {}",
                names.join(", ")
            ));
        }
        let option = |name: &str| {
            let typed = given
                .iter()
                .rfind(|(given, _)| given == name)
                .map(|(_, value)| value.to_string());
            typed.or_else(|| variable(known(name)?.1?))
        };
        let file =
            |name: &str| option(name).map(|path| path::absolute(&path).unwrap_or(path.into()));

        let identity = match (file("cert"), file("key")) {
            (Some(cert), Some(key)) => Some((cert, key)),
            (None, None) => None,
            _ => return Err("cert= and key= go together".into()),
        };
        // A variable must not turn off what the URL asks for, or the token would go in plain text.
        let is_typed = |name: &str| given.iter().any(|(given, _)| given == name);
        let tls =
            option("tls").filter(|_| is_typed("tls") || !(is_typed("ca") || is_typed("cert")));
        let uses_tls = match tls.as_deref() {
            Some("true" | "1") => true,
            Some("false" | "0") => false,
            Some(_) => return Err("tls= is true or false".into()),
            None => file("ca").is_some() || identity.is_some(),
        };
        let (secret_file, secret_variable) = match kind {
            Kind::Etcd => ("passwordFile", "ETCDCTL_PASSWORD"),
            Kind::Consul => ("tokenFile", "CONSUL_HTTP_TOKEN"),
        };
        let secret = file(secret_file)
            .map(Secret::File)
            .or_else(|| variable(secret_variable).map(|_| Secret::Variable(secret_variable)));
        let user = option("user");
        if kind == Kind::Etcd
            && (user.is_some() != secret.is_some() || user.iter().any(|user| user.contains(':')))
        {
            return Err(
                "user= is a name alone, and goes with passwordFile= or ETCDCTL_PASSWORD".into(),
            );
        }
        Ok(Self {
            kind,
            endpoints: hosts
                .split(',')
                .map(|host| kind.endpoint(host))
                .collect::<Result<_, _>>()?,
            prefix: prefix.to_owned(),
            tls: uses_tls.then(|| Tls {
                ca: file("ca"),
                identity,
            }),
            user,
            secret,
            datacenter: option("dc"),
        })
    }
}

impl FromStr for StoreUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::parse(text, |name| {
            env::var(name).ok().filter(|value| !value.is_empty())
        })
    }
}

/// Without the options.
impl fmt::Display for StoreUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}://{}/{}",
            self.kind.scheme(),
            self.endpoints.join(","),
            self.prefix
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ports_default_and_an_authority_from_the_environment_turns_tls_on() {
        let variable = |name: &str| (name == "ETCDCTL_CACERT").then(|| "/ca.pem".to_owned());
        let url = StoreUrl::parse("etcd://a,[::1]:80/shop/prod/", variable).unwrap();
        assert_eq!(url.to_string(), "etcd://a:2379,[::1]:80/shop/prod");
        assert_eq!(url.tls.unwrap().ca.unwrap(), Path::new("/ca.pem"));
        assert!(
            StoreUrl::parse("consul://a/shop?dc=eu", variable)
                .unwrap()
                .tls
                .is_none()
        );
    }

    #[test]
    fn a_variable_does_not_turn_off_the_tls_that_the_url_asks_for() {
        let variable = |name: &str| (name == "CONSUL_HTTP_SSL").then(|| "false".to_owned());
        let uses_tls = |query| {
            StoreUrl::parse(&format!("consul://a/b?{query}"), variable)
                .unwrap()
                .tls
                .is_some()
        };
        assert_eq!(
            ["ca=c", "cert=c&key=k", "dc=eu", "ca=c&tls=false"].map(uses_tls),
            [true, true, false, false]
        );
    }

    #[test]
    fn a_bad_url_is_refused_without_showing_a_secret() {
        for (text, reason) in [
            ("https://a/b", "starts with etcd://"),
            ("etcd://me:hunter2@a/b", "credentials"),
            ("consul://a/b?token=hunter2", "tokenFile"),
            ("etcd://a/b?user=me:hunter2&passwordFile=p", "a name alone"),
            ("etcd://a/b?dc=eu", "unknown"),
            ("etcd://a,/b", "HOST:PORT"),
            ("etcd://a:x/b", "HOST:PORT"),
            ("consul://a/b/../c", "prefix"),
            ("consul://a/b?cert=c", "go together"),
        ] {
            let refusal = StoreUrl::parse(text, |_| None).unwrap_err();
            assert!(
                refusal.contains(reason) && !refusal.contains("hunter2"),
                "{text}: {refusal}"
            );
        }
    }
}
