//! Keeps a pipeline's passwords, keys and scripts out of the text that is shown to people.

/// Whether the rendered text contains the values that may be secrets.
#[derive(Clone, Copy)]
pub enum Secrets {
    /// For the file that Envoy reads.
    Included,
    /// For `cutover render` and `cutover plan --diff`.
    Hidden,
}

impl Secrets {
    /// Every value that may be a secret must pass through here on its way into a filter's config.
    pub fn text(self, text: &str) -> &str {
        match self {
            Self::Included => text,
            Self::Hidden => "(hidden)",
        }
    }
}
