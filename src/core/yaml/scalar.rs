//! What a scalar means where a number or a truth value is wanted. This is the one user of
//! serde_yaml. Quotes make no difference, as templates add them freely.

use serde::de::DeserializeOwned;

fn resolve<T: DeserializeOwned>(text: &str) -> Option<T> {
    let is_word = text.len() <= 32
        && text
            .bytes()
            .all(|b| b.is_ascii_alphanumeric() || b"+-.".contains(&b));
    is_word.then(|| serde_yaml::from_str(text).ok())?
}

/// `010` is refused: it is eight in YAML 1.1 and ten in YAML 1.2.
pub fn integer(text: &str) -> Option<i64> {
    resolve(text)
}

pub fn float(text: &str) -> Option<f64> {
    resolve(text).filter(|number: &f64| number.is_finite())
}

/// Also takes the words of YAML 1.1, which Ansible's users write.
pub fn boolean(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "yes" | "on" => Some(true),
        "no" | "off" => Some(false),
        word => resolve(word),
    }
}
