//! The words with which gateways and pipelines speak of requests.

use schemars::JsonSchema;
use serde::Deserialize;

use super::*;
use crate::{
    manifest::Pattern,
    yaml::{self, Entries, Field, Hidden, List, ListOr},
};

/// A body within the limit may have to be held in memory, and Envoy counts it in 32 bits.
const LARGEST_BODY_LIMIT: f64 = (2u64 << 30) as f64;

/// One value, any of several, or a test.
pub type TextTest = ScalarOr<HeaderValue, ListOr<List<HeaderValue>, TextKeys>>;
pub type HeaderTests = Entries<HeaderName, TextTest>;

/// A test of a value. It has one of these keys.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = closed)]
pub struct TextKeys {
    /// The start of the value.
    pub prefix: Field<HeaderValue>,
    /// A regular expression for the whole value.
    pub regex: Field<Regex>,
    /// `true`: any value will do.
    pub present: Field<Flag>,
}

fn body_limit(text: &str) -> Result<Option<u64>, Refusal> {
    if yaml::boolean(text) == Some(false) {
        return Ok(None);
    }
    let bytes = size(text)
        .filter(|bytes| (0.0..=LARGEST_BODY_LIMIT).contains(bytes) && bytes.fract() == 0.0);
    let refusal = || {
        Refusal::not(
            text,
            "a size of up to 2GiB",
            "write it like `4MiB`, or `false` for no limit",
        )
    };
    bytes.map(|bytes| Some(bytes as u64)).ok_or_else(refusal)
}

fn is_path(text: &str, others: &str) -> bool {
    is_word(text, &format!("/-._~!$&'()*+,;=:@%[]{others}"), 2048)
}

/// Whether a request's path can begin so once it is normalised.
pub fn is_normal_path(text: &str) -> bool {
    text.starts_with('/')
        && !["//", "/./", "/../", "?", "#"]
            .iter()
            .any(|part| text.contains(part))
}

fn origin(text: String) -> Result<String, Refusal> {
    let name = text.to_ascii_lowercase();
    let is_origin = name.split_once("://").is_some_and(|(scheme, host)| {
        is_word(scheme, "+-.", 32)
            && is_word(host.strip_prefix("*.").unwrap_or(host), "-_.:[]", 260)
    });
    let hint = "write `https://shop.example.com`, `https://*.example.com` or `\"*\"`, with no path";
    accept(is_origin || name == "*", name, "an origin", hint)
}

scalar!(Word(String) from String as Hidden, |text| {
    accept(is_word(&text, "-_", 63), text, "a usable name", "use 1 to 63 letters, digits, `-` and `_`")
});
scalar!(BodyLimit(Option<u64>) from String as Hidden, |text| body_limit(&text));
scalar!(Regex(Pattern) from Hidden as String, |Hidden(text)| Pattern::parse(&text));
scalar!(RoutePath(String) from String as String, |text| {
    let hint = "start with `/`, percent-encode spaces, and leave out any query, `//` and `..`";
    accept(is_normal_path(&text) && is_path(&text, ""), text, "a path", hint)
});
scalar!(Rewrite(String) from String as String, |text| {
    let is_valid = text.starts_with(['/', '\\']) && is_path(&text, "\\");
    accept(is_valid, text, "a path", r"start with `/`; after `regex`, `\1` stands for the first group")
});
scalar!(Method(String) from String as String, |text| {
    let is_valid = is_word(&text, "-", 32) && text == text.to_ascii_uppercase();
    accept(is_valid, text, "a method", "write it in capitals, like `GET`")
});
scalar!(Scheme(String) from String as String, |text| {
    accept(text == "http" || text == "https", text, "a scheme", "write `http` or `https`")
});
scalar!(RedirectStatus(u16) from String as u16, |text| {
    let status = text.parse().ok().filter(|status| [301, 302, 303, 307, 308].contains(status));
    status.ok_or_else(|| Refusal::not(&text, "the status of a redirect", "write 301, 302, 303, 307 or 308"))
});
scalar!(Email(String) from String as String, |text| {
    let is_valid = text.split_once('@').is_some_and(|(user, host)| is_word(user, "-_.+", 64) && is_host_name(host));
    accept(is_valid, text, "an email address", "write it like `ops@example.com`")
});
scalar!(Origin(String) from String as String, |text| origin(text));
scalar!(Label(String) from String as Hidden, |text| {
    accept(is_line(&text, 512) && !text.contains(['"', '\\']), text, "usable here", "use one line, with no `\"` or `\\`")
});
scalar!(ResultName(String) from String as String, |text| {
    let is_valid = is_word(&text, "-_", 63) && text != crate::manifest::NO_RESULT;
    accept(is_valid, text, "the name of a result", "use letters, digits, `-` and `_`; `ok` stands for no result")
});
