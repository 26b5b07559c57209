//! Converts one Compose service, key by key.

use super::{
    Note, Project,
    draft::{Draft, Form, Level, Setting},
    stack::{Stack, waits_for_completion},
};
use crate::yaml::{Node, Output, Value};

/// Pairs of a Compose key and the manifest key that takes the same value.
const RENAMED: [(&str, &str); 8] = [
    ("image", "image"),
    ("user", "user"),
    ("working_dir", "workingDir"),
    ("read_only", "readOnly"),
    ("init", "init"),
    ("stop_signal", "stopSignal"),
    ("stop_grace_period", "stopTimeout"),
    ("scale", "replicas"),
];

pub struct Converter<'a> {
    pub draft: Draft,
    pub file: &'a Node<'a>,
    pub stack: &'a Stack<'a>,
    pub project: &'a Project<'a>,
    /// The Compose key that is being converted. Notes and settings are attributed to it.
    pub key: String,
    notes: &'a mut Vec<Note>,
}

pub fn convert<'a>(
    name: &str,
    keys: &'a Node<'a>,
    file: &'a Node<'a>,
    stack: &'a Stack<'a>,
    project: &'a Project<'a>,
    notes: &'a mut Vec<Note>,
) -> Draft {
    let draft = Draft {
        name: name.to_owned(),
        settings: Vec::new(),
    };
    let mut converter = Converter {
        draft,
        file,
        stack,
        project,
        key: String::new(),
        notes,
    };
    for (key, value) in entries(keys) {
        key.clone_into(&mut converter.key);
        converter.convert_key(key, value);
    }
    converter.convert_networking(keys);
    converter.choose_strategy();
    if !converter.draft.has("image") {
        let image = format!(
            "{}-{}:latest",
            converter.project_name(),
            name.to_lowercase()
        );
        "image".clone_into(&mut converter.key);
        converter.note(match keys.get("image") {
            Some(_) => format!("{image} is a placeholder; replace it with the real image"),
            None => format!("none is given, so {image} is a placeholder"),
        });
        converter.set("image", Form::Whole(Output::scalar(&image)));
    }
    converter.draft
}

/// A boolean, in any of YAML's spellings.
pub fn flag(node: Option<&Node>) -> Option<bool> {
    crate::yaml::boolean(node?.text()?)
}

/// The entries of a mapping, without those that have no value and without `x-` extensions.
pub fn entries<'a>(node: &'a Node<'a>) -> impl Iterator<Item = (&'a str, &'a Node<'a>)> {
    let named = node
        .entries()
        .iter()
        .filter_map(|(key, value)| Some((key.text()?, value)));
    named.filter(|(key, value)| !key.starts_with("x-") && !value.is_null() && !value.is_blank())
}

/// The items of a list. A single value counts as a list of one.
pub fn items<'a>(node: &'a Node<'a>) -> &'a [Node<'a>] {
    match &node.value {
        Value::List(items) => items,
        _ => std::slice::from_ref(node),
    }
}

impl<'a> Converter<'a> {
    fn convert_key(&mut self, key: &str, value: &'a Node<'a>) {
        if let Some((_, ours)) = RENAMED.iter().find(|(theirs, _)| *theirs == key) {
            self.copy(ours, value);
            return;
        }
        match key {
            "command" => self.command("command", value),
            "entrypoint" => self.command("entrypoint", value),
            "environment" => self.pairs("env", value),
            "labels" => self.pairs("labels", value),
            "cap_add" => self.words("capAdd", value),
            "cap_drop" => self.words("capDrop", value),
            "cpus" => self.entry("resources", "cpus", value),
            "mem_limit" => self.entry("resources", "memory", value),
            "ulimits" => {
                for (name, limit) in entries(value) {
                    self.entry("ulimits", name, limit);
                }
            }
            "logging" => {
                for (name, part) in entries(value) {
                    self.entry("logging", name, part);
                }
            }
            "deploy" => self.deploy("deploy", value),
            "depends_on" => self.depends_on(value),
            "env_file" => self.env_files(value),
            "volumes" => {
                for volume in items(value) {
                    self.volume(volume);
                }
            }
            "tmpfs" => {
                for tmpfs in items(value) {
                    self.tmpfs(tmpfs);
                }
            }
            "secrets" => {
                for secret in items(value) {
                    self.secret(secret);
                }
            }
            "pull_policy" if value.text() == Some("if_not_present") => {}
            "pull_policy" => self.copy("pull", value),
            "restart" if matches!(value.text(), Some("always" | "unless-stopped")) => {}
            "restart" => self.note("a container that ends is always started again"),
            "build" => self.note("cutover builds nothing; build the image first"),
            "container_name" => {
                self.note("cutover names the containers, since old and new run side by side")
            }
            // These keys depend on each other, so `convert_networking` handles them together.
            "ports" | "expose" | "healthcheck" | "networks" | "network_mode" => {}
            // A service with profiles has been left out already, so this list is empty.
            "profiles" => {}
            _ => self.note("has no counterpart"),
        }
    }

    fn copy(&mut self, ours: &'static str, value: &Node) {
        if let Some(text) = self.text(value) {
            self.set(ours, Form::Whole(Output::scalar(&text)));
        }
    }

    fn command(&mut self, ours: &'static str, value: &'a Node<'a>) {
        if value.text().is_some() {
            self.copy(ours, value);
            return;
        }
        if let Some(words) = items(value)
            .iter()
            .map(|word| self.text(word))
            .collect::<Option<Vec<_>>>()
        {
            self.set(
                ours,
                Form::Whole(Output::List(
                    words.into_iter().map(Output::scalar).collect(),
                )),
            );
        }
    }

    fn words(&mut self, ours: &'static str, value: &'a Node<'a>) {
        for word in items(value) {
            if let Some(word) = self.text(word) {
                self.set(ours, Form::Item(Output::scalar(&word)));
            }
        }
    }

    /// Converts `environment` or `labels`, each of which is a mapping or a list of `NAME=value`.
    fn pairs(&mut self, ours: &'static str, value: &'a Node<'a>) {
        let pair = |item: &'a Node<'a>| {
            let text = item.text()?;
            Some(
                text.split_once('=')
                    .map_or((text, None), |(name, value)| (name, Some(value))),
            )
        };
        let entry = |(name, value): &'a (Node<'a>, Node<'a>)| {
            Some((
                name.text()?,
                value
                    .text()
                    .filter(|_| !value.is_null() && !value.is_blank()),
            ))
        };
        let pairs: Vec<_> = match &value.value {
            Value::Map(entries) => entries.iter().map(entry).collect(),
            _ => items(value).iter().map(pair).collect(),
        };
        let key = self.key.clone();
        for pair in pairs {
            self.key = pair.map_or(key.clone(), |(name, _)| format!("{key}.{name}"));
            match pair {
                None => self.note("left out an item that is not `NAME=value`"),
                Some((name, None)) if ours == "labels" => {
                    self.set(ours, Form::Entry(name.to_owned(), Output::scalar("")))
                }
                Some((_, None)) => self
                    .note("left out: its value would come from the shell; put it in an `envFile`"),
                Some((name, Some(value))) => {
                    if let Some(value) = self.expand(value) {
                        self.set(ours, Form::Entry(name.to_owned(), Output::scalar(&value)));
                    }
                }
            }
        }
    }

    /// Adds the entry `name` to the manifest's mapping `ours`. `value` is a scalar or a mapping of
    /// scalars.
    fn entry(&mut self, ours: &'static str, name: &str, value: &'a Node<'a>) {
        let value = match &value.value {
            Value::Map(_) => {
                let parts = entries(value)
                    .filter_map(|(name, part)| Some((name, Output::scalar(self.text(part)?))));
                Some(Output::map(parts))
            }
            _ => self.text(value).map(Output::scalar),
        };
        if let Some(value) = value {
            self.set(ours, Form::Entry(name.to_owned(), value));
        }
    }

    fn deploy(&mut self, path: &str, value: &'a Node<'a>) {
        path.clone_into(&mut self.key);
        match path.split('.').collect::<Vec<_>>()[1..] {
            [] | ["resources"] | ["resources", "limits"] => {
                for (key, part) in entries(value) {
                    self.deploy(&format!("{path}.{key}"), part);
                }
            }
            ["replicas"] => self.copy("replicas", value),
            ["resources", "limits", limit @ ("cpus" | "memory")] => {
                self.entry("resources", limit, value)
            }
            _ => self.note("has no counterpart"),
        }
    }

    fn depends_on(&mut self, value: &'a Node<'a>) {
        let listed = items(value)
            .iter()
            .filter_map(Node::text)
            .map(|name| (name, false));
        let detailed = value
            .entries()
            .iter()
            .filter_map(|(name, how)| Some((name.text()?, waits_for_completion(how))));
        for (name, is_job) in listed.chain(detailed) {
            if is_job {
                self.note(format!(
                    "left out {name}; make its command this service's `hooks.preStart`"
                ));
            } else {
                self.set_at(
                    Level::Service,
                    "dependsOn",
                    Form::Item(Output::scalar(name)),
                );
            }
        }
    }

    /// A scalar's text with its variables expanded. If there is no such text, this adds a note that
    /// says why.
    pub fn text(&mut self, node: &Node) -> Option<String> {
        if node.text().is_none() {
            self.note("left out: a single value was expected");
        }
        self.expand(node.text()?)
    }

    /// Expands the variables in `text`. Compose takes their values from the shell, and a manifest
    /// has nothing like that. Only defaults such as `${TAG:-1}` are used, so that no secret is
    /// copied from the environment into the manifest.
    fn expand(&mut self, text: &str) -> Option<String> {
        let is_name = |c: char| c.is_ascii_alphanumeric() || c == '_';
        let mut expanded = String::new();
        let mut rest = text;
        while let Some((before, after)) = rest.split_once('$') {
            expanded.push_str(before);
            if !after.starts_with(|c: char| c == '{' || c == '_' || c.is_ascii_alphabetic()) {
                expanded.push('$');
                rest = after.strip_prefix('$').unwrap_or(after);
                continue;
            }
            let braced = after
                .strip_prefix('{')
                .and_then(|inner| inner.split_once('}'));
            let with_default = braced.and_then(|(inner, after)| {
                let (name, operator) = inner.split_at(inner.find(|c| !is_name(c))?);
                let default = operator.strip_prefix(":-").or(operator.strip_prefix('-'))?;
                (!default.contains('$')).then_some((name, default, after))
            });
            let Some((name, default, after)) = with_default else {
                self.note("left out: it needs a variable; convert the output of `docker compose config` to fill it in");
                return None;
            };
            let warning = if self.project.variables.contains_key(name) {
                ", which `.env` overrides; convert the output of `docker compose config` to use that"
            } else {
                ""
            };
            self.note(format!("took the default of ${name}{warning}"));
            expanded.push_str(default);
            rest = after;
        }
        Some(expanded + rest)
    }

    pub fn project_name(&self) -> String {
        let name = self
            .project
            .explicit_name(self.file)
            .unwrap_or(self.project.folder_name)
            .to_lowercase();
        let name = name.replace(
            |c: char| !c.is_ascii_alphanumeric() && !"_-".contains(c),
            "",
        );
        Some(name.trim_start_matches(['_', '-']))
            .filter(|name| !name.is_empty())
            .unwrap_or("default")
            .to_owned()
    }

    /// The name that Compose gave one of the file's `volumes` or `networks` in Docker. The manifest
    /// uses that name, so that the existing volume or network is kept.
    pub fn docker_name(&mut self, section: &str, name: &str) -> String {
        let declared = self.file.get(section).and_then(|section| section.get(name));
        for (key, _) in declared
            .into_iter()
            .flat_map(entries)
            .filter(|(key, _)| !["name", "external"].contains(key))
        {
            self.note(format!(
                "`{key}` of {name} has no counterpart, and applies only if that already exists in Docker"
            ));
        }
        let external = declared.and_then(|declared| declared.get("external"));
        let own_name =
            declared.and_then(|declared| declared.get("name").or_else(|| external?.get("name")));
        match own_name.and_then(|own_name| self.text(own_name)) {
            Some(own_name) => own_name,
            None if flag(external) == Some(true) => name.to_owned(),
            None => format!("{}_{name}", self.project_name()),
        }
    }

    pub fn set(&mut self, key: &'static str, form: Form) {
        self.set_at(Level::Container, key, form);
    }

    pub fn set_at(&mut self, level: Level, key: &'static str, form: Form) {
        self.draft.settings.push(Setting {
            origin: format!("{}.{}", self.draft.name, self.key),
            level,
            key,
            form,
            comment: None,
        });
    }

    /// Sets a key of the service to a value that is a guess, with a comment that explains it.
    pub fn set_with_comment(&mut self, key: &'static str, value: &str, comment: &'static str) {
        self.set_at(Level::Service, key, Form::Whole(Output::scalar(value)));
        if let Some(setting) = self.draft.settings.last_mut() {
            setting.comment = Some(comment);
        }
    }

    pub fn note(&mut self, message: impl Into<String>) {
        self.notes.push(Note {
            key: format!("{}.{}", self.draft.name, self.key),
            message: message.into(),
        });
    }
}
