//! The `headers` step: edits the headers of the request and of the response.

use super::CompileStep;
use crate::{
    manifest::HeaderEdits,
    xds::{Filter, chain_builder::ChainBuilder},
};

impl CompileStep for HeaderEdits {
    fn compile(&self, chain: &mut ChainBuilder<'_>) {
        let filter = Filter::HeaderMutation(self.clone());
        chain.add_filter(Some(filter), Vec::new(), chain.next_step());
    }
}
