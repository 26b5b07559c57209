//! The `validate` step: checks headers, a JSON Web Token, or a user and password.

use std::{collections::BTreeMap, path::PathBuf};

use serde::{Deserialize, Serialize};

use super::StepType;
use crate::{
    manifest::{
        attachment::{Content, FileKind, is_password_hash},
        requests::{Fields, header_tests, public_header},
        validator::{Validator, value, values},
        values::Label,
    },
    yaml::finding::Span,
};

/// The keys as users write them. The doc comments become the descriptions in the JSON Schema.
pub mod raw {
    use schemars::JsonSchema;
    use serde::Deserialize;

    use crate::{
        manifest::{
            requests::raw::HeaderTests,
            values::{
                CookieName, HeaderName, HeaderValue, HostPath, Label, OneOrMore, SecretText, closed,
            },
        },
        yaml::{Entries, Field},
    };

    /// Checks, all of which must pass.
    #[derive(Default, Deserialize, JsonSchema)]
    #[serde(default, rename_all = "camelCase")]
    #[schemars(transform = closed)]
    pub struct Validate {
        /// Headers that must all match (400).
        pub headers: Field<HeaderTests>,
        /// A signed token (401).
        pub jwt: Field<Jwt>,
        /// A user and password (401).
        pub basic_auth: Field<BasicAuth>,
    }

    /// How a token is verified. It has one of `secret`, `secretFile` and `jwksFile`.
    #[derive(Default, Deserialize, JsonSchema)]
    #[serde(default, rename_all = "camelCase")]
    #[schemars(transform = closed)]
    pub struct Jwt {
        /// The key for HS256, HS384 and HS512.
        pub secret: Field<SecretText>,
        /// A file with that key. A final line break is dropped.
        pub secret_file: Field<HostPath>,
        /// A file with a JSON Web Key Set.
        pub jwks_file: Field<HostPath>,
        /// What `iss` must be.
        pub issuer: Field<Label>,
        /// What `aud` must have one of.
        pub audiences: Field<OneOrMore<Label>>,
        /// The cookie that holds the token, in place of `Authorization: Bearer`.
        pub cookie: Field<CookieName>,
        /// From a header's name to the claim that is passed on in it.
        pub claims: Field<Entries<HeaderName, Label>>,
    }

    /// Who may pass. It has one of `users` and `usersFile`.
    #[derive(Default, Deserialize, JsonSchema)]
    #[serde(default, rename_all = "camelCase")]
    #[schemars(transform = closed)]
    pub struct BasicAuth {
        /// From a user to a password.
        pub users: Field<Entries<Label, HeaderValue>>,
        /// A file with lines of `user:password`.
        pub users_file: Field<HostPath>,
        /// What the browser shows. The default is the pipeline's name.
        pub realm: Field<Label>,
    }
}

/// The result for a request that fails a check.
pub const INVALID: &str = "invalid";

/// All that is set must pass, in this order.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Validate {
    pub headers: Fields,
    pub jwt: Option<Jwt>,
    pub basic_auth: Option<BasicAuth>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Jwt {
    pub keys: JwtKeys,
    pub issuer: Option<String>,
    pub audiences: Vec<String>,
    /// Where the token is, if not in `Authorization`.
    pub cookie: Option<String>,
    /// From a header's name to the claim that is put in it.
    pub claims: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum JwtKeys {
    Secret(Content),
    Jwks(PathBuf),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BasicAuth {
    /// Lines of `user:password`.
    pub users: Content,
    pub realm: String,
}

impl StepType for Validate {
    type Raw = raw::Validate;

    fn validate(
        validator: &mut Validator,
        step: &Self::Raw,
        at: Span,
        pipeline: &str,
    ) -> Option<Self> {
        let raw::Validate {
            headers,
            jwt,
            basic_auth,
        } = step;
        let has_headers = headers.is_set() && !headers.is_empty_mapping();
        if !has_headers && !jwt.is_set() && !basic_auth.is_set() {
            validator.refuse(
                at,
                "this step checks nothing",
                "add `headers`, `jwt` or `basicAuth`",
            );
        }
        // Both would have to be in the one `Authorization` header.
        let bearer = jwt
            .place()
            .filter(|_| jwt.get().is_some_and(|jwt| !jwt.cookie.is_set()));
        validator.one_of(
            &[("jwt", bearer), ("basicAuth", basic_auth.place())],
            false,
            at,
        );
        Some(Validate {
            headers: header_tests(validator, headers),
            jwt: jwt
                .located()
                .and_then(|(jwt, at)| validate_jwt(validator, jwt, at)),
            basic_auth: basic_auth
                .located()
                .map(|(auth, at)| validate_basic_auth(validator, auth, at, pipeline)),
        })
    }

    fn results(&self) -> Vec<&str> {
        vec![INVALID]
    }

    fn verified_headers(&self) -> Vec<&String> {
        self.jwt.iter().flat_map(|jwt| jwt.claims.keys()).collect()
    }
}

fn validate_jwt(validator: &mut Validator, jwt: &raw::Jwt, at: Span) -> Option<Jwt> {
    let raw::Jwt {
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
    validator.one_of(&keys, true, at);
    validator.refuse_empty_list(&jwt.audiences);
    if secret
        .get()
        .is_some_and(|secret| secret.0.expose().is_empty())
    {
        validator.refuse(
            secret.at(),
            "the secret is empty",
            "anybody could sign a token with it",
        );
    }
    for (header, _, at) in jwt.claims.entries() {
        public_header(validator, &header.0, at);
    }
    let shared = value!(secret).map(Content::Inline).or(validator
        .file(secret_file, FileKind::JwtSecret)
        .map(Content::File));
    Some(Jwt {
        keys: shared
            .map(JwtKeys::Secret)
            .or(validator.file(jwks_file, FileKind::Jwks).map(JwtKeys::Jwks))?,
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

fn validate_basic_auth(
    validator: &mut Validator,
    auth: &raw::BasicAuth,
    at: Span,
    pipeline: &str,
) -> BasicAuth {
    validator.one_of(
        &[
            ("users", auth.users.place()),
            ("usersFile", auth.users_file.place()),
        ],
        true,
        at,
    );
    if auth.users.is_empty_mapping() {
        validator.refuse(
            auth.users.at(),
            "`users` is empty",
            "add one, like `ada: a-long-password`",
        );
    }
    let mut lines = String::new();
    for (Label(user), password, at) in auth.users.entries() {
        let password = password.0.expose();
        if user.contains(':') || user.starts_with('#') || password.is_empty() {
            validator.refuse(
                at,
                "this user cannot log in",
                "use a name with no `:` or `#`, and a password",
            );
        } else if is_password_hash(password) {
            validator.refuse(
                at,
                "Envoy cannot check a hashed password",
                "give the password, or use `authorize`",
            );
        }
        lines += &format!("{user}:{password}\n");
    }
    let file = validator
        .file(&auth.users_file, FileKind::Users)
        .map(Content::File);
    BasicAuth {
        users: file.unwrap_or(Content::Inline(lines.as_str().into())),
        realm: value!(auth.realm).unwrap_or_else(|| pipeline.to_owned()),
    }
}
