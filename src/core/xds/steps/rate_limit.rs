//! The `rateLimit` step: a token bucket.

use super::CompileStep;
use crate::{
    manifest::{RATE_LIMITED, RateLimit},
    xds::{
        Filter, LIMITED_HEADER, Predicate,
        chain_builder::{ChainBuilder, rejection},
    },
};

impl CompileStep for RateLimit {
    fn compile(&self, chain: &mut ChainBuilder<'_>) {
        let is_over_limit = Predicate::header_is(LIMITED_HEADER, &chain.label());
        let limited = chain.on_result(RATE_LIMITED, rejection(429, RATE_LIMITED));
        chain.add_filter(
            Some(Filter::LocalRateLimit(self.clone())),
            vec![(is_over_limit, limited)],
            chain.next_step(),
        );
    }
}
