//! Which Docker this is.

use super::{Engine, Result, engine::GLANCE};

impl Engine {
    /// The engine's version, and that of its API as major and minor.
    pub async fn version(&self) -> Result<(String, Option<(u32, u32)>)> {
        let answer = self
            .call("ask Docker for its version", GLANCE, |docker| {
                docker.version()
            })
            .await?;
        let api = answer.api_version.unwrap_or_default();
        let api = api
            .split_once('.')
            .and_then(|(major, minor)| major.parse().ok().zip(minor.parse().ok()));
        Ok((answer.version.unwrap_or_default(), api))
    }
}
