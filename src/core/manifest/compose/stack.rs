//! Decides what depends on the Compose file as a whole: which services keep running, and which
//! networks must be merged.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    Note,
    service::{entries, items},
};
use crate::yaml::Node;

pub struct Stack<'a> {
    /// The services that `docker compose up` keeps running.
    pub services: Vec<(&'a str, &'a Node<'a>)>,
    /// Maps each network that has been merged to the network that replaces it.
    merged: BTreeMap<&'a str, &'a str>,
}

impl<'a> Stack<'a> {
    pub fn of(file: &'a Node<'a>, notes: &mut Vec<Note>) -> Self {
        let all = file.get("services").map_or(&[][..], Node::entries);
        let awaited = all
            .iter()
            .filter_map(|(_, keys)| keys.get("depends_on"))
            .flat_map(entries);
        let jobs: BTreeSet<_> = awaited
            .filter(|(_, how)| waits_for_completion(how))
            .map(|(name, _)| name)
            .collect();
        let mut services = Vec::new();
        for (name, keys) in all
            .iter()
            .map(|(name, keys)| (name.text().unwrap_or_default(), keys))
        {
            match why_not_running(keys, jobs.contains(name)) {
                Some(why) => notes.push(Note {
                    key: name.to_owned(),
                    message: format!("left out: {why}"),
                }),
                None => services.push((name, keys)),
            }
        }
        let merged = merge_networks(file, &services);
        notes.extend(merged.iter().map(|(name, into)| Note {
            key: format!("networks.{name}"),
            message: format!(
                "merged into {into}, as a container joins one network; the containers on both can now reach each other"
            ),
        }));
        Self { services, merged }
    }

    /// The network to use in place of `name`, after merging.
    pub fn network(&self, name: &'a str) -> &'a str {
        self.merged.get(name).copied().unwrap_or(name)
    }
}

/// Whether an entry of `depends_on` waits for its service to run to completion.
pub fn waits_for_completion(how: &Node) -> bool {
    how.get("condition").and_then(Node::text) == Some("service_completed_successfully")
}

/// The reason why Compose would not keep a service running, if there is one. Such a service is left
/// out, because cutover would start it, and restart it whenever it exited.
fn why_not_running<'a>(keys: &'a Node<'a>, is_job: bool) -> Option<&'static str> {
    let replicas = keys
        .get("deploy")
        .and_then(|deploy| deploy.get("replicas"))
        .or(keys.get("scale"));
    if entries(keys).any(|(key, profiles)| key == "profiles" && !items(profiles).is_empty()) {
        Some("it runs only with a profile; to carry it over, take out its `profiles`")
    } else if is_job {
        Some("it runs once, and would be run over and over")
    } else {
        (replicas.and_then(Node::text) == Some("0")).then_some("it is scaled to 0")
    }
}

/// The networks that a service lists, each with its settings.
pub fn networks<'a>(keys: &'a Node<'a>) -> Vec<(&'a str, Option<&'a Node<'a>>)> {
    let Some(networks) = keys.get("networks") else {
        return Vec::new();
    };
    let listed = items(networks)
        .iter()
        .filter_map(|name| Some((name.text()?, None)));
    let detailed = networks
        .entries()
        .iter()
        .filter_map(|(name, how)| Some((name.text()?, Some(how))));
    listed
        .chain(detailed)
        .filter(|(name, _)| !name.is_empty())
        .collect()
}

/// Whether the file gives a network a flag such as `external`.
pub fn is_marked(file: &Node, network: &str, key: &str) -> bool {
    let value = file
        .get("networks")
        .and_then(|networks| networks.get(network)?.get(key));
    value.is_some() && super::service::flag(value) != Some(false)
}

/// Merges the networks that share a service. A container joins only one network, but must still
/// reach the services on all of its former ones. An external network is never merged, because
/// unrelated containers are on it.
fn merge_networks<'a>(
    file: &Node,
    services: &[(&'a str, &'a Node<'a>)],
) -> BTreeMap<&'a str, &'a str> {
    let mut groups = Vec::<BTreeSet<&'a str>>::new();
    for &(_, keys) in services {
        let names = networks(keys).into_iter().map(|(name, _)| name);
        let own: BTreeSet<_> = names
            .filter(|name| !is_marked(file, name, "external"))
            .collect();
        if own.len() > 1 {
            let touched: Vec<_> = groups
                .extract_if(.., |group| !group.is_disjoint(&own))
                .flatten()
                .collect();
            groups.push(own.into_iter().chain(touched).collect());
        }
    }
    let mut merged = BTreeMap::new();
    for group in groups {
        // Prefer a network that is not `internal`, which would cut the other services off from the
        // internet.
        if let Some(&into) = group
            .iter()
            .min_by_key(|name| is_marked(file, name, "internal"))
        {
            merged.extend(
                group
                    .into_iter()
                    .filter(|name| *name != into)
                    .map(|name| (name, into)),
            );
        }
    }
    merged
}
