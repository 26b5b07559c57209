//! The templates in force: the embedded ones, and the user's overrides for as long as they work.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::Context;
use cutover_core::{
    render::{EMBEDDED, Overrides, Renderer},
    state::layout::Layout,
    yaml::decode,
};

pub struct Templates {
    layout: Layout,
    folder: Option<PathBuf>,
    renderer: Renderer,
    bootstrap: String,
    /// The overrides with which Envoy last held every file.
    proven: Option<Overrides>,
    /// Newer ones, which are left aside until an Envoy runs again.
    unproven: Option<Overrides>,
    trouble: Option<String>,
}

impl Templates {
    pub fn open(layout: &Layout, folder: Option<PathBuf>) -> anyhow::Result<Self> {
        let renderer = renderer(layout, folder.as_deref())?;
        let bootstrap = renderer.bootstrap()?;
        Ok(Self {
            layout: layout.clone(),
            folder,
            renderer,
            bootstrap,
            proven: None,
            unproven: None,
            trouble: None,
        })
    }

    pub fn renderer(&self) -> &Renderer {
        &self.renderer
    }

    pub fn bootstrap(&self) -> &str {
        &self.bootstrap
    }

    pub fn trouble(&self) -> Option<String> {
        self.trouble.clone()
    }

    /// Says whether other templates are in force now. Those that do not work leave the last good ones.
    pub fn reload(&mut self) -> bool {
        let adopted = read_overrides(self.folder.as_deref()).and_then(|overrides| {
            if self.unproven.as_ref() == Some(&overrides) {
                Ok(false)
            } else {
                self.adopt(overrides)
            }
        });
        self.note(adopted)
    }

    /// Envoy runs on the bootstrap, and has confirmed every file.
    pub fn note_proven(&mut self) {
        if self.proven.as_ref() != Some(self.renderer.overrides()) {
            (self.proven, self.unproven) = (Some(self.renderer.overrides().clone()), None);
        }
    }

    /// A cold start has no older Envoy to go on serving, so it is no time to try new templates.
    /// Says whether it went back.
    pub fn prefer_proven(&mut self) -> bool {
        let Some(proven) = self
            .proven
            .take_if(|proven| proven != self.renderer.overrides())
        else {
            return false;
        };
        self.unproven = Some(self.renderer.overrides().clone());
        let adopted = self.adopt(proven);
        self.note(adopted)
    }

    fn adopt(&mut self, overrides: Overrides) -> anyhow::Result<bool> {
        let is_new = overrides != *self.renderer.overrides();
        if is_new {
            let renderer = Renderer::new(self.layout.clone(), overrides)?;
            self.bootstrap = renderer.bootstrap()?;
            self.renderer = renderer;
        }
        Ok(is_new)
    }

    fn note(&mut self, adopted: anyhow::Result<bool>) -> bool {
        self.trouble = adopted.as_ref().err().map(|error| format!("{error:#}"));
        adopted.unwrap_or(false)
    }
}

/// A renderer with the templates in `templates` over the embedded ones.
pub fn renderer(layout: &Layout, templates: Option<&Path>) -> anyhow::Result<Renderer> {
    Ok(Renderer::new(layout.clone(), read_overrides(templates)?)?)
}

fn read_text(path: &Path) -> anyhow::Result<String> {
    decode(&fs::read(path)?).map_err(|finding| anyhow::Error::msg(finding.message))
}

fn read_overrides(templates: Option<&Path>) -> anyhow::Result<Overrides> {
    let mut overrides = Overrides::new();
    let Some(folder) = templates else {
        return Ok(overrides);
    };
    let context = || format!("cannot read the templates in {}", folder.display());
    for entry in fs::read_dir(folder).with_context(context)? {
        let path = entry.with_context(context)?.path();
        let name = path
            .file_name()
            .and_then(|name| name.to_str())
            .unwrap_or_default();
        match EMBEDDED.iter().find(|(known, _)| *known == name) {
            Some((known, _)) => {
                let text =
                    read_text(&path).with_context(|| format!("cannot read {}", path.display()))?;
                overrides.insert(known, text);
            }
            None if name.ends_with(".j2") && !name.starts_with('.') => {
                anyhow::bail!(
                    "{} overrides nothing: the templates are {}",
                    path.display(),
                    EMBEDDED.map(|(name, _)| name).join(", ")
                );
            }
            None => {}
        }
    }
    Ok(overrides)
}
