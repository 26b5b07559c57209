//! A service being written, one value to a line, so that a refused line can be taken out alone.

use crate::yaml::text::is_unprintable;

const HEADING: &str = "# Converted from a Compose file. To release, change an image.";

pub struct Draft {
    pub name: String,
    pub settings: Vec<Setting>,
}

pub struct Setting {
    /// The Compose key that it came from, as in `web.ports`.
    pub origin: String,
    pub level: Level,
    pub key: &'static str,
    pub form: Form,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Service,
    Container,
}

/// Each holds YAML.
pub enum Form {
    Whole(String),
    Item(String),
    Entry(String, String),
}

/// What a line belongs to.
#[derive(Clone, Copy)]
pub struct Place {
    pub draft: usize,
    pub setting: Option<usize>,
}

impl Draft {
    pub fn has(&self, key: &str) -> bool {
        self.settings.iter().any(|setting| setting.key == key)
    }
}

/// The manifest, and the place of each of its lines.
pub fn render(drafts: &[Draft]) -> (String, Vec<Place>) {
    let mut lines = Vec::new();
    for (index, draft) in drafts.iter().enumerate() {
        let mut add = |setting, line: String| {
            lines.push((
                line,
                Place {
                    draft: index,
                    setting,
                },
            ))
        };
        add(None, if index == 0 { HEADING } else { "---" }.to_owned());
        add(None, "kind: Service".to_owned());
        add(None, format!("name: {}", scalar(&draft.name)));
        let mut settings: Vec<_> = draft.settings.iter().enumerate().collect();
        let first_use = |key| draft.settings.iter().position(|setting| setting.key == key);
        settings.sort_by_key(|(_, setting)| {
            (
                setting.level,
                setting.key != "image",
                first_use(setting.key),
            )
        });
        let (mut level, mut key) = (Level::Service, "");
        for (at, setting) in settings {
            if std::mem::replace(&mut level, setting.level) != setting.level {
                add(None, "versions:".to_owned());
                add(None, "  main:".to_owned());
            }
            let indent = if level == Level::Container {
                "    "
            } else {
                ""
            };
            let is_first = std::mem::replace(&mut key, setting.key) != setting.key;
            if is_first && !matches!(setting.form, Form::Whole(_)) {
                add(Some(at), format!("{indent}{key}:"));
            }
            let line = match &setting.form {
                Form::Whole(value) => format!("{indent}{key}: {value}"),
                Form::Item(item) => format!("{indent}  - {item}"),
                Form::Entry(name, value) => format!("{indent}  {name}: {value}"),
            };
            add(Some(at), line);
        }
    }
    lines
        .into_iter()
        .map(|(line, place)| (line + "\n", place))
        .unzip()
}

/// YAML for exactly this text, in a block or between brackets.
pub fn scalar(text: &str) -> String {
    let is_plain = text.starts_with(|c: char| c.is_ascii_alphanumeric() || "/._".contains(c))
        && text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c))
        && !text.eq_ignore_ascii_case("null");
    if is_plain {
        return text.to_owned();
    }
    let escape = |c: char| match c {
        '"' | '\\' => format!("\\{c}"),
        '\n' => "\\n".to_owned(),
        _ if c.is_control() || is_unprintable(c) => format!("\\U{:08X}", u32::from(c)),
        _ => c.to_string(),
    };
    format!("\"{}\"", text.chars().map(escape).collect::<String>())
}

pub fn list(items: &[String]) -> String {
    format!(
        "[{}]",
        items
            .iter()
            .map(|item| scalar(item))
            .collect::<Vec<_>>()
            .join(", ")
    )
}
