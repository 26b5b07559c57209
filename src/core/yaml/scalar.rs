//! Interprets a scalar where a number or a boolean is expected, by serde_yaml's rules. Quotes make
//! no difference, because templating tools add them freely.

use serde::de::DeserializeOwned;

fn resolve<T: DeserializeOwned>(text: &str) -> Option<T> {
    let is_word = text.len() <= 32
        && text
            .bytes()
            .all(|b| b.is_ascii_alphanumeric() || b"+-.".contains(&b));
    is_word.then(|| serde_yaml::from_str(text).ok())?
}

/// Parses an integer. `010` is rejected, because it is eight in YAML 1.1 and ten in YAML 1.2.
pub fn integer(text: &str) -> Option<i64> {
    resolve(text)
}

pub fn float(text: &str) -> Option<f64> {
    resolve(text).filter(|number: &f64| number.is_finite())
}

/// Parses a boolean. It also accepts YAML 1.1's `yes`, `no`, `on` and `off`, which users of Ansible
/// write.
pub fn boolean(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "yes" | "on" => Some(true),
        "no" | "off" => Some(false),
        word => resolve(word),
    }
}
