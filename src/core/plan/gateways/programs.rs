//! The file of pipelines. A program is added before any route names it, and removed after.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::Fronts;
use crate::{
    plan::{Action, pass::Pass},
    xds::{File, FileId, FilterChainId, Listener, Part, PipelinesFile},
};

pub fn is_loaded(id: &FilterChainId, pass: &Pass<'_>) -> bool {
    let published = pass
        .observed
        .published
        .pipelines
        .as_ref()
        .and_then(|file| file.filter_chains.get(id));
    published.is_some_and(|program| pass.is_confirmed(FileId::Pipelines, program.config_version))
}

pub fn file(fronts: &Fronts, listeners: &BTreeSet<Listener>, pass: &mut Pass<'_>) -> Option<File> {
    let published = &pass.observed.published;
    let old = published.pipelines.as_deref();
    let is_read = listeners
        .iter()
        .any(|listener| listener.files().contains(&FileId::Pipelines));
    if old.is_none() && !is_read && fronts.programs.is_empty() {
        return None;
    }
    let sites = fronts
        .sites
        .values()
        .chain(published.gateway_listeners().map(|(_, site)| &site.content));
    let named: BTreeSet<_> = sites
        .flat_map(|site| site.filter_chains())
        .chain(fronts.programs.keys())
        .collect();
    let routes_are_known = published
        .tables
        .iter()
        .all(|(table, file)| pass.is_confirmed(FileId::Routes(*table), file.config_version));
    let kept = old
        .iter()
        .flat_map(|file| &file.filter_chains)
        .filter(|(id, _)| !routes_are_known || named.contains(id));
    let mut programs: BTreeMap<_, _> = kept.map(|(id, part)| (id.clone(), part.clone())).collect();
    for (id, content) in &fronts.programs {
        // The same pipeline compiles differently only under another version of cutover.
        if programs.get(id).is_none_or(|part| part.content != *content) {
            programs.insert(
                id.clone(),
                Part {
                    content: content.clone(),
                    config_version: pass.serial,
                },
            );
        }
    }
    if old.is_some_and(|file| file.filter_chains == programs) {
        return None;
    }
    if programs
        .values()
        .any(|part| part.config_version == pass.serial)
    {
        pass.step(
            None,
            Action::Configure,
            "load the pipelines into Envoy".to_owned(),
            Some(FileId::Pipelines),
        );
    }
    Some(File::Pipelines(Arc::new(PipelinesFile {
        config_version: pass.serial,
        filter_chains: programs,
    })))
}
