//! Hooks with `scope: fleet`: the first host to need one runs it, and the others take its result.

use std::{collections::BTreeSet, sync::Arc};

use cutover_core::{
    base::{RevisionId, digest},
    manifest::View,
    state::{
        observed::{FleetHook, HookClaim},
        status::Status,
    },
};
use futures_util::{StreamExt, stream::FuturesUnordered};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::{FleetSnapshot, Settings, Statuses, membership::Standing};
use crate::{
    adapters::kv::{Backoff, Lease, Listing, Version, Write},
    fleet::{
        Error, Release,
        format::{decode, encode},
        keys, shorten,
    },
};

/// Held under the lease of the host that runs the hook, so that another takes over if it dies.
const CLAIM: &str = "claim";
const RESULT: &str = "result";

#[derive(Debug, Serialize, Deserialize)]
pub struct HookResult {
    pub host: String,
    pub release: u64,
    pub recipe: String,
    pub failure: Option<String>,
}

/// One hook, for as long as this host waits for it or runs it.
struct Errand<'a> {
    settings: &'a Settings,
    supply: &'a watch::Sender<FleetSnapshot>,
    revision: RevisionId,
    release: u64,
    recipe: String,
    folder: String,
    /// The lease under which it has been claimed.
    claimed: Option<Lease>,
}

/// Never ends.
pub async fn take_turns(
    settings: &Settings,
    standing: watch::Receiver<Standing>,
    mut statuses: Statuses,
    supply: &watch::Sender<FleetSnapshot>,
) {
    let (mut begun, mut errands) = (BTreeSet::new(), FuturesUnordered::new());
    loop {
        let (status, release) = (
            statuses.borrow_and_update().clone(),
            supply.borrow().release.clone(),
        );
        if let Some((fleet, release)) = status
            .as_ref()
            .and_then(|status| status.fleet.as_ref())
            .zip(release)
            && fleet.release_id.as_ref() == Some(&release.id)
        {
            for hook in fleet
                .hooks
                .iter()
                .filter(|hook| hook.result.is_none() && begun.insert(hook.revision.clone()))
            {
                errands.push(
                    Errand::new(settings, supply, hook, &release)
                        .run(standing.clone(), statuses.clone()),
                );
            }
        }
        tokio::select! {
            Some(revision) = errands.next() => drop(begun.remove(&revision)),
            Ok(()) = statuses.changed() => {}
            else => return,
        }
    }
}

impl<'a> Errand<'a> {
    /// A revision's id differs between hosts that have their own secrets or names. What they have in
    /// common is the image, and the text of the version.
    fn new(
        settings: &'a Settings,
        supply: &'a watch::Sender<FleetSnapshot>,
        hook: &FleetHook,
        release: &Release,
    ) -> Self {
        let FleetHook {
            service,
            version,
            image_id,
            ..
        } = hook;
        let mut recipes = View::of(&release.texts, &settings.host).recipes;
        let recipe = recipes
            .remove(&(service.to_string(), version.to_string()))
            .unwrap_or_default();
        let folder = format!(
            "{}{}/",
            keys::HOOKS,
            digest(format!("{service}\n{version}\n{image_id}\n{recipe}"), 32)
        );
        Self {
            settings,
            supply,
            revision: hook.revision.clone(),
            release: release.number,
            recipe,
            folder,
            claimed: None,
        }
    }

    async fn run(
        mut self,
        mut standing: watch::Receiver<Standing>,
        mut statuses: Statuses,
    ) -> RevisionId {
        let (mut keys, mut backoff) = (
            self.settings.fleet.store.follow(&self.folder),
            Backoff::default(),
        );
        let result = loop {
            let hook = self.find(statuses.borrow_and_update().as_deref());
            let Some(FleetHook { result: None, .. }) = hook else {
                break hook.and_then(|hook| hook.result);
            };
            let (seen, lease) = (
                keys.borrow_and_update().clone(),
                standing.borrow_and_update().lease.clone(),
            );
            if let Some((listing, lease)) =
                seen.listing.filter(|_| seen.trouble.is_none()).zip(lease)
            {
                match self.turn(&listing, lease).await {
                    Ok(turn) => self.tell(turn),
                    Err(_) => {
                        backoff.wait().await;
                        continue;
                    }
                }
            }
            tokio::select! {
                Ok(()) = keys.changed() => {}
                Ok(()) = standing.changed() => {}
                Ok(()) = statuses.changed() => {}
                else => break None,
            }
        };
        self.tell(None);
        while self.claimed.is_some() && self.hand_in(result.clone()).await.is_err() {
            backoff.wait().await;
        }
        self.revision
    }

    fn find(&self, status: Option<&Status>) -> Option<FleetHook> {
        status?
            .fleet
            .as_ref()?
            .hooks
            .iter()
            .find(|hook| hook.revision == self.revision)
            .cloned()
    }

    /// `None` after losing a race, whose winner the watch will bring.
    async fn turn(&mut self, listing: &Listing, lease: Lease) -> Result<Option<HookClaim>, Error> {
        let name = &self.settings.host.name;
        if let Some(entry) = listing.get(RESULT) {
            let HookResult {
                host,
                release,
                failure,
                ..
            } = decode("the result of a hook", &entry.value)?;
            match failure {
                None => return Ok(Some(HookClaim::Ended(Ok(())))),
                // A later release tries again, and so does `cutover retry` on the host that ran it.
                Some(failure) if release == self.release && host != *name => {
                    return Ok(Some(HookClaim::Ended(Err(format!(
                        "failed on {host}: it {failure}"
                    )))));
                }
                Some(_) => {}
            }
        }
        if self.claimed.as_ref() == Some(&lease) {
            return Ok(Some(HookClaim::Ours));
        }
        let holder: Option<String> = listing
            .get(CLAIM)
            .map(|entry| decode("a hook's claim", &entry.value))
            .transpose()?;
        if let Some(holder) = holder.filter(|holder| holder != name) {
            return Ok(Some(HookClaim::Theirs(holder)));
        }
        let (claim, result) = (self.key(CLAIM), self.key(RESULT));
        let expected = [
            (&*claim, Version::of(listing.get(CLAIM))),
            (&*result, Version::of(listing.get(RESULT))),
        ];
        let writes = vec![
            Write::Hold(claim.clone(), encode(name), lease.clone()),
            Write::Delete(result.clone()),
        ];
        let is_won = self.settings.fleet.store.commit(&expected, writes).await?;
        self.claimed = is_won.then_some(lease);
        Ok(is_won.then_some(HookClaim::Ours))
    }

    /// With no result, the hook was no longer needed before it began.
    async fn hand_in(&self, result: Option<Result<(), String>>) -> Result<(), Error> {
        let (store, name) = (&self.settings.fleet.store, &self.settings.host.name);
        let result = result.map(|result| {
            let failure = result.err().map(|failure| shorten(&failure));
            HookResult {
                host: name.clone(),
                release: self.release,
                recipe: self.recipe.clone(),
                failure,
            }
        });
        let (claim_key, result_key) = (self.key(CLAIM), self.key(RESULT));
        loop {
            let listing = store.list(&self.folder).await?;
            let expected = [
                (&*claim_key, Version::of(listing.get(CLAIM))),
                (&*result_key, Version::of(listing.get(RESULT))),
            ];
            let writes = parting_writes(&self.folder, &listing, name, result.as_ref());
            if writes.is_empty() || store.commit(&expected, writes).await? {
                return Ok(());
            }
        }
    }

    fn key(&self, name: &str) -> String {
        format!("{}{name}", self.folder)
    }

    fn tell(&self, turn: Option<HookClaim>) {
        self.supply.send_if_modified(|supply| {
            let turns = Arc::make_mut(&mut supply.hook_claims);
            let before = match turn.clone() {
                Some(turn) => turns.insert(self.revision.clone(), turn),
                None => turns.remove(&self.revision),
            };
            before != turn
        });
    }
}

/// A host that was cut off may have lost its claim. It then leaves the new holder's alone, and its
/// failure neither ends the holder's try nor undoes a success.
fn parting_writes(
    folder: &str,
    listing: &Listing,
    host: &str,
    result: Option<&HookResult>,
) -> Vec<Write> {
    let holder = listing
        .get(CLAIM)
        .and_then(|entry| decode::<String>("a hook's claim", &entry.value).ok());
    let stored = listing
        .get(RESULT)
        .and_then(|entry| decode::<HookResult>("a hook's result", &entry.value).ok());
    let is_taken_over = holder.is_some_and(|holder| holder != host);
    let has_succeeded = stored.is_some_and(|stored| stored.failure.is_none());
    let result =
        result.filter(|result| !has_succeeded && (result.failure.is_none() || !is_taken_over));
    let release = listing.contains_key(CLAIM) && !is_taken_over;
    (release
        .then(|| Write::Delete(format!("{folder}{CLAIM}")))
        .into_iter())
    .chain(result.map(|result| Write::Put(format!("{folder}{RESULT}"), encode(result))))
    .collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::adapters::kv::Entry;

    fn ended(failure: Option<&str>) -> HookResult {
        HookResult {
            host: "a".into(),
            release: 1,
            recipe: String::new(),
            failure: failure.map(str::to_owned),
        }
    }

    #[test]
    fn a_host_that_lost_its_claim_spoils_nothing() {
        let written = |holder: Option<&str>, stored: Option<HookResult>, result: HookResult| {
            let values = [
                (CLAIM, holder.map(|holder| encode(&holder))),
                (RESULT, stored.map(|it| encode(&it))),
            ];
            let entry = |(key, value): (&str, Option<_>)| {
                Some((
                    key.to_owned(),
                    Entry {
                        value: value?,
                        version: Version::of(None),
                    },
                ))
            };
            let listing = values.into_iter().filter_map(entry).collect();
            let key = |write| match write {
                Write::Put(key, _) | Write::Delete(key) => key,
                other => panic!("{other:?}"),
            };
            parting_writes("", &listing, "a", Some(&result))
                .into_iter()
                .map(key)
                .collect::<Vec<_>>()
                .join(" ")
        };
        assert_eq!(
            written(Some("a"), None, ended(Some("failed"))),
            "claim result"
        );
        assert_eq!(written(None, None, ended(Some("failed"))), "result");
        assert_eq!(written(Some("b"), None, ended(Some("failed"))), "");
        assert_eq!(written(Some("b"), None, ended(None)), "result");
        assert_eq!(written(None, Some(ended(None)), ended(Some("failed"))), "");
        assert_eq!(
            written(None, Some(ended(Some("failed"))), ended(None)),
            "result"
        );
    }
}
