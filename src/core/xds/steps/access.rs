//! The `access` step: allows or blocks a request by its address, path, query and headers.

use super::CompileStep;
use crate::{
    manifest::{Access, AccessRule, BLOCKED},
    xds::{
        Filter, Predicate,
        chain_builder::{ChainBuilder, rejection},
    },
};

impl CompileStep for Access {
    fn compile(&self, chain: &mut ChainBuilder<'_>) {
        let blocked = chain.on_result(BLOCKED, rejection(403, BLOCKED));
        let allowed = chain.next_step();

        // The first branch that matches wins, so `deny` takes precedence over `allow`.
        let mut branches = Vec::new();
        for rule in &self.deny {
            branches.push((predicate(rule), blocked.clone()));
        }
        for rule in &self.allow {
            branches.push((predicate(rule), allowed.clone()));
        }
        let otherwise = if self.allow.is_empty() {
            allowed
        } else {
            blocked
        };

        let mut rules = self.allow.iter().chain(&self.deny);
        let tests_path = rules.any(|rule| rule.path.is_some());
        chain.add_filter(tests_path.then_some(Filter::SavePath), branches, otherwise);
    }
}

fn predicate(rule: &AccessRule) -> Predicate {
    let mut all = Vec::new();
    if !rule.from.is_empty() {
        all.push(Predicate::SourceIp(rule.from.clone()));
    }
    if let Some(path) = &rule.path {
        all.push(Predicate::Path(path.clone()));
    }
    for (name, pattern) in &rule.query {
        // A parameter is matched after decoding, so it can contain a line break.
        all.push(Predicate::Query(name.clone(), pattern.across_lines()));
    }
    for (name, pattern) in &rule.headers {
        all.push(Predicate::header(name, pattern.clone()));
    }
    Predicate::And(all)
}
