//! The `cors` step: checks a browser's `Origin`, and responds to preflight requests.

use std::collections::BTreeMap;

use super::CompileStep;
use crate::{
    base::Secret,
    manifest::{Cors, Edits, HeaderEdits, Pattern, REJECTED, Response},
    xds::{
        Filter, Predicate,
        chain_builder::{ChainBuilder, rejection},
    },
};

const REQUEST_METHOD: &str = "access-control-request-method";

impl CompileStep for Cors {
    fn compile(&self, chain: &mut ChainBuilder<'_>) {
        // Caches must know that the response depends on the origin, even if this request has none.
        let vary = edit_response(Edits {
            add: [("vary".to_owned(), Secret::from("origin"))].into(),
            ..Edits::default()
        });
        let rejected = chain.on_result(REJECTED, rejection(403, REJECTED));
        let branches = vec![
            (Predicate::has_header("origin").negated(), chain.next_step()),
            (is_allowed(self), chain.next_filter()),
        ];
        chain.add_filter(Some(vary), branches, rejected);

        // Only requests from an allowed origin get this far.
        chain.add_setup_filter(Filter::AllowOrigin);
        let preflight = chain.add_response("preflight", preflight_response(self));
        chain.add_filter(
            Some(edit_response(response_headers(self))),
            vec![(is_preflight(), preflight)],
            chain.next_step(),
        );
    }
}

fn is_preflight() -> Predicate {
    Predicate::And(vec![
        Predicate::header_is(":method", "OPTIONS"),
        Predicate::has_header(REQUEST_METHOD),
    ])
}

/// The origin is listed, and so is the method that a preflight request asks about.
fn is_allowed(cors: &Cors) -> Predicate {
    let methods = Pattern::one_of(cors.methods.iter().map(String::as_str));
    Predicate::And(vec![
        Predicate::header("origin", cors.origins.clone()),
        Predicate::Or(vec![
            is_preflight().negated(),
            Predicate::header(REQUEST_METHOD, methods),
        ]),
    ])
}

fn preflight_response(cors: &Cors) -> Response {
    let mut headers = BTreeMap::new();
    for (name, values) in [
        ("access-control-allow-methods", &cors.methods),
        ("access-control-allow-headers", &cors.headers),
    ] {
        if !values.is_empty() {
            headers.insert(name.to_owned(), values.join(", "));
        }
    }
    if let Some(max_age) = cors.max_age {
        let seconds = max_age.as_secs().to_string();
        headers.insert("access-control-max-age".to_owned(), seconds);
    }
    Response {
        status: 204,
        headers,
        body: String::new(),
    }
}

/// The headers that every response to an allowed origin gets.
fn response_headers(cors: &Cors) -> Edits {
    let mut edits = Edits::default();
    let mut set = |name: &str, value: &str| edits.set.insert(name.to_owned(), value.into());
    if cors.credentials {
        set("access-control-allow-credentials", "true");
    }
    if !cors.expose.is_empty() {
        set("access-control-expose-headers", &cors.expose.join(", "));
    }
    edits
}

fn edit_response(response: Edits) -> Filter {
    Filter::HeaderMutation(HeaderEdits {
        response,
        ..HeaderEdits::default()
    })
}
