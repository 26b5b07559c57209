//! Storing a release: its chunks and its waves first, where no host looks, and then the head.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, SystemTime},
};

use cutover_core::manifest::{Outline, Texts, View};

use super::{
    Error, Fleet, Head, HostReports, Member, Record, Stage,
    agent::HookResult,
    format::{decode, encode},
    head::Rolling,
    keys,
    release::digest_of,
    shorten,
    waves::{Changed, Tickets, Waves},
};
use crate::adapters::{
    kv::{LARGEST_VALUE, Version, Write},
    os::system,
};

/// How many releases the history holds, beside the last good one.
pub const HISTORY_LENGTH: u64 = 20;
const LARGEST_RELEASE: usize = 32 << 20;
/// How long a host that has gone silent stays in `fleet status`.
const MOURNING: Duration = Duration::from_secs(24 * 3600);

/// Manifests that have been checked, and how they are to reach the hosts.
pub struct Proposal {
    pub texts: Arc<Texts>,
    /// With `None`, it is in force on every host at once, and no failure turns it back.
    pub waves: Option<Waves>,
    /// How long a host may be stalled, if not for the default time.
    pub patience: Option<Duration>,
    /// The earlier release that this is.
    pub restores: Option<u64>,
    pub by: String,
    pub message: String,
}

/// A proposal, worked out against one state of the fleet.
pub struct Draft {
    pub head: Head,
    pub tickets: Tickets,
    replaces: Option<Record>,
    version: Version,
    bytes: bytes::Bytes,
}

pub enum Publication {
    New(Head, Tickets),
    /// The latest release has the same text, and has not failed.
    Already(Head),
}

impl Fleet {
    /// Writes nothing.
    pub async fn draft(&self, proposal: &Proposal, census: &HostReports) -> Result<Draft, Error> {
        let bytes = encode(&proposal.texts);
        if bytes.len() > LARGEST_RELEASE {
            return Err(Error::Refused(format!(
                "a release can hold {} MiB of manifests",
                LARGEST_RELEASE >> 20
            )));
        }
        let (old, version) = match self.versioned_head().await {
            // Publishing is how a damaged store is mended.
            Err(Error::Damaged(_)) => (
                None,
                Version::of(self.store.get(keys::HEAD).await?.as_ref()),
            ),
            head => head?,
        };
        let good = old.as_ref().and_then(Head::good);
        let before = match good {
            Some(good) => match self.release(good).await {
                Err(Error::Damaged(_)) => Arc::default(),
                release => release?.texts,
            },
            None => Arc::default(),
        };
        let last = match &old {
            Some(old) => old.latest.number,
            None => self
                .history()
                .await?
                .first()
                .map_or(0, |record| record.number),
        };
        let outlines = [Outline::of(&before), Outline::of(&proposal.texts)];
        let (changed, silent) = changed_hosts([&before, &proposal.texts], &outlines, census)?;
        // They may only be cut off from the store, and would all take it untried on their return.
        if changed.is_empty()
            && proposal.waves.as_ref().is_some_and(Waves::is_staged)
            && let Some(name) = silent.first()
        {
            return Err(Error::Refused(format!(
                "every host that this release changes is silent, such as {name}, so none can try it first; \
                 wait for them, or give it to all at once with --waves 100%"
            )));
        }
        let is_proven = outlines[0].objects == outlines[1].objects
            && good.is_some_and(|good| good.stage == Stage::Finished { hurried: true });
        let tickets = proposal
            .waves
            .as_ref()
            .map(|waves| waves.assign(changed))
            .unwrap_or_default();
        let number = last.saturating_add(1);
        let latest = Record {
            number,
            id: format!("{number}-{:012x}", fastrand::u64(..1 << 48)),
            by: shorten(&proposal.by),
            at: system::rfc3339(system::now()),
            message: shorten(&proposal.message),
            changes: shorten(&changes(&outlines)),
            digest: digest_of(&bytes),
            chunks: bytes.len().div_ceil(LARGEST_VALUE),
            restores: proposal.restores,
            stage: match tickets.values().max() {
                Some(&waves) => Stage::Rolling(Rolling {
                    wave: 1,
                    waves,
                    patience: proposal.patience,
                    ..Rolling::default()
                }),
                // With no host to try it, each must try it for itself.
                None => Stage::Finished {
                    hurried: proposal.waves.is_none() || is_proven,
                },
            },
        };
        let head = Head {
            latest,
            before: good.cloned(),
        };
        Ok(Draft {
            head,
            tickets,
            replaces: old.map(|old| old.latest),
            version,
            bytes,
        })
    }

    /// Of two publishers that begin from the same release, one is refused.
    pub async fn publish(
        &self,
        proposal: &Proposal,
        census: &HostReports,
    ) -> Result<Publication, Error> {
        let mut draft = self.draft(proposal, census).await?;
        if draft.is_repeat()
            && let Some(head) = self.state().await?
            && self.release(&head.latest).await.is_ok()
        {
            return Ok(Publication::Already(head));
        }
        let number = draft.head.latest.number;
        while !self.commit(&draft).await? {
            // If only the waves of the earlier release have moved on, the base is all that changes.
            draft = self.draft(proposal, census).await?;
            if draft.head.latest.number != number {
                let by = draft.replaces.map(|record| record.by).unwrap_or_default();
                return Err(Error::Refused(format!(
                    "{by} has just published release {number}, so this one is not published"
                )));
            }
        }
        if let Err(error) = self.tidy(&draft, census).await {
            tracing::warn!("old releases are left until the next publish: {error}");
        }
        Ok(Publication::New(draft.head, draft.tickets))
    }

    async fn commit(&self, draft: &Draft) -> Result<bool, Error> {
        let Record { id, number, .. } = &draft.head.latest;
        let mark = format!("{}{id}", keys::DRAFTS);
        self.store
            .write(&[Write::Put(mark.clone(), encode(number))])
            .await?;
        for (index, chunk) in draft.bytes.chunks(LARGEST_VALUE).enumerate() {
            self.store
                .write(&[Write::Put(
                    format!("{}{index}", keys::chunks(id)),
                    draft.bytes.slice_ref(chunk),
                )])
                .await?;
        }
        let tickets = draft
            .tickets
            .iter()
            .map(|(name, wave)| Write::Put(keys::tickets(id) + name, encode(wave)));
        self.store.write(&tickets.collect::<Vec<_>>()).await?;

        let mut writes = draft.head.writes();
        writes.push(Write::Delete(mark));
        if let Some(record) = draft
            .replaces
            .as_ref()
            .filter(|record| matches!(record.stage, Stage::Rolling(_)))
        {
            writes.push(
                Record {
                    stage: Stage::Superseded,
                    ..record.clone()
                }
                .write(),
            );
        }
        let outcome = self
            .store
            .commit(&[(keys::HEAD, draft.version)], writes)
            .await;
        if matches!(outcome, Ok(true)) {
            return Ok(true);
        }
        // The answer may have been lost after the head was written.
        match (self.history().await, outcome) {
            (Ok(history), _) if history.iter().any(|record| record.id == *id) => Ok(true),
            (Ok(_), Ok(_)) => {
                self.store.write(&discard(id)).await?;
                Ok(false)
            }
            (Err(error), _) => Err(unsure(*number, &error)),
            (_, Err(error)) => Err(unsure(*number, &error.into())),
        }
    }

    /// Deletes what nothing refers to any more.
    async fn tidy(&self, draft: &Draft, census: &HostReports) -> Result<(), Error> {
        let Head { latest, before } = &draft.head;
        let is_old = |number: u64| number.saturating_add(HISTORY_LENGTH) <= latest.number;
        let mut writes: Vec<_> = draft
            .replaces
            .iter()
            .map(|old| Write::DeleteUnder(keys::tickets(&old.id)))
            .collect();
        for record in self.history().await? {
            if is_old(record.number) && before.as_ref().is_none_or(|good| good.id != record.id) {
                writes.extend(discard(&record.id));
                writes.push(Write::Delete(keys::history(record.number)));
            }
        }
        for (id, entry) in self.store.list(keys::DRAFTS).await? {
            if decode(&id, &entry.value).is_ok_and(|number: u64| number <= latest.number) {
                writes.extend(discard(&id));
            }
        }
        let texts: Texts = decode("the release", &draft.bytes)?;
        let views = Outline::of(&texts)
            .samples()
            .into_iter()
            .map(|host| View::of(&texts, &host));
        let recipes: BTreeSet<_> = views.flat_map(|view| view.recipes.into_values()).collect();
        for (key, entry) in self.store.list(keys::HOOKS).await? {
            if decode(&key, &entry.value).is_ok_and(|hook: HookResult| {
                is_old(hook.release) && !recipes.contains(&hook.recipe)
            }) {
                writes.push(Write::Delete(format!("{}{key}", keys::HOOKS)));
            }
        }
        self.store.write(&writes).await?;

        for (name, member) in census.hosts.iter().filter(|(_, member)| has_left(member)) {
            let key = format!("{}{name}", keys::REPORTS);
            self.store
                .commit(&[(&key, member.version)], vec![Write::Delete(key.clone())])
                .await?;
        }
        Ok(())
    }
}

impl Draft {
    /// The latest release has the same text, and has not failed.
    pub fn is_repeat(&self) -> bool {
        let is_same = |old: &Record| {
            old.digest == self.head.latest.digest && !matches!(old.stage, Stage::Failed { .. })
        };
        self.replaces.as_ref().is_some_and(is_same)
    }

    /// The release that it would take the place of.
    pub fn current(&self) -> Option<&Record> {
        self.replaces
            .as_ref()
            .filter(|old| matches!(old.stage, Stage::Rolling(_)))
            .or(self.head.before.as_ref())
    }
}

fn discard(id: &str) -> [Write; 3] {
    [
        Write::DeleteUnder(keys::chunks(id)),
        Write::DeleteUnder(keys::tickets(id)),
        Write::Delete(format!("{}{id}", keys::DRAFTS)),
    ]
}

fn unsure(number: u64, error: &Error) -> Error {
    Error::Refused(format!(
        "{error}; release {number} may or may not be published, and `fleet history` will tell"
    ))
}

/// It is silent, and not expected back.
fn has_left(member: &Member) -> bool {
    let at = humantime::parse_rfc3339(&member.reported_at).unwrap_or(SystemTime::UNIX_EPOCH);
    !member.is_live && (member.report.drained || at.elapsed().is_ok_and(|age| age > MOURNING))
}

/// The hosts that read the second texts differently from the first: the live, and the silent.
fn changed_hosts(
    texts: [&Texts; 2],
    outlines: &[Outline; 2],
    census: &HostReports,
) -> Result<(Vec<Changed>, Vec<String>), Error> {
    let mut views = [BTreeMap::new(), BTreeMap::new()];
    let (mut changed, mut silent) = (Vec::new(), Vec::new());
    for (name, member) in census.hosts.iter().filter(|(_, member)| !has_left(member)) {
        let host = member.facts(name);
        let [old, new] = [0, 1].map(|side| {
            let view = views[side].entry(outlines[side].host_key(&host));
            Arc::clone(view.or_insert_with(|| Arc::new(View::of(texts[side], &host))))
        });
        if !member.is_live {
            silent.extend(
                (old.digests != new.digests && !new.digests.is_empty()).then_some(host.name),
            );
            continue;
        }
        if new.digests.is_empty() && !old.digests.is_empty() {
            return Err(Error::Refused(format!(
                "nothing in this release is for the host {name}; check `nodes`, or retire that host first"
            )));
        }
        if old.digests != new.digests {
            let (is_ingress, role, is_drained) =
                (new.is_ingress, new.role.clone(), member.report.drained);
            changed.push(Changed {
                is_ingress,
                role,
                is_drained,
                name: host.name,
            });
        }
    }
    Ok((changed, silent))
}

/// Such as "adds api; changes web, worker".
fn changes([old, new]: &[Outline; 2]) -> String {
    let mut verbs: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for name in old
        .objects
        .keys()
        .chain(new.objects.keys())
        .collect::<BTreeSet<_>>()
    {
        let verb = match (old.objects.get(name), new.objects.get(name)) {
            (None, _) => "adds",
            (_, None) => "removes",
            (old, new) if old == new => continue,
            _ => "changes",
        };
        verbs.entry(verb).or_default().push(name.as_str());
    }
    let clauses: Vec<_> = verbs
        .iter()
        .map(|(verb, names)| format!("{verb} {}", names.join(", ")))
        .collect();
    if clauses.is_empty() {
        "changes nothing".to_owned()
    } else {
        clauses.join("; ")
    }
}
