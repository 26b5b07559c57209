//! The `authorize` step: asks another service whether to allow the request.

use std::collections::BTreeMap;

use super::CompileStep;
use crate::{
    manifest::{Authorize, DENIED, NO_RESULT},
    xds::{
        Filter, Forward, Predicate, ResultRule,
        chain_builder::{ChainBuilder, rejection},
    },
};

impl CompileStep for Authorize {
    fn compile(&self, chain: &mut ChainBuilder<'_>) {
        // A service in `maintenance` can be set to respond with 2xx, which must not allow the
        // request. The result rule gives the outcome `ok` only to a 2xx from the service itself.
        let result_rule = ResultRule {
            step: chain.qualified_name(chain.step()),
            failure_codes: [(300, 599)].into(),
            replacements: BTreeMap::new(),
        };
        let forward = Forward {
            result_rule: Some(result_rule),
            ..Forward::to(&self.service)
        };
        let filter = Filter::Authorize {
            internal_route: chain.add_internal_route(vec![forward]),
            table: chain.table,
            settings: self.clone(),
        };
        let is_allowed = Predicate::ScriptResult(NO_RESULT.to_owned());
        let denied = chain.on_result(DENIED, rejection(403, DENIED));
        chain.add_filter(Some(filter), vec![(is_allowed, chain.next_step())], denied);
    }
}
