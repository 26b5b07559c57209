//! What a fleet needs to know of manifests, whatever their kinds: which hosts they concern, and
//! whether they differ. It is meant for text that has been accepted, and reports nothing.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use super::{
    HostFacts, Labels,
    host::{Fact, Fitter, own_keys, selector, substitute},
};
use crate::{
    base::digest,
    yaml::{self, Node, Notes},
};

/// The text of each file, by its name.
pub type Texts = BTreeMap<String, String>;

/// The manifests as they are written, for no host in particular.
#[derive(Debug, Default)]
pub struct Outline {
    /// The digests of the documents that have each name.
    pub objects: BTreeMap<String, BTreeSet<String>>,
    selectors: BTreeSet<Labels>,
    facts: BTreeSet<Fact>,
}

/// The manifests as one host reads them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct View {
    /// Of each document that applies. Comments, layout and the order of keys make no difference.
    pub digests: BTreeSet<String>,
    /// The values of `nodes` that the host matches.
    pub role: BTreeSet<Labels>,
    /// It sends requests on to other hosts.
    pub is_ingress: bool,
    /// By service and version: a digest of its container and hooks, the same on every host.
    pub recipes: BTreeMap<(String, String), String>,
}

impl Outline {
    pub fn of(texts: &Texts) -> Self {
        let mut outline = Self::default();
        each_document(texts, |document, notes| {
            let name = document
                .get("name")
                .and_then(Node::text)
                .unwrap_or_default();
            outline
                .objects
                .entry(name.to_owned())
                .or_default()
                .insert(fingerprint([Some(document)]));
            outline
                .selectors
                .extend(Some(selector(document, notes)).filter(|labels| !labels.is_empty()));
            own_keys(document).rewrite(&mut |text, _| {
                substitute(text, |fact| {
                    outline.facts.insert(fact.clone());
                    String::new()
                })
            });
        });
        outline
    }

    /// Hosts that between them read every document.
    pub fn samples(&self) -> Vec<HostFacts> {
        let samples: Vec<_> = self
            .selectors
            .iter()
            .cloned()
            .map(HostFacts::sample)
            .collect();
        if samples.is_empty() {
            vec![HostFacts::default()]
        } else {
            samples
        }
    }

    /// Hosts for which this is equal read the same.
    pub fn host_key(&self, host: &HostFacts) -> (Vec<bool>, Vec<Option<String>>) {
        let matches = self.selectors.iter().map(|selector| host.matches(selector));
        (
            matches.collect(),
            self.facts
                .iter()
                .map(|fact| host.get(fact).map(str::to_owned))
                .collect(),
        )
    }
}

impl View {
    pub fn of(texts: &Texts, host: &HostFacts) -> Self {
        let (mut view, mut fitter) = (Self::default(), Fitter::new(host));
        each_document(texts, |document, notes| {
            let Some(fitted) = fitter.fit(document, notes) else {
                return;
            };
            view.digests.insert(fingerprint([Some(&fitted)]));
            view.role
                .extend(Some(selector(document, notes)).filter(|labels| !labels.is_empty()));
            view.is_ingress |= versions(&fitted).any(|(_, version)| is_elsewhere(version));
            let service = fitted.get("name").and_then(Node::text).unwrap_or_default();
            for (name, version) in versions(document) {
                let recipe = fingerprint([
                    document.get("hooks"),
                    document.get("container"),
                    Some(version),
                ]);
                view.recipes
                    .insert((service.to_owned(), name.to_owned()), recipe);
            }
        });
        view
    }
}

fn each_document(texts: &Texts, mut each: impl FnMut(&Node, &mut Notes)) {
    for text in texts.values() {
        yaml::parse(text, &mut Notes::default(), &mut each);
    }
}

fn versions<'n, 'a>(document: &'n Node<'a>) -> impl Iterator<Item = (&'n str, &'n Node<'a>)> {
    let entries = document
        .get("versions")
        .map(Node::entries)
        .unwrap_or_default();
    entries
        .iter()
        .filter_map(|(name, version)| Some((name.text()?, version)))
}

fn is_elsewhere(version: &Node) -> bool {
    let is_remote = |endpoint: &str| {
        let host = endpoint
            .rsplit_once(':')
            .map_or(endpoint, |(host, _)| host)
            .trim_matches(['[', ']']);
        !(endpoint.starts_with("unix:")
            || host == "localhost"
            || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback()))
    };
    let endpoints = version
        .get("endpoints")
        .into_iter()
        .flat_map(|one| one.items().iter().chain([one]));
    version.get("discover").is_some() || endpoints.filter_map(Node::text).any(is_remote)
}

fn fingerprint<const N: usize>(nodes: [Option<&Node>; N]) -> String {
    fn spell(node: &Node) -> String {
        let mut entries: Vec<_> = node
            .entries()
            .iter()
            .map(|(key, value)| spell(key) + ":" + &spell(value))
            .collect();
        entries.sort();
        entries.extend(node.items().iter().map(spell));
        node.text().map_or_else(
            || format!("[{}]", entries.join(",")),
            |text| format!("{}'{text}", text.len()),
        )
    }
    digest(
        nodes
            .map(|node| node.map(spell).unwrap_or_default())
            .join("\n"),
        32,
    )
}
