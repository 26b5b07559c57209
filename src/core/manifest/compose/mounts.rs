//! Converts the keys of a Compose service that use the host's files: env files, volumes and
//! secrets.

use super::{
    draft::Form,
    service::{Converter, entries, flag, items},
};
use crate::{
    manifest::container::normalise,
    yaml::{Node, Output},
};

impl<'a> Converter<'a> {
    pub fn env_files(&mut self, value: &'a Node<'a>) {
        for item in items(value) {
            let Some(path) = self.text(item.get("path").unwrap_or(item)) else {
                continue;
            };
            if flag(item.get("required")) == Some(false) && !(self.project.has_file)(&path) {
                self.note(format!(
                    "left out {path}: it does not exist, and an `envFile` must"
                ));
            } else {
                self.set("envFile", Form::Item(Output::scalar(self.path(&path))));
            }
        }
    }

    pub fn volume(&mut self, volume: &'a Node<'a>) {
        let Some(short) = self.short_form(volume) else {
            return;
        };
        let mut parts = short.splitn(3, ':');
        let (source, Some(target)) = (parts.next().unwrap_or_default(), parts.next()) else {
            self.note(format!(
                "left out {short}: give it a name, or use `tmpfs:{short}`"
            ));
            return;
        };
        let options: Vec<_> = parts
            .next()
            .into_iter()
            .flat_map(|options| options.split(','))
            .collect();
        for option in options
            .iter()
            .filter(|option| !["ro", "rw"].contains(option))
        {
            self.note(format!(
                "the option `{option}` of {target} has no counterpart"
            ));
        }
        let source = match source {
            "" => "tmpfs".to_owned(),
            _ if source.starts_with(['/', '.', '~']) => self.path(source),
            _ => self.docker_name("volumes", source),
        };
        let mode = if options.contains(&"ro") { ":ro" } else { "" };
        self.set(
            "volumes",
            Form::Item(Output::scalar(format!("{source}:{target}{mode}"))),
        );
    }

    /// A volume in Compose's short syntax, `source:target[:options]`. A tmpfs has an empty source.
    fn short_form(&mut self, volume: &'a Node<'a>) -> Option<String> {
        let Some(target) = volume.get("target") else {
            return self.text(volume);
        };
        let target = self.text(target)?;
        let known = ["type", "source", "target", "read_only"];
        let mut options: Vec<_> = entries(volume)
            .map(|(key, _)| key)
            .filter(|key| !known.contains(key))
            .collect();
        options.push(if flag(volume.get("read_only")) == Some(true) {
            "ro"
        } else {
            "rw"
        });
        let source = match (
            volume.get("type").and_then(Node::text),
            volume.get("source"),
        ) {
            (Some("tmpfs"), _) => String::new(),
            (_, None) => return Some(target),
            (Some("bind"), Some(source)) => self.text(source).map(|path| {
                if path.starts_with(['/', '.', '~']) {
                    path
                } else {
                    format!("./{path}")
                }
            })?,
            (_, Some(source)) => self.text(source)?,
        };
        Some(format!("{source}:{target}:{}", options.join(",")))
    }

    pub fn tmpfs(&mut self, tmpfs: &Node) {
        let Some(text) = self.text(tmpfs) else { return };
        let (target, options) = text.split_once(':').unwrap_or((&text, ""));
        if !options.is_empty() {
            self.note(format!("the options of {target} have no counterpart"));
        }
        self.set(
            "volumes",
            Form::Item(Output::scalar(format!("tmpfs:{target}"))),
        );
    }

    pub fn secret(&mut self, secret: &'a Node<'a>) {
        let Some(source) = self.text(secret.get("source").unwrap_or(secret)) else {
            return;
        };
        for (key, _) in entries(secret).filter(|(key, _)| !["source", "target"].contains(key)) {
            self.note(format!("`{key}` of {source} has no counterpart"));
        }
        let Some(file) = self
            .file
            .get("secrets")
            .and_then(|secrets| secrets.get(&source)?.get("file"))
        else {
            self.note(format!(
                "left out {source}: only a secret in a `file` can be used"
            ));
            return;
        };
        let target = secret.get("target").and_then(Node::text).unwrap_or(&source);
        if let Some(file) = self.text(file) {
            let name = target.strip_prefix("/run/secrets/").unwrap_or(target);
            self.set(
                "secrets",
                Form::Entry(name.to_owned(), Output::scalar(self.path(&file))),
            );
        }
    }

    /// Sets `strategy` if the service has a writable volume. Compose never runs the old and the new
    /// container at once, and an application that writes to a volume may rely on that.
    pub fn choose_strategy(&mut self) {
        let values = |key| {
            self.draft
                .settings
                .iter()
                .filter(move |setting| setting.key == key)
                .filter_map(|setting| match &setting.form {
                    Form::Whole(Output::Scalar(text)) | Form::Item(Output::Scalar(text)) => {
                        Some(text)
                    }
                    _ => None,
                })
        };
        if values("volumes").any(|volume| !volume.starts_with("tmpfs:") && !volume.ends_with(":ro"))
        {
            let (strategy, comment) = if values("replicas").any(|replicas| replicas != "1") {
                ("surge", "The replicas share a volume already.")
            } else {
                (
                    "recreate",
                    "With `surge` a release has no gap, but old and new share the volumes.",
                )
            };
            "volumes".clone_into(&mut self.key);
            self.set_with_comment("strategy", strategy, comment);
        }
    }

    fn path(&self, path: &str) -> String {
        match self.project.base {
            Some(base) if !path.starts_with('~') => {
                normalise(&base.join(path)).to_string_lossy().into_owned()
            }
            _ => path.to_owned(),
        }
    }
}
