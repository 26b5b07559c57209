//! Finds, pulls and removes images.

use std::{pin::pin, time::Duration};

use bollard::{
    auth::DockerCredentials,
    models::ImageInspect,
    query_parameters::{CreateImageOptionsBuilder, RemoveImageOptions},
};
use cutover_core::base::ImageId;
use futures_util::TryStreamExt;

use super::{
    Engine, Error, Result, credentials,
    engine::{EFFECT, QUESTION},
    error::if_found,
    progress::Progress,
    reference::Reference,
};
use crate::adapters::os::errors::causes;

/// How long a pull may go without a word from Docker.
const STALL: Duration = Duration::from_secs(120);

impl Engine {
    /// The local image that a reference or an id names.
    pub async fn image(&self, reference: &str) -> Result<Option<ImageId>> {
        Ok(self
            .image_details(reference)
            .await?
            .and_then(|image| image.id)
            .map(|id| id.as_str().into()))
    }

    pub async fn image_details(&self, reference: &str) -> Result<Option<ImageInspect>> {
        let name = local_name(reference)?;
        let operation = format!("inspect image {reference}");
        if_found(
            self.call(operation, QUESTION, |docker| docker.inspect_image(&name))
                .await,
        )
    }

    /// Asks the registry even if the image is here. Dropping the future cancels the pull.
    pub async fn pull(
        &self,
        reference: &str,
        progress: impl Fn(String) + Send + Sync,
    ) -> Result<ImageId> {
        let parsed = Reference::parse(reference)?;
        // A broken login must not stand in the way of a public image.
        let (login, operation) = match credentials::find(parsed.registry()).await {
            Ok(login) => (login, format!("pull {reference}")),
            Err(error) => (
                None,
                format!("pull {reference} without a login ({})", causes(&error)),
            ),
        };
        self.download(&operation, &parsed, login, progress).await?;
        self.image(reference)
            .await?
            .ok_or_else(|| Error::new(operation, "the pull ended without an image"))
    }

    async fn download(
        &self,
        operation: &str,
        reference: &Reference<'_>,
        login: Option<DockerCredentials>,
        report: impl Fn(String),
    ) -> Result<()> {
        let options = CreateImageOptionsBuilder::new()
            .from_image(reference.repository)
            .tag(reference.pin);
        let mut messages = pin!(self.client(operation).await?.create_image(
            Some(options.build()),
            None,
            login
        ));
        let (mut progress, mut reported) = (Progress::default(), String::new());
        while let Some(message) = self.call(operation, STALL, |_| messages.try_next()).await? {
            if let Some(summary) = progress
                .advance(message)
                .filter(|summary| *summary != reported)
            {
                reported.clone_from(&summary);
                report(summary);
            }
        }
        Ok(())
    }

    /// Gives up an image that was pulled as `reference`. Returns false if it is still in use, and
    /// true once nothing of it is ours: it is gone, or stays only under other tags.
    pub async fn remove_image(&self, reference: &str, id: &ImageId) -> Result<bool> {
        let Some(image) = self.image_details(id.as_str()).await? else {
            return Ok(true);
        };
        let operation = format!("remove image {reference}");
        // Docker would take a tag from an image in use, as long as it has another.
        let containers = self.all_containers().await?;
        if containers
            .iter()
            .any(|container| container.image_id.as_deref() == Some(id.as_str()))
        {
            return Ok(false);
        }
        let name = if self.image(reference).await?.as_ref() == Some(id) {
            local_name(reference)?
        } else if image.repo_tags.is_none_or(|tags| tags.is_empty()) {
            id.to_string()
        } else {
            return Ok(true);
        };
        let unforced = None::<RemoveImageOptions>;
        match if_found(
            self.call(operation, EFFECT, |docker| {
                docker.remove_image(&name, unforced, None)
            })
            .await,
        ) {
            Err(error) if error.is_conflict() => Ok(false),
            outcome => outcome.map(|_| true),
        }
    }
}

/// Docker stores what was pulled as `name:tag@digest` without its tag.
fn local_name(reference: &str) -> Result<String> {
    let parsed = Reference::parse(reference)?;
    Ok(if reference.contains('@') {
        parsed.to_string()
    } else {
        reference.to_owned()
    })
}
