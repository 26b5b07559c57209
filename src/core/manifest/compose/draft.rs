//! A Service that is being converted from a Compose service.
//!
//! It is kept as a list of settings, each of which gets lines of its own in the manifest. When the
//! reader rejects a line, only that line's setting has to be removed.

use std::iter::repeat_n;

use crate::yaml::Output;

const HEADING: &str = "# Converted from a Compose file. To release, change an image.\n";

pub struct Draft {
    pub name: String,
    pub settings: Vec<Setting>,
}

pub struct Setting {
    /// The Compose key that the setting came from, such as `web.ports`.
    pub origin: String,
    pub level: Level,
    pub key: &'static str,
    pub form: Form,
    /// Advice for the user, written at the end of the key's line.
    pub comment: Option<&'static str>,
}

/// Whether a key belongs to the service itself, or to its one version.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Level {
    Service,
    Container,
}

/// What a setting contributes to its key.
pub enum Form {
    /// The key's whole value.
    Whole(Output),
    /// One item of the key's list.
    Item(Output),
    /// One entry of the key's mapping.
    Entry(String, Output),
}

/// The indexes of the draft and of the setting that a line of the manifest came from.
#[derive(Clone, Copy)]
pub struct LineOwner {
    pub draft: usize,
    /// `None` for a line that every service has, such as its `name`.
    pub setting: Option<usize>,
}

impl Draft {
    pub fn has(&self, key: &str) -> bool {
        self.settings.iter().any(|setting| setting.key == key)
    }

    /// The service's YAML document, and for each of its lines the index of the setting behind it.
    fn render(&self) -> (String, Vec<Option<usize>>) {
        let mut document = vec![
            ("kind", Output::scalar("Service")),
            ("name", Output::scalar(&self.name)),
        ];
        // The lines of `kind` and `name`.
        let mut owners = vec![None, None];
        document.extend(self.entries(Level::Service, &mut owners));
        // The lines of `versions` and `main`.
        owners.extend([None, None]);
        let version = Output::map(self.entries(Level::Container, &mut owners));
        document.push(("versions", Output::map([("main", version)])));

        let settings = self.settings.iter();
        let comments: Vec<_> = settings
            .filter_map(|setting| Some((setting.key, setting.comment?)))
            .collect();
        (Output::map(document).to_yaml(&comments), owners)
    }

    /// Gathers the settings of one level under their keys, and appends the owner of each line that
    /// they will take to `owners`. `image` comes first, and the other keys in order of first use.
    fn entries(
        &self,
        level: Level,
        owners: &mut Vec<Option<usize>>,
    ) -> Vec<(&'static str, Output)> {
        let first_use = |key| self.settings.iter().position(|setting| setting.key == key);
        let mut settings: Vec<_> = self.settings.iter().enumerate().collect();
        settings.retain(|(_, setting)| setting.level == level);
        settings.sort_by_key(|(_, setting)| (setting.key != "image", first_use(setting.key)));

        let mut entries = Vec::new();
        for (index, Setting { key, form, .. }) in settings {
            let value = match form {
                Form::Whole(value) => value.clone(),
                Form::Item(item) => Output::List(vec![item.clone()]),
                Form::Entry(name, value) => Output::map([(name.as_str(), value.clone())]),
            };
            let mut lines = Output::map([(*key, value.clone())])
                .to_yaml(&[])
                .lines()
                .count();
            // A setting that joins an earlier list or mapping does not repeat the line of the key.
            let earlier = entries.last_mut().filter(|(earlier, _)| earlier == key);
            match (form, earlier) {
                (Form::Item(item), Some((_, Output::List(items)))) => {
                    items.push(item.clone());
                    lines -= 1;
                }
                (Form::Entry(name, value), Some((_, Output::Map(pairs)))) => {
                    pairs.push((name.clone(), value.clone()));
                    lines -= 1;
                }
                _ => entries.push((*key, value)),
            }
            owners.extend(repeat_n(Some(index), lines));
        }
        entries
    }
}

/// The manifest of all the drafts, and the owner of each of its lines.
pub fn render(drafts: &[Draft]) -> (String, Vec<LineOwner>) {
    let mut manifest = String::new();
    let mut owners = Vec::new();
    for (index, draft) in drafts.iter().enumerate() {
        let owner = |setting| LineOwner {
            draft: index,
            setting,
        };
        manifest += if index == 0 { HEADING } else { "---\n" };
        owners.push(owner(None));
        let (document, settings) = draft.render();
        manifest += &document;
        owners.extend(settings.into_iter().map(owner));
    }
    (manifest, owners)
}
