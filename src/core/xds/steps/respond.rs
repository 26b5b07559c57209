//! The `respond` step: ends the pipeline with a fixed response. It needs no filter.

use super::CompileStep;
use crate::{
    manifest::{NO_RESULT, Response},
    xds::{RuleAction, chain_builder::ChainBuilder},
};

impl CompileStep for Response {
    fn compile(&self, chain: &mut ChainBuilder<'_>) {
        let outcome = chain.outcome(chain.step(), NO_RESULT);
        chain.add_terminal_route(Some(outcome), RuleAction::DirectResponse(self.clone()));
    }
}
