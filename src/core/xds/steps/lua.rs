//! The `lua` step: runs the user's script, whose return value is the step's result.

use super::CompileStep;
use crate::{
    manifest::{Lua, NO_RESULT},
    xds::{Filter, NextLabel, Predicate, chain_builder::ChainBuilder},
};

impl CompileStep for Lua {
    fn compile(&self, chain: &mut ChainBuilder<'_>) {
        let returned = |result: &str| Predicate::ScriptResult(result.to_owned());
        let mut branches = chain.on_declared_results(&self.results, returned);
        branches.push((returned(NO_RESULT), chain.next_step()));

        // No branch matches if the script fails, or returns a result that it did not declare.
        let filter = Filter::Lua(chain.object.text(&self.source));
        chain.add_filter(Some(filter), branches, NextLabel::Fail);
    }
}
