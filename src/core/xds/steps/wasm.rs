//! The `wasm` step: runs the user's proxy-wasm module, which puts its result in a request header.

use super::CompileStep;
use crate::{
    manifest::{Edits, HeaderEdits, Wasm},
    xds::{Filter, NextLabel, Predicate, RESULT_HEADER, chain_builder::ChainBuilder},
};

impl CompileStep for Wasm {
    fn compile(&self, chain: &mut ChainBuilder<'_>) {
        // Remove the result of an earlier module, which would be mistaken for this one's.
        chain.add_setup_filter(Filter::HeaderMutation(HeaderEdits {
            request: Edits {
                remove: vec![RESULT_HEADER.to_owned()],
                ..Edits::default()
            },
            ..HeaderEdits::default()
        }));

        let reported = |result: &str| Predicate::header_is(RESULT_HEADER, result);
        let mut branches = chain.on_declared_results(&self.results, reported);
        let has_no_result = Predicate::has_header(RESULT_HEADER).negated();
        branches.push((has_no_result, chain.next_step()));

        // No branch matches if the module reports a result that it did not declare.
        let filter = Filter::Wasm {
            module: chain.object.file(&self.module),
            config: self.config.clone(),
        };
        chain.add_filter(Some(filter), branches, NextLabel::Fail);
    }
}
