//! Converts the keys that say how a Compose service is reached: its ports, health check and
//! networks.

use std::collections::BTreeSet;

use super::{
    draft::{Form, Level},
    service::{Converter, entries, items},
    stack::{is_marked, networks},
};
use crate::yaml::{Node, Output};

/// The ports that are assumed to speak HTTP. Any other gets `protocol: tcp`, which works for every
/// protocol.
const HTTP_PORTS: [u16; 7] = [80, 3000, 4000, 5000, 8000, 8080, 8888];

#[derive(Clone)]
struct Port {
    /// The address on which the port is published, if it is published.
    listen: Option<String>,
    target: u16,
}

impl<'a> Converter<'a> {
    /// Chooses the service's one port, and from it the protocol and the health check. Then chooses
    /// its network.
    pub fn convert_networking(&mut self, keys: &'a Node<'a>) {
        let mut ports = self.ports(keys);
        // Docker publishes no ports in these modes. On the host's network, Envoy would also compete
        // with the application for its port.
        let has_address = !matches!(
            keys.get("network_mode").and_then(Node::text),
            Some("host" | "none")
        );
        if !has_address && !ports.is_empty() {
            ports.clear();
            self.note("left out: they have no effect with this `network_mode`");
        }
        let probe = keys
            .get("healthcheck")
            .and_then(|check| probed_url(check.get("test")?))
            .filter(|_| has_address);
        let probe = probe.filter(|(port, _)| {
            ports.is_empty() || ports.iter().any(|other| other.target == *port)
        });
        let published = || ports.iter().filter(|port| port.listen.is_some());
        let chosen = (published().find(|port| {
            probe
                .as_ref()
                .is_some_and(|(probed, _)| *probed == port.target)
        }))
        .or(published().next().or(ports.first()))
        .cloned()
        .or(probe.as_ref().map(|(port, _)| Port {
            listen: None,
            target: *port,
        }));
        let path =
            probe.filter(|(port, _)| chosen.as_ref().is_some_and(|chosen| chosen.target == *port));

        "ports".clone_into(&mut self.key);
        let listen = chosen.as_ref().and_then(|chosen| chosen.listen.as_ref());
        for other in published()
            .filter_map(|port| port.listen.as_ref())
            .filter(|other| Some(*other) != listen)
        {
            self.note(format!("left out {other}: a service listens on one port"));
        }
        match &chosen {
            None => self.set_with_comment("protocol", "none", "Envoy sends it nothing."),
            Some(port) if path.is_some() || HTTP_PORTS.contains(&port.target) => {}
            Some(_) => self.set_with_comment(
                "protocol",
                "tcp",
                "If it speaks HTTP, delete this line to have rollouts analysed.",
            ),
        }
        if let Some(listen) = listen {
            self.set_at(
                Level::Service,
                "listen",
                Form::Whole(Output::scalar(listen)),
            );
        }
        if let Some(port) = &chosen {
            self.set("port", Form::Whole(Output::scalar(port.target.to_string())));
        }
        if let Some(check) = keys.get("healthcheck") {
            self.health(check, path.map(|(_, path)| path));
        }
        self.network(keys);
    }

    fn ports(&mut self, keys: &'a Node<'a>) -> Vec<Port> {
        let mut ports = Vec::new();
        for (key, list) in entries(keys).filter(|(key, _)| ["ports", "expose"].contains(key)) {
            key.clone_into(&mut self.key);
            for item in items(list) {
                let Some(text) = self.short_port(item) else {
                    continue;
                };
                let tcp = text.strip_suffix("/tcp").unwrap_or(&text);
                let (listen, target) = tcp.rsplit_once(':').unwrap_or(("", tcp));
                let listen =
                    (!listen.is_empty() && !listen.ends_with(':')).then(|| listen.to_owned());
                let Ok(target) = target.parse() else {
                    self.note(format!(
                        "left out {text}: only a single TCP port can be used"
                    ));
                    continue;
                };
                if key == "ports" && listen.is_none() {
                    self.note(format!(
                        "{target} is not published on a random port; choose one with `listen`"
                    ));
                }
                ports.push(Port { listen, target });
            }
        }
        ports
    }

    /// A port in Compose's short syntax, `[[address:]published:]target[/protocol]`.
    fn short_port(&mut self, port: &'a Node<'a>) -> Option<String> {
        let Some(target) = port.get("target") else {
            return self.text(port);
        };
        let mut part = |key| {
            port.get(key)
                .map_or(Some(String::new()), |part| self.text(part))
        };
        let address = part("host_ip")?;
        let published = part("published")?;
        let protocol = part("protocol")?;
        let address = match address {
            _ if address.is_empty() => address,
            _ if address.contains(':') => format!("[{address}]:"),
            _ => format!("{address}:"),
        };
        let protocol = if protocol.is_empty() {
            "tcp"
        } else {
            &protocol
        };
        Some(format!(
            "{address}{published}:{}/{protocol}",
            self.text(target)?
        ))
    }

    fn health(&mut self, check: &'a Node<'a>, path: Option<String>) {
        "healthcheck".clone_into(&mut self.key);
        let Some(path) = path else {
            self.note("cutover runs no command as a check; it probes the port, or `health.path`");
            return;
        };
        self.set_at(
            Level::Service,
            "health",
            Form::Entry("path".to_owned(), Output::scalar(&path)),
        );
        if entries(check).any(|(key, _)| key != "test") {
            self.note("its timings are left out: cutover probes each second, and allows a minute to start");
        }
    }

    fn network(&mut self, keys: &'a Node<'a>) {
        if let Some(mode) = keys.get("network_mode") {
            "network_mode".clone_into(&mut self.key);
            match mode.text() {
                Some("bridge") => {}
                Some(mode @ ("host" | "none")) => {
                    self.set("network", Form::Whole(Output::scalar(mode)))
                }
                _ => self.note("only `host`, `none` and `bridge` can be used"),
            }
            return;
        }
        "networks".clone_into(&mut self.key);
        let file = self.file;
        let stack = self.stack;
        let networks = networks(keys);
        // Prefer a network that is not external, because the other services are on the project's
        // own networks.
        let chosen = networks
            .iter()
            .map(|(name, _)| *name)
            .min_by_key(|name| is_marked(file, name, "external"));
        let name = stack.network(chosen.unwrap_or("default"));
        let (joined, others): (Vec<_>, Vec<_>) = networks
            .into_iter()
            .partition(|(other, _)| stack.network(other) == name);
        for (other, _) in others {
            self.note(format!("left out {other}: a container joins one network"));
        }

        let name = self.docker_name("networks", name);
        self.set("network", Form::Whole(Output::scalar(&name)));
        self.set("aliases", Form::Item(Output::scalar(&self.draft.name)));
        let mut known = BTreeSet::new();
        for (key, value) in joined
            .into_iter()
            .filter_map(|(_, how)| how)
            .flat_map(entries)
        {
            match key {
                "aliases" => {
                    for alias in items(value).iter().filter_map(Node::text) {
                        if known.insert(alias) {
                            self.set("aliases", Form::Item(Output::scalar(alias)));
                        }
                    }
                }
                _ => self.note(format!("`{key}` has no counterpart")),
            }
        }
    }
}

/// The port and path that a health check such as `curl -f http://localhost:3000/up` requests.
fn probed_url<'a>(test: &'a Node<'a>) -> Option<(u16, String)> {
    let words = items(test)
        .iter()
        .filter_map(Node::text)
        .flat_map(|text| text.split([' ', '"', '\'', ';', '|']));
    let words: Vec<_> = words.filter(|word| !word.contains('$')).collect();
    // curl and wget accept a URL without a scheme, and assume HTTP.
    let is_fetch = words
        .iter()
        .any(|word| word.ends_with("curl") || word.ends_with("wget"));
    let mut urls = words.iter().filter_map(|word| {
        let is_bare = is_fetch && (word.starts_with("localhost") || word.starts_with("127.0.0.1"));
        url::Url::parse(&format!("{}{word}", if is_bare { "http://" } else { "" })).ok()
    });
    let url = urls.find(|url| {
        url.scheme() == "http"
            && matches!(
                url.host_str(),
                Some("localhost" | "127.0.0.1" | "0.0.0.0" | "[::1]")
            )
    })?;
    Some((
        url.port_or_known_default()?,
        url[url::Position::BeforePath..url::Position::AfterQuery].to_owned(),
    ))
}
