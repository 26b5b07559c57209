//! Turns the intermediate form into Envoy's files.
//!
//! Each `*_view` lays one file out for its template. A template sees plain values, all of which
//! are written as JSON, and an undefined name is an error.

mod bootstrap_view;
mod clusters_view;
mod listeners_view;
mod pipelines_view;
mod routes_view;
mod scripts;
mod secret_view;

use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use minijinja::{
    AutoEscape, Environment, UndefinedBehavior, Value, syntax::SyntaxConfig, value::Serde,
};
use parking_lot::Mutex;
use serde::Serialize;

use self::{pipelines_view::Secrets, routes_view::VirtualHost};
use crate::{
    state::layout::Layout,
    xds::{File, Published, RoutesFile, TableId},
};

pub const BOOTSTRAP: &str = "bootstrap.json.j2";
const CLUSTERS: &str = "clusters.json.j2";
const LISTENERS: &str = "listeners.json.j2";
const PIPELINES: &str = "pipelines.json.j2";
const ROUTES: &str = "routes.json.j2";
const VIRTUAL_HOST: &str = "virtual_host.json.j2";
const SECRET: &str = "secret.json.j2";

const ACME_CLUSTER: &str = "acme";
/// The methods that may be sent again once an instance could have seen them. The commonest is first.
const IDEMPOTENT: [&str; 5] = ["GET", "HEAD", "OPTIONS", "PUT", "DELETE"];

pub const EMBEDDED: [(&str, &str); 7] = [
    (
        BOOTSTRAP,
        include_str!("../../../templates/bootstrap.json.j2"),
    ),
    (
        CLUSTERS,
        include_str!("../../../templates/clusters.json.j2"),
    ),
    (
        LISTENERS,
        include_str!("../../../templates/listeners.json.j2"),
    ),
    (
        PIPELINES,
        include_str!("../../../templates/pipelines.json.j2"),
    ),
    (ROUTES, include_str!("../../../templates/routes.json.j2")),
    (SECRET, include_str!("../../../templates/secret.json.j2")),
    (
        VIRTUAL_HOST,
        include_str!("../../../templates/virtual_host.json.j2"),
    ),
];

/// Replacements for embedded templates, by name.
pub type Overrides = BTreeMap<&'static str, String>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot render the template {name}")]
    Template {
        name: &'static str,
        source: minijinja::Error,
    },
    #[error("the template {name} does not give JSON")]
    NotJson {
        name: &'static str,
        source: serde_json::Error,
    },
}

pub struct Renderer {
    environment: Environment<'static>,
    overrides: Overrides,
    layout: Layout,
    /// As each table was last rendered. A release changes only one of them.
    virtual_hosts: Mutex<BTreeMap<TableId, HostTexts>>,
}

/// By the virtual host's name.
type HostTexts = HashMap<String, (VirtualHost, String)>;

impl Renderer {
    pub fn new(layout: Layout, overrides: Overrides) -> Result<Self, Error> {
        let mut environment = Environment::new();
        environment.set_undefined_behavior(UndefinedBehavior::Strict);
        environment.set_auto_escape_callback(|_| AutoEscape::Json);
        // Envoy reads `%NAME%` in a header's value as a variable.
        environment.add_filter("literal", |text: &str| text.replace('%', "%%"));
        if let Ok(syntax) = SyntaxConfig::builder().keep_trailing_newline(true).build() {
            environment.set_syntax(syntax);
        }
        for (name, embedded) in EMBEDDED {
            let text = overrides.get(name).map_or(embedded, String::as_str);
            environment
                .add_template_owned(name, text.to_owned())
                .map_err(|source| Error::Template { name, source })?;
        }
        Ok(Self {
            environment,
            overrides,
            layout,
            virtual_hosts: Mutex::default(),
        })
    }

    pub fn overrides(&self) -> &Overrides {
        &self.overrides
    }

    pub fn bootstrap(&self) -> Result<String, Error> {
        self.fill(BOOTSTRAP, bootstrap_view::of(&self.layout))
    }

    pub fn file(&self, file: &File) -> Result<String, Error> {
        match file {
            File::Clusters(file) => self.fill(CLUSTERS, clusters_view::of(file)),
            File::Secret(id, file) => {
                secret_view::of(*id, file).map_or(Ok(String::new()), |view| self.fill(SECRET, view))
            }
            File::Pipelines(file) => {
                self.fill(PIPELINES, pipelines_view::of(file, Secrets::Written))
            }
            File::Routes(table, file) => self.fill(
                ROUTES,
                routes_view::of(*table, file, self.virtual_hosts(*table, file)?),
            ),
            File::Listeners(file) => self.fill(LISTENERS, listeners_view::of(file, &self.layout)),
        }
    }

    /// A file for a person to read, with whatever may be a secret left out.
    pub fn shown(&self, file: &File) -> Result<String, Error> {
        match file {
            File::Secret(..) => Ok(String::new()),
            File::Pipelines(file) => {
                self.fill(PIPELINES, pipelines_view::of(file, Secrets::Hidden))
            }
            File::Clusters(_) | File::Routes(..) | File::Listeners(_) => self.file(file),
        }
    }

    /// The bootstrap and every file but those of keys, by name, as they are [shown](Self::shown).
    pub fn all(&self, published: &Published) -> Result<Vec<(String, String)>, Error> {
        let files = published
            .files()
            .filter(|file| !matches!(file, File::Secret(..)));
        let files = files.map(|file| Ok((file.id().to_string(), self.shown(&file)?)));
        [self
            .bootstrap()
            .map(|text| ("bootstrap.json".to_owned(), text))]
        .into_iter()
        .chain(files)
        .collect()
    }

    fn virtual_hosts(&self, table: TableId, file: &RoutesFile) -> Result<String, Error> {
        let mut tables = self.virtual_hosts.lock();
        let texts = tables.entry(table).or_default();
        let mut earlier = std::mem::replace(texts, HashMap::with_capacity(texts.len()));
        let mut joined = String::new();
        for host in routes_view::hosts(table, file) {
            let (name, text) = match earlier.remove_entry(host.name()) {
                Some((name, (old, text))) if old == host => (name, text),
                _ => (
                    host.name().to_owned(),
                    self.fill(VIRTUAL_HOST, host.view(table))?,
                ),
            };
            joined.extend([if joined.is_empty() { "" } else { "," }, text.trim_end()]);
            texts.insert(name, (host, text));
        }
        Ok(joined)
    }

    fn fill(&self, name: &'static str, view: impl Serialize) -> Result<String, Error> {
        let text = self
            .environment
            .get_template(name)
            .and_then(|template| template.render(Value::from(Serde(view))))
            .map_err(|source| Error::Template { name, source })?;
        if self.overrides.contains_key(name) {
            serde_json::from_str::<serde::de::IgnoredAny>(&text)
                .map_err(|source| Error::NotJson { name, source })?;
        }
        Ok(text)
    }
}

/// A duration in protobuf's JSON form.
fn seconds(duration: Duration) -> String {
    match duration.subsec_millis() {
        0 => format!("{}s", duration.as_secs()),
        millis => format!("{}.{millis:03}s", duration.as_secs()),
    }
}

fn relay_cluster(table: TableId) -> String {
    format!("relay-{}", table.0)
}

#[derive(Clone, PartialEq, Serialize)]
struct Peers {
    ip: String,
    length: u8,
}

/// A listener on `[::]` sees an IPv4 peer in its mapped form.
fn peers(range: &ipnet::IpNet) -> Vec<Peers> {
    let mut peers = vec![Peers {
        ip: range.network().to_string(),
        length: range.prefix_len(),
    }];
    if let ipnet::IpNet::V4(range) = range {
        peers.push(Peers {
            ip: range.network().to_ipv6_mapped().to_string(),
            length: range.prefix_len() + 96,
        });
    }
    peers
}
