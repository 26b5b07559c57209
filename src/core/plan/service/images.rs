//! Fetching images, and removing the ones that this controller fetched.

use std::time::Duration;

use super::ServicePass;
use crate::{
    base::{ImageId, Timestamp},
    manifest::{Container, Health, Pull},
    plan::{Action, Condition, Job, pass::Pass},
    state::{
        observed::{JobKey, JobOutput, JobResult},
        stored::{PulledImage, ServiceState},
    },
};

/// How many of a service's pulled images stay, for a quick way back.
const IMAGES_KEPT: usize = 3;
/// An image that cannot be pulled may yet be built or loaded by hand.
const LOOK_AGAIN: Duration = Duration::from_secs(2);

impl<'a> ServicePass<'a> {
    /// The image for a new revision, as its tag stands at `since` or later.
    pub(super) fn fetch_image(
        &mut self,
        container: &Container,
        since: Timestamp,
        health: &Health,
        pass: &mut Pass<'a>,
    ) -> Option<ImageId> {
        let reference = &container.spec.image;
        // A pull that has begun is seen through, so that the image is known to be ours.
        let pull = pass.observed.jobs.get(&JobKey::Pull(reference.clone()));
        let is_pulling =
            pull.is_some_and(|pull| !matches!(pull.last, Some(JobResult::Failed { .. })));
        let mut must_pull = matches!(container.pull, Pull::Always(_))
            || (is_pulling && container.pull == Pull::Missing);
        let (mut error, mut progress) = (None, None);
        if !must_pull {
            let asked = pass.ask(
                Job::InspectImage(reference.clone()),
                since,
                Some(LOOK_AGAIN),
            );
            match asked.outcome {
                Some(JobOutput::Image(Some(id))) => return Some(id.clone()),
                Some(_) if container.pull == Pull::Never => {
                    error = Some("it is not on this host, and `pull` is `never`")
                }
                Some(_) => must_pull = true,
                // A failed pull stays in view meanwhile, or it would lose its place in the backoff.
                None if pull.is_some() && container.pull == Pull::Missing => must_pull = true,
                None => error = asked.error,
            }
        }
        if must_pull {
            let since = if container.pull == Pull::Missing {
                Timestamp::default()
            } else {
                since
            };
            let asked = pass.ask(Job::Pull(reference.clone()), since, None);
            if asked.is_new {
                self.step(pass, Action::Pull, format!("pull {reference}"));
            }
            if let Some(id) = self.take_pulled(reference, asked.outcome) {
                return Some(id);
            }
            (error, progress) = (asked.error, asked.progress);
        }
        let reference = reference.clone();
        self.wait(match error {
            Some(error) => {
                let timed_out = pass.has_come(since + health.start_timeout);
                Condition::CannotPull {
                    reference,
                    error: error.to_owned(),
                    timed_out,
                }
            }
            None => Condition::Image {
                reference,
                is_pulling: must_pull,
                progress: progress.map(str::to_owned),
            },
        });
        None
    }

    /// For `pull: always`: what the tag now stands for. A registry that is down changes nothing.
    pub(super) fn follow_tag(
        &mut self,
        container: &Container,
        interval: Duration,
        pass: &mut Pass<'a>,
    ) -> Option<ImageId> {
        let reference = container.spec.image.clone();
        let asked = pass.ask(
            Job::Pull(reference.clone()),
            Timestamp::default(),
            Some(interval),
        );
        let id = self.take_pulled(&reference, asked.outcome);
        if id.is_none() && asked.error.is_none() {
            self.wait(Condition::Image {
                reference,
                is_pulling: true,
                progress: asked.progress.map(str::to_owned),
            });
        }
        id
    }

    fn take_pulled(&mut self, reference: &str, outcome: Option<&JobOutput>) -> Option<ImageId> {
        let Some(JobOutput::Pulled { id, is_new }) = outcome else {
            return None;
        };
        if *is_new && !self.memory.pulled.iter().any(|image| image.id == *id) {
            self.memory.pulled.push(PulledImage {
                reference: reference.to_owned(),
                id: id.clone(),
            });
        }
        Some(id.clone())
    }

    pub(super) fn clean_images(&mut self, pass: &mut Pass<'a>) {
        let surplus = self.memory.pulled.len().saturating_sub(IMAGES_KEPT);
        let mut gone = Vec::new();
        for image in self.memory.pulled.iter().take(surplus) {
            let services = &pass.remembered.services;
            let in_use = pass.images_in_use.get_or_insert_with(|| {
                services
                    .values()
                    .flat_map(|memory| kept_images(memory))
                    .collect()
            });
            if in_use.contains(&image.id)
                || self
                    .wanted
                    .keys()
                    .any(|id| self.image_of(id) == Some(&image.id))
            {
                continue;
            }
            if pass
                .ask(Job::RemoveImage(image.clone()), Timestamp::default(), None)
                .outcome
                .is_some()
            {
                gone.push(image.id.clone());
            }
        }
        self.memory.pulled.retain(|image| !gone.contains(&image.id));
    }
}

/// The images that a service runs, may soon go back to, or has lately pulled.
fn kept_images(memory: &ServiceState) -> impl Iterator<Item = &ImageId> {
    let distant = memory.history.len().saturating_sub(IMAGES_KEPT - 1);
    let is_distant = move |id| {
        memory.history.iter().take(distant).any(|past| past == id)
            && !memory.active_revisions().any(|holder| holder == id)
    };
    let revisions = memory
        .revisions
        .iter()
        .filter(move |(id, _)| !is_distant(*id));
    let latest = memory
        .pulled
        .iter()
        .rev()
        .take(IMAGES_KEPT)
        .map(|image| &image.id);
    revisions
        .filter_map(|(_, revision)| revision.image_id())
        .chain(latest)
}
