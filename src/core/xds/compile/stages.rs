//! From a pipeline's steps to stages and exits.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
};

use base64::{
    Engine,
    prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD},
};

use crate::{
    base::{Secret, digest},
    manifest::{
        Access, AccessRule, BLOCKED, Cors, DENIED, Edits, Fields, HeaderEdits, INVALID, Jwt,
        JwtKeys, Lua, NO_RESULT, Object, Pattern, PipelineStep, RATE_LIMITED, REJECTED, Response,
        Results, StepAction, Validate, Wasm, parse_users, regex_literal,
    },
    xds::{
        Filter, FilterChain, FilterChainId, Forward, InternalRoute, InternalRouteKey,
        LIMITED_HEADER, Label, ListenerKey, Next, Outcome, RESULT_HEADER, ResultRule, RuleAction,
        Stage, TableId, TerminalRoute, Test,
    },
};

/// Steps need these to judge a request, and nobody believes them unchecked.
const CREDENTIALS: [&str; 2] = ["authorization", "cookie"];

/// One pipeline, for one gateway.
pub struct Compiled {
    pub id: FilterChainId,
    pub name: String,
    pub start: Label,
    pub program: FilterChain,
    pub exits: Vec<TerminalRoute>,
    pub relays: BTreeMap<InternalRouteKey, InternalRoute>,
}

pub struct Compiler<'a> {
    object: &'a Object,
    pub steps: &'a [PipelineStep],
    table: TableId,
    pub out: Compiled,
    /// The step being compiled, and how many stages it has so far.
    pub index: usize,
    count: usize,
}

pub fn compile(object: &Object, gateway: SocketAddr, is_before: bool) -> Option<Compiled> {
    let steps = &object.pipeline()?.steps;
    let content = serde_json::to_vec(&(
        &object.name,
        steps,
        &object.files_digest,
        gateway.port(),
        is_before,
    ));
    let id = digest(content.ok()?, 12);
    let out = Compiled {
        name: object.name.short().to_owned(),
        start: label(&id, 0, 0),
        program: FilterChain {
            is_before,
            stages: Vec::new(),
        },
        exits: Vec::new(),
        relays: BTreeMap::new(),
        id,
    };
    let mut compiler = Compiler {
        object,
        steps,
        table: ListenerKey::Public(gateway).table(),
        out,
        index: 0,
        count: 0,
    };
    compiler.forget_claims();
    for step in steps {
        compiler.step(step);
        (compiler.index, compiler.count) = (compiler.index + 1, 0);
    }
    Some(compiler.out)
}

fn label(program: &str, step: usize, part: impl std::fmt::Display) -> Label {
    format!("{program}-{step}-{part}")
}

fn header(name: &str, pattern: Pattern) -> Test {
    Test::Header(name.to_owned(), pattern)
}

fn has_header(name: &str) -> Test {
    header(name, Pattern::trusted(Pattern::REST))
}

fn headers(fields: &Fields) -> impl Iterator<Item = Test> {
    fields
        .iter()
        .map(|(name, pattern)| header(name, pattern.clone()))
}

fn not(test: Test) -> Test {
    Test::Not(Box::new(test))
}

fn refusal(status: u16, result: &str) -> Response {
    let body = if [204, 304].contains(&status) {
        String::new()
    } else {
        format!("{result}\n")
    };
    Response {
        status,
        headers: BTreeMap::new(),
        body,
    }
}

impl Compiler<'_> {
    /// This comes first, since a jump can lead past the step that would have replaced them.
    fn forget_claims(&mut self) {
        let vouched = self
            .steps
            .iter()
            .flat_map(|step| step.action.verified_headers());
        let names: BTreeSet<_> = vouched
            .filter(|name| !CREDENTIALS.contains(&name.as_str()))
            .cloned()
            .collect();
        if !names.is_empty() {
            self.prelude(Filter::Forget(names));
        }
    }

    fn step(&mut self, step: &PipelineStep) {
        let (next, no_result) = (self.next_step(), Test::Said(NO_RESULT.to_owned()));
        match &step.action {
            StepAction::Validate(checks) => self.validate(step, checks),
            StepAction::RateLimit(limit) => {
                let is_empty = header(LIMITED_HEADER, Pattern::one_of([self.label().as_str()]));
                let limited = self.result(step, RATE_LIMITED, refusal(429, RATE_LIMITED));
                self.stage(
                    Some(Filter::Limit(limit.clone())),
                    vec![(is_empty, limited)],
                    next,
                );
            }
            StepAction::Access(access) => self.access(step, access),
            StepAction::Authorize(question) => {
                // The verdict tells the authorizer's own 2xx from that of its `maintenance`.
                let failure_codes = [(300, 599)].into();
                let verdict = ResultRule {
                    step: self.place(step),
                    failure_codes,
                    answers: BTreeMap::new(),
                };
                let forward = Forward {
                    verdict: Some(verdict),
                    ..Forward::to(&question.service)
                };
                let relay = self.relay(self.label(), vec![forward]);
                let filter = Filter::Ask {
                    relay,
                    table: self.table,
                    question: question.clone(),
                };
                let denied = self.result(step, DENIED, refusal(403, DENIED));
                self.stage(Some(filter), vec![(no_result, next)], denied);
            }
            StepAction::Cors(cors) => self.cors(step, cors),
            StepAction::Headers(edits) => {
                self.stage(Some(Filter::Edit(edits.clone())), Vec::new(), next)
            }
            StepAction::Respond(response) => self.exit(
                Some(self.outcome(step, NO_RESULT)),
                RuleAction::Answer(response.clone()),
            ),
            StepAction::Lua(Lua { source, results }) => {
                let mut branches =
                    self.script_results(step, results, |result| Test::Said(result.to_owned()));
                branches.push((no_result, next));
                self.stage(
                    Some(Filter::Lua(self.object.text(source))),
                    branches,
                    Next::Fail,
                );
            }
            StepAction::Wasm(Wasm {
                module,
                config,
                results,
            }) => {
                // An earlier module's result is not this one's.
                let request = Edits {
                    remove: vec![RESULT_HEADER.to_owned()],
                    ..Edits::default()
                };
                self.prelude(Filter::Edit(HeaderEdits {
                    request,
                    ..HeaderEdits::default()
                }));
                let gave = |result: &str| header(RESULT_HEADER, Pattern::one_of([result]));
                let mut branches = self.script_results(step, results, gave);
                branches.push((not(has_header(RESULT_HEADER)), next));
                let filter = Filter::Wasm {
                    module: self.object.file(module),
                    config: config.clone(),
                };
                self.stage(Some(filter), branches, Next::Fail);
            }
            StepAction::Proxy(proxy) => self.proxy(step, proxy),
        }
    }

    /// Of the stage or exit that comes next.
    pub fn label(&self) -> Label {
        label(&self.out.id, self.index, self.count)
    }

    fn next_stage(&self) -> Next {
        Next::To(label(&self.out.id, self.index, self.count + 1))
    }

    fn next_step(&self) -> Next {
        match self.index + 1 {
            next if next < self.steps.len() => Next::To(label(&self.out.id, next, 0)),
            _ if self.out.program.is_before => Next::Onward,
            _ => Next::Fail,
        }
    }

    pub fn place(&self, step: &PipelineStep) -> String {
        format!("{}/{}", self.out.name, step.name)
    }

    pub fn outcome(&self, step: &PipelineStep, result: &str) -> Outcome {
        format!("{}:{result}", self.place(step))
    }

    fn stage(&mut self, filter: Option<Filter>, branches: Vec<(Test, Next)>, otherwise: Next) {
        self.out.program.stages.push(Stage {
            label: self.label(),
            filter,
            branches,
            otherwise,
        });
        self.count += 1;
    }

    /// A stage that only prepares for the next.
    pub fn prelude(&mut self, filter: Filter) {
        self.stage(Some(filter), Vec::new(), self.next_stage());
    }

    pub fn exit(&mut self, outcome: Option<Outcome>, ending: RuleAction) {
        self.out.exits.push(TerminalRoute {
            label: self.label(),
            outcome,
            ending,
        });
    }

    pub fn relay(&mut self, key: InternalRouteKey, attempts: Vec<Forward>) -> InternalRouteKey {
        self.out.relays.insert(
            key.clone(),
            InternalRoute {
                attempts,
                retired: None,
            },
        );
        key
    }

    /// Where a result leads: along its jump, or else to `answer`.
    fn result(&mut self, step: &PipelineStep, result: &str, answer: Response) -> Next {
        match step.jumps.get(result) {
            Some(to) => Next::To(label(&self.out.id, *to, 0)),
            None => self.answer(step, result, answer),
        }
    }

    fn answer(&mut self, step: &PipelineStep, result: &str, answer: Response) -> Next {
        let (label, outcome) = (
            format!("{}-{result}", self.label()),
            Some(self.outcome(step, result)),
        );
        self.out.exits.push(TerminalRoute {
            label: label.clone(),
            outcome,
            ending: RuleAction::Answer(answer),
        });
        Next::To(label)
    }

    fn script_results(
        &mut self,
        step: &PipelineStep,
        results: &Results,
        gave: impl Fn(&str) -> Test,
    ) -> Vec<(Test, Next)> {
        results
            .iter()
            .map(|(result, status)| {
                (
                    gave(result),
                    self.result(step, result, refusal(*status, result)),
                )
            })
            .collect()
    }

    fn validate(
        &mut self,
        step: &PipelineStep,
        Validate {
            headers: fields,
            jwt,
            basic_auth,
        }: &Validate,
    ) {
        let challenge = |scheme: String| Response {
            headers: [("www-authenticate".to_owned(), scheme)].into(),
            ..refusal(401, INVALID)
        };
        let mut checks = Vec::new();
        if !fields.is_empty() {
            checks.push((
                None,
                Test::All(headers(fields).collect()),
                refusal(400, INVALID),
            ));
        }
        if let Some(jwt) = jwt {
            checks.push((
                Some(self.jwt(jwt)),
                Test::Verified,
                challenge("Bearer".to_owned()),
            ));
        }
        if let Some(auth) = basic_auth {
            let users = self.object.text(&auth.users);
            let is_user = |(user, password)| {
                let token = regex_literal(&BASE64_STANDARD.encode(format!("{user}:{password}")));
                header(
                    "authorization",
                    Pattern::trusted(&format!("(?i:basic) +{token}")),
                )
            };
            let test = Test::Any(
                parse_users(users.expose())
                    .unwrap_or_default()
                    .into_iter()
                    .map(is_user)
                    .collect(),
            );
            checks.push((
                None,
                test,
                challenge(format!("Basic realm=\"{}\"", auth.realm)),
            ));
        }
        let total = self.count + checks.len();
        for (filter, passes, answer) in checks {
            let next = if self.count + 1 == total {
                self.next_step()
            } else {
                self.next_stage()
            };
            let invalid = self.result(step, INVALID, answer);
            self.stage(filter, vec![(passes, next)], invalid);
        }
    }

    fn jwt(&self, jwt: &Jwt) -> Filter {
        let Jwt {
            keys,
            issuer,
            audiences,
            cookie,
            claims,
        } = jwt.clone();
        let jwks = match keys {
            JwtKeys::Jwks(path) => self.object.file(&path),
            JwtKeys::Secret(secret) => {
                let secret = BASE64_URL_SAFE_NO_PAD.encode(self.object.text(&secret).expose());
                let keys = ["HS256", "HS384", "HS512"]
                    .map(|alg| serde_json::json!({"kty": "oct", "alg": alg, "k": secret}));
                serde_json::json!({ "keys": keys })
                    .to_string()
                    .as_str()
                    .into()
            }
        };
        Filter::Jwt {
            jwks,
            issuer,
            audiences,
            cookie,
            claims,
        }
    }

    fn access(&mut self, step: &PipelineStep, Access { allow, deny }: &Access) {
        let matches = |rule: &AccessRule| {
            let client = (!rule.from.is_empty()).then(|| Test::Client(rule.from.clone()));
            let query = rule
                .query
                .iter()
                .map(|(name, pattern)| Test::Query(name.clone(), pattern.across_lines()));
            let path = rule.path.clone().map(Test::Path);
            Test::All(
                client
                    .into_iter()
                    .chain(path)
                    .chain(query)
                    .chain(headers(&rule.headers))
                    .collect(),
            )
        };
        let (blocked, next) = (
            self.result(step, BLOCKED, refusal(403, BLOCKED)),
            self.next_step(),
        );
        let denials = deny.iter().map(|rule| (matches(rule), blocked.clone()));
        let branches = denials
            .chain(allow.iter().map(|rule| (matches(rule), next.clone())))
            .collect();
        let filter = allow
            .iter()
            .chain(deny)
            .any(|rule| rule.path.is_some())
            .then_some(Filter::NotePath);
        self.stage(
            filter,
            branches,
            if allow.is_empty() { next } else { blocked },
        );
    }

    fn cors(&mut self, step: &PipelineStep, cors: &Cors) {
        const ASKED_METHOD: &str = "access-control-request-method";
        let list = |name: &str, items: &[String]| {
            (!items.is_empty()).then(|| (format!("access-control-{name}"), items.join(", ")))
        };
        let is_preflight = || {
            Test::All(vec![
                header(":method", Pattern::one_of(["OPTIONS"])),
                has_header(ASKED_METHOD),
            ])
        };
        let may_ask = header(
            ASKED_METHOD,
            Pattern::one_of(cors.methods.iter().map(String::as_str)),
        );
        let is_welcome = Test::All(vec![
            header("origin", cors.origins.clone()),
            Test::Any(vec![not(is_preflight()), may_ask]),
        ]);

        // The answer depends on the origin even when there is none, and a cache must know.
        let add = [("vary".to_owned(), Secret::from("origin"))].into();
        let vary = HeaderEdits {
            response: Edits {
                add,
                ..Edits::default()
            },
            ..HeaderEdits::default()
        };
        let rejected = self.result(step, REJECTED, refusal(403, REJECTED));
        let branches = vec![
            (not(has_header("origin")), self.next_step()),
            (is_welcome, self.next_stage()),
        ];
        self.stage(Some(Filter::Edit(vary)), branches, rejected);
        self.prelude(Filter::AllowOrigin);

        let max_age = Vec::from_iter(cors.max_age.map(|age| age.as_secs().to_string()));
        let allowed = [
            list("allow-methods", &cors.methods),
            list("allow-headers", &cors.headers),
            list("max-age", &max_age),
        ];
        let answer = Response {
            status: 204,
            headers: allowed.into_iter().flatten().collect(),
            body: String::new(),
        };
        let preflight = self.answer(step, "preflight", answer);
        let credentials =
            list("allow-credentials", &["true".to_owned()]).filter(|_| cors.credentials);
        let set = credentials
            .into_iter()
            .chain(list("expose-headers", &cors.expose));
        let response = Edits {
            set: set
                .map(|(name, value)| (name, value.as_str().into()))
                .collect(),
            ..Edits::default()
        };
        let filter = Filter::Edit(HeaderEdits {
            response,
            ..HeaderEdits::default()
        });
        self.stage(
            Some(filter),
            vec![(is_preflight(), preflight)],
            self.next_step(),
        );
    }
}
