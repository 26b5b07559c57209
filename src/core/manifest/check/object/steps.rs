//! What each step of a pipeline does.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::{ObjectChecker, value, values};
use crate::{
    base::{Secret, Weight},
    manifest::{
        Access, AccessRule, Authorize, BasicAuth, Content, Cors, Edits, FileKind, HeaderEdits, Jwt,
        JwtKeys, LimitBy, Lua, Pattern, ProxyCandidate, ProxyStep, RateLimit, Response, Results,
        StepAction, Validate, Wasm, is_password_hash, regex_literal,
        written::{
            Range, {self},
        },
    },
    yaml::{Entries, Field, List, ScalarOr, finding::Span, text::quote},
};

/// Envoy's limiter refills no more often.
const SHORTEST_PERIOD: Duration = Duration::from_millis(50);

fn results(field: &Field<Entries<written::ResultName, written::Status>>) -> Results {
    field
        .entries()
        .map(|(name, status, _)| (name.0.clone(), status.0))
        .collect()
}

impl ObjectChecker<'_> {
    pub(super) fn action(
        &mut self,
        step: &written::PipelineStep,
        at: Span,
        pipeline: &str,
    ) -> Option<StepAction> {
        let written::PipelineStep {
            name: _,
            jump_if: _,
            validate,
            rate_limit,
            access,
            authorize,
            cors,
            headers,
            respond,
            lua,
            wasm,
            proxy,
        } = step;
        let keys = [
            ("validate", validate.place()),
            ("rateLimit", rate_limit.place()),
            ("access", access.place()),
            ("authorize", authorize.place()),
            ("cors", cors.place()),
            ("headers", headers.place()),
            ("respond", respond.place()),
            ("lua", lua.place()),
            ("wasm", wasm.place()),
            ("proxy", proxy.place()),
        ];
        self.one_of(&keys, true, at);
        let actions = [
            validate
                .located()
                .map(|(step, at)| StepAction::Validate(self.validate(step, at, pipeline))),
            rate_limit
                .located()
                .and_then(|(step, at)| self.rate_limit(step, at))
                .map(StepAction::RateLimit),
            access
                .located()
                .map(|(step, at)| StepAction::Access(self.access(step, at))),
            authorize
                .located()
                .and_then(|(step, at)| self.authorize(step, at))
                .map(StepAction::Authorize),
            cors.located()
                .map(|(step, at)| StepAction::Cors(self.cors(step, at))),
            headers.get().map(|step| {
                let (request, response) = (self.edits(&step.request), self.edits(&step.response));
                StepAction::Headers(HeaderEdits { request, response })
            }),
            respond
                .get()
                .map(|step| StepAction::Respond(self.respond(step))),
            lua.located().and_then(|(step, at)| {
                self.one_of(
                    &[("source", step.source.place()), ("file", step.file.place())],
                    true,
                    at,
                );
                let file = self.file(&step.file, FileKind::Lua).map(Content::File);
                let source = value!(step.source).map(Content::Inline).or(file)?;
                Some(StepAction::Lua(Lua {
                    source,
                    results: results(&step.results),
                }))
            }),
            wasm.located().and_then(|(step, at)| {
                self.base.need(&step.file, at, "file: filter.wasm");
                let config = value!(step.config).unwrap_or_else(|| "".into());
                let module = self.file(&step.file, FileKind::Wasm)?;
                Some(StepAction::Wasm(Wasm {
                    module,
                    config,
                    results: results(&step.results),
                }))
            }),
            proxy
                .located()
                .and_then(|(step, at)| self.proxy(step, at))
                .map(StepAction::Proxy),
        ];
        actions.into_iter().flatten().next()
    }

    fn validate(&mut self, step: &written::Validate, at: Span, pipeline: &str) -> Validate {
        let written::Validate {
            headers,
            jwt,
            basic_auth,
        } = step;
        let has_headers = headers.is_set() && !headers.is_empty_mapping();
        if !has_headers && !jwt.is_set() && !basic_auth.is_set() {
            self.refuse(
                at,
                "this step checks nothing",
                "add `headers`, `jwt` or `basicAuth`",
            );
        }
        // Both would have to be in the one `Authorization` header.
        let bearer = jwt
            .place()
            .filter(|_| jwt.get().is_some_and(|jwt| !jwt.cookie.is_set()));
        self.one_of(
            &[("jwt", bearer), ("basicAuth", basic_auth.place())],
            false,
            at,
        );
        Validate {
            headers: self.header_tests(headers),
            jwt: jwt.located().and_then(|(jwt, at)| self.jwt(jwt, at)),
            basic_auth: basic_auth
                .located()
                .map(|(auth, at)| self.basic_auth(auth, at, pipeline)),
        }
    }

    fn jwt(&mut self, jwt: &written::Jwt, at: Span) -> Option<Jwt> {
        let written::Jwt {
            secret,
            secret_file,
            jwks_file,
            ..
        } = jwt;
        let keys = [
            ("secret", secret.place()),
            ("secretFile", secret_file.place()),
            ("jwksFile", jwks_file.place()),
        ];
        self.one_of(&keys, true, at);
        self.refuse_empty_list(&jwt.audiences);
        if secret
            .get()
            .is_some_and(|secret| secret.0.expose().is_empty())
        {
            self.refuse(
                secret.at(),
                "the secret is empty",
                "anybody could sign a token with it",
            );
        }
        jwt.claims
            .entries()
            .for_each(|(header, _, at)| self.public_header(&header.0, at));
        let shared = value!(secret).map(Content::Inline).or(self
            .file(secret_file, FileKind::JwtSecret)
            .map(Content::File));
        Some(Jwt {
            keys: shared
                .map(JwtKeys::Secret)
                .or(self.file(jwks_file, FileKind::Jwks).map(JwtKeys::Jwks))?,
            issuer: value!(jwt.issuer),
            audiences: values!(jwt.audiences),
            cookie: value!(jwt.cookie),
            claims: jwt
                .claims
                .entries()
                .map(|(header, claim, _)| (header.0.clone(), claim.0.clone()))
                .collect(),
        })
    }

    fn basic_auth(&mut self, auth: &written::BasicAuth, at: Span, pipeline: &str) -> BasicAuth {
        self.one_of(
            &[
                ("users", auth.users.place()),
                ("usersFile", auth.users_file.place()),
            ],
            true,
            at,
        );
        if auth.users.is_empty_mapping() {
            self.refuse(
                auth.users.at(),
                "`users` is empty",
                "add one, like `ada: a-long-password`",
            );
        }
        let mut lines = String::new();
        for (written::Label(user), password, at) in auth.users.entries() {
            let password = password.0.expose();
            if user.contains(':') || user.starts_with('#') || password.is_empty() {
                self.refuse(
                    at,
                    "this user cannot log in",
                    "use a name with no `:` or `#`, and a password",
                );
            } else if is_password_hash(password) {
                self.refuse(
                    at,
                    "Envoy cannot check a hashed password",
                    "give the password, or use `authorize`",
                );
            }
            lines += &format!("{user}:{password}\n");
        }
        let file = self
            .file(&auth.users_file, FileKind::Users)
            .map(Content::File);
        BasicAuth {
            users: file.unwrap_or(Content::Inline(lines.as_str().into())),
            realm: value!(auth.realm).unwrap_or_else(|| pipeline.to_owned()),
        }
    }

    fn rate_limit(&mut self, step: &written::RateLimit, at: Span) -> Option<RateLimit> {
        let per = value!(step.per).unwrap_or(Duration::from_secs(1));
        if per < SHORTEST_PERIOD {
            self.refuse(
                step.per.at(),
                "`per` is shorter than 50ms",
                "allow more requests in a longer time",
            );
        }
        let by = step.by.located().and_then(|(by, at)| match by {
            ScalarOr::Scalar(written::ByAddress::Address) => Some(LimitBy::Address),
            ScalarOr::Other(by) => self
                .base
                .need(&by.header, at, "header: x-api-key")
                .map(|name| LimitBy::Header(name.0.clone())),
        });
        Some(RateLimit {
            requests: self.base.need(&step.requests, at, "requests: 100")?.0,
            per,
            by,
        })
    }

    fn access(&mut self, step: &written::Access, at: Span) -> Access {
        if !step.allow.is_set() && !step.deny.is_set() {
            self.refuse(at, "this step checks nothing", "add `allow` or `deny`");
        }
        if step.allow.get().is_some_and(Vec::is_empty) {
            self.refuse(
                step.allow.at(),
                "`allow` is empty",
                "add a range or a rule, or use `respond` to refuse all",
            );
        }
        Access {
            allow: self.access_rules(&step.allow),
            deny: self.access_rules(&step.deny),
        }
    }

    fn access_rules(
        &mut self,
        field: &Field<List<ScalarOr<Range, written::AccessRule>>>,
    ) -> Vec<AccessRule> {
        let (mut ranges, mut rules) = (Vec::new(), Vec::new());
        for (item, at) in field.items() {
            match item {
                ScalarOr::Scalar(range) => ranges.push(range.0),
                ScalarOr::Other(rule) => rules.push(self.access_rule(rule, at)),
            }
        }
        self.base.at_most(256, rules.len(), "rules", field.at());
        rules.extend((!ranges.is_empty()).then(|| AccessRule {
            from: ranges,
            ..AccessRule::default()
        }));
        rules
    }

    fn access_rule(&mut self, written: &written::AccessRule, at: Span) -> AccessRule {
        self.refuse_empty_list(&written.from);
        self.refuse_empty_tests(&written.query);
        self.refuse_empty_tests(&written.headers);
        let query = written.query.entries();
        let rule = AccessRule {
            from: values!(written.from),
            query: query
                .filter_map(|(name, test, at)| Some((name.0.clone(), self.pattern(test, at)?)))
                .collect(),
            path: written
                .path
                .located()
                .and_then(|(test, at)| self.path_pattern(test, at)),
            headers: self.header_tests(&written.headers),
        };
        if !(written.from.is_set()
            || written.path.is_set()
            || written.query.is_set()
            || written.headers.is_set())
        {
            self.refuse(
                at,
                "this rule tests nothing",
                "give it `from`, `path`, `query` or `headers`",
            );
        }
        rule
    }

    fn authorize(&mut self, step: &written::Authorize, at: Span) -> Option<Authorize> {
        self.one_of(
            &[("opa", step.opa.place()), ("path", step.path.place())],
            false,
            at,
        );
        self.one_of(
            &[
                ("opa", step.opa.place()),
                ("copyHeaders", step.copy_headers.place()),
            ],
            false,
            at,
        );
        let rule = value!(step.opa).map(|rule| format!("/v1/data/{}", rule.replace('.', "/")));
        Some(Authorize {
            opa: rule.is_some(),
            path: rule.or(value!(step.path)).unwrap_or_else(|| "/".to_owned()),
            timeout: value!(step.timeout).unwrap_or(Duration::from_secs(1)),
            copy_headers: self.header_names(&step.copy_headers),
            service: self.needed_service(&step.service, at)?,
        })
    }

    fn cors(&mut self, step: &written::Cors, at: Span) -> Cors {
        self.base
            .need(&step.origins, at, "origins: [https://shop.example.com]");
        self.refuse_empty_list(&step.origins);
        self.refuse_empty_list(&step.methods);
        let (origins, methods): (Vec<String>, Vec<String>) =
            (values!(step.origins), values!(step.methods));
        self.base
            .at_most(100, origins.len(), "origins", step.origins.at());
        let credentials = value!(step.credentials) == Some(true);
        if credentials && origins.iter().any(|origin| origin == "*") {
            self.refuse(
                step.credentials.at(),
                "any site could act as your users",
                "list the origins in place of `*`",
            );
        }
        let expression = |origin: &String| match origin.split_once('*') {
            Some(("", "")) => Pattern::REST.to_owned(),
            Some((scheme, domain)) => {
                format!(
                    "{}[a-z0-9_.-]+{}",
                    regex_literal(scheme),
                    regex_literal(domain)
                )
            }
            None => regex_literal(origin),
        };
        Cors {
            origins: Pattern::trusted(
                &origins.iter().map(expression).collect::<Vec<_>>().join("|"),
            ),
            methods: if methods.is_empty() {
                ["GET", "HEAD", "POST"].map(str::to_owned).into()
            } else {
                methods
            },
            headers: self.header_names(&step.headers),
            expose: self.header_names(&step.expose),
            credentials,
            max_age: value!(step.max_age),
        }
    }

    fn header_values(&mut self, field: &Field<written::Headers>) -> BTreeMap<String, Secret> {
        for (name, value, at) in field.entries() {
            self.public_header(&name.0, at);
            if value.0.expose().is_empty() {
                self.refuse(
                    at,
                    format!("the header {} is empty", quote(&name.0)),
                    "give it a value",
                );
            }
        }
        self.base.headers(field)
    }

    fn edits(&mut self, field: &Field<written::Edits>) -> Edits {
        field.get().map_or_else(Edits::default, |edits| Edits {
            remove: self.header_names(&edits.remove),
            set: self.header_values(&edits.set),
            add: self.header_values(&edits.add),
        })
    }

    fn respond(&mut self, step: &written::Respond) -> Response {
        let (status, body) = (
            value!(step.status).unwrap_or(200),
            value!(step.body).unwrap_or_default(),
        );
        if [204, 304].contains(&status) && !body.is_empty() {
            self.refuse(
                step.body.at(),
                format!("an answer with the status {status} has no body"),
                "remove it",
            );
        }
        let headers = self.header_values(&step.headers).into_iter();
        Response {
            status,
            body,
            headers: headers
                .map(|(name, value)| (name, value.expose().to_owned()))
                .collect(),
        }
    }

    fn proxy(&mut self, step: &written::ProxyStep, at: Span) -> Option<ProxyStep> {
        let candidates: Vec<_> = step
            .candidates
            .items()
            .filter_map(|(item, at)| self.candidate(item, at))
            .collect();
        self.base
            .at_most(32, candidates.len(), "candidates", step.candidates.at());
        let shares: u64 = candidates
            .iter()
            .filter_map(|item| item.share)
            .map(|share| u64::from(share.hundredths()))
            .sum();
        if shares > Weight::ALL.hundredths().into() {
            let message = format!(
                "the candidates' shares add up to {}%",
                shares as f64 / 100.0
            );
            self.refuse(step.candidates.at(), message, "they may take 100% at most");
        }
        let mirror = step.mirror.located().and_then(|(mirror, at)| match mirror {
            ScalarOr::Scalar(name) => Some((self.service(name, at), Weight::ALL)),
            ScalarOr::Other(to) => Some((
                self.needed_service(&to.service, at)?,
                value!(to.share).unwrap_or(Weight::ALL),
            )),
        });
        self.refuse_empty_list(&step.failure_codes);
        let failure_codes: BTreeSet<_> = values!(step.failure_codes);
        let timeout = value!(step.timeout);
        Some(ProxyStep {
            retry: step
                .retry
                .is_set()
                .then(|| self.base.retry_within(&step.retry, timeout)),
            failure_codes: if failure_codes.is_empty() {
                [(500, 599)].into()
            } else {
                failure_codes
            },
            resend: value!(step.resend) == Some(true),
            service: self.needed_service(&step.service, at)?,
            candidates,
            mirror,
            timeout,
        })
    }

    fn candidate(
        &mut self,
        candidate: &written::ProxyCandidate,
        at: Span,
    ) -> Option<ProxyCandidate> {
        self.one_of(
            &[
                ("headers", candidate.headers.place()),
                ("share", candidate.share.place()),
            ],
            true,
            at,
        );
        self.refuse_empty_tests(&candidate.headers);
        Some(ProxyCandidate {
            headers: self.header_tests(&candidate.headers),
            share: value!(candidate.share),
            service: self.needed_service(&candidate.service, at)?,
        })
    }
}
