//! The head: which release each host should run. It does not grow with the number of hosts.

use std::{collections::BTreeMap, fmt, time::Duration};

use cutover_core::base::ServiceName;
use serde::{Deserialize, Serialize};

use super::{
    Error, Fleet,
    format::{decode, encode},
    keys,
    waves::Tickets,
};
use crate::adapters::kv::{Entry, Seen, Version, Write};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Head {
    pub latest: Record,
    /// The last release before `latest` that finished.
    pub before: Option<Record>,
}

/// One line of the history.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub number: u64,
    /// Unique even where a number is used again, as after the store has been restored.
    pub id: String,
    pub by: String,
    /// In RFC 3339.
    pub at: String,
    pub message: String,
    pub changes: String,
    /// Of the chunks together.
    pub digest: String,
    pub chunks: usize,
    /// The release that `fleet rollback` has published again as this one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restores: Option<u64>,
    #[serde(flatten)]
    pub stage: Stage,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "stage", rename_all = "camelCase")]
pub enum Stage {
    Rolling(Rolling),
    /// It is for every host. If `hurried`, they skip the steps of their own rollouts: a latecomer has
    /// nothing left to prove, and may have no traffic to prove it with.
    Finished {
        hurried: bool,
    },
    Failed {
        reason: String,
    },
    /// Another was published before its waves had finished.
    Superseded,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Rolling {
    /// The last one that is open, counted from 1.
    pub wave: u32,
    pub waves: u32,
    pub pace: Pace,
    pub promoted: BTreeMap<ServiceName, Promotion>,
    /// The hosts that have been moved up to an earlier wave, in place of ones that were skipped.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub substitutes: BTreeMap<String, u32>,
    /// How long a host may be stalled, if not for the default time.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub patience: Option<Duration>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Pace {
    #[default]
    Running,
    Paused,
    /// Running, and a host that has paused its rollouts is to resume them.
    Resumed,
}

/// A service's rollout is approved up to `step` on every host. The hosts of the waves up to `wave`
/// also cut that step short; later ones hold it and judge it as usual.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Promotion {
    pub step: usize,
    pub wave: u32,
}

/// A person's command.
#[derive(Clone, Debug)]
pub enum Instruction {
    /// With the step at which each service's rollouts are held. If there is none, the next wave opens.
    Promote(BTreeMap<ServiceName, usize>),
    Finish,
    Abort {
        by: String,
    },
    Pause,
    Resume,
}

impl Head {
    /// The last release that finished.
    pub fn good(&self) -> Option<&Record> {
        if matches!(self.latest.stage, Stage::Finished { .. }) {
            Some(&self.latest)
        } else {
            self.before.as_ref()
        }
    }

    /// The release for a host of this wave, or of none. A host that gets `None` keeps what it has.
    pub fn assigned(&self, wave: Option<u32>) -> Option<&Record> {
        match (&self.latest.stage, wave) {
            (Stage::Rolling(rolling), Some(wave)) if wave <= rolling.wave => Some(&self.latest),
            _ => self.good(),
        }
    }

    pub(super) fn from_entry(entry: Option<&Entry>) -> Result<Option<Self>, Error> {
        entry
            .map(|entry| decode(&format!("the key {}", keys::HEAD), &entry.value))
            .transpose()
    }

    /// From [`Fleet::follow_head`].
    pub fn from_seen(seen: &Seen) -> Result<Option<Self>, Error> {
        Self::from_entry(entry_in(seen, keys::HEAD))
    }

    /// The history always has the latest release as the head does.
    pub(super) fn writes(&self) -> Vec<Write> {
        vec![
            Write::Put(keys::HEAD.into(), encode(self)),
            self.latest.write(),
        ]
    }
}

/// One key out of a watch of [`keys::TOP`].
pub(super) fn entry_in<'a>(seen: &'a Seen, key: &str) -> Option<&'a Entry> {
    seen.listing.as_ref()?.get(keys::within(keys::TOP, key))
}

impl Record {
    /// The wave of a host that was published with this ticket.
    pub fn wave_of(&self, host: &str, ticket: Option<u32>) -> Option<u32> {
        match &self.stage {
            Stage::Rolling(rolling) => rolling.substitutes.get(host).copied().or(ticket),
            _ => ticket,
        }
    }

    pub(super) fn write(&self) -> Write {
        Write::Put(keys::history(self.number), encode(self))
    }
}

impl Rolling {
    pub fn is_open_to(&self, host: &str, tickets: &Tickets) -> bool {
        self.substitutes
            .get(host)
            .or(tickets.get(host))
            .is_some_and(|wave| *wave <= self.wave)
    }

    pub(super) fn next_wave(&self) -> Stage {
        if self.wave < self.waves {
            Stage::Rolling(Self {
                wave: self.wave + 1,
                ..self.clone()
            })
        } else {
            Stage::Finished { hurried: true }
        }
    }
}

impl Stage {
    /// `None` if the instruction makes no sense at this stage.
    pub(super) fn after(&self, instruction: &Instruction) -> Option<Self> {
        let Self::Rolling(rolling) = self else {
            return matches!(instruction, Instruction::Finish)
                .then_some(Self::Finished { hurried: true });
        };
        let mut rolling = rolling.clone();
        match instruction {
            Instruction::Finish => return Some(Self::Finished { hurried: true }),
            Instruction::Abort { by } => {
                return Some(Self::Failed {
                    reason: format!("aborted by {by}"),
                });
            }
            Instruction::Promote(steps) => {
                if rolling.pace == Pace::Paused {
                    rolling.pace = Pace::Resumed;
                }
                if steps.is_empty() {
                    return Some(rolling.next_wave());
                }
                for (service, step) in steps {
                    let step = rolling
                        .promoted
                        .get(service)
                        .map_or(*step, |earlier| earlier.step.max(*step));
                    rolling.promoted.insert(
                        service.clone(),
                        Promotion {
                            step,
                            wave: rolling.wave,
                        },
                    );
                }
            }
            Instruction::Pause => rolling.pace = Pace::Paused,
            Instruction::Resume => rolling.pace = Pace::Resumed,
        }
        Some(Self::Rolling(rolling))
    }
}

/// Follows "release 7".
impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rolling(Rolling {
                wave,
                waves,
                pace: Pace::Paused,
                ..
            }) => {
                write!(f, "is paused in wave {wave} of {waves}")
            }
            Self::Rolling(Rolling { wave, waves, .. }) => write!(f, "is in wave {wave} of {waves}"),
            Self::Finished { .. } => f.write_str("is in force"),
            Self::Failed { reason } => write!(f, "has failed: {reason}"),
            Self::Superseded => f.write_str("was superseded"),
        }
    }
}

impl Fleet {
    pub async fn state(&self) -> Result<Option<Head>, Error> {
        Ok(self.versioned_head().await?.0)
    }

    pub(super) async fn versioned_head(&self) -> Result<(Option<Head>, Version), Error> {
        let entry = self.store.get(keys::HEAD).await?;
        Ok((
            Head::from_entry(entry.as_ref())?,
            Version::of(entry.as_ref()),
        ))
    }

    pub fn follow_head(&self) -> tokio::sync::watch::Receiver<Seen> {
        self.store.follow(keys::TOP)
    }

    /// The latest first. A damaged line is left out.
    pub async fn history(&self) -> Result<Vec<Record>, Error> {
        let listing = self.store.list(keys::HISTORY).await?;
        Ok(listing
            .iter()
            .rev()
            .filter_map(|(key, entry)| decode(key, &entry.value).ok())
            .collect())
    }

    /// Carries out an instruction that was given in view of `seen`, and returns the head after it.
    pub async fn steer(&self, seen: &Head, instruction: &Instruction) -> Result<Head, Error> {
        let (number, intended) = (seen.latest.number, seen.latest.stage.after(instruction));
        loop {
            let (head, version) = self.versioned_head().await?;
            let mut head = head
                .filter(|head| head.latest.id == seen.latest.id)
                .ok_or_else(|| {
                    Error::Refused(format!(
                        "release {number} has just been replaced; look at `fleet status` again"
                    ))
                })?;
            if intended.as_ref() == Some(&head.latest.stage) {
                return Ok(head);
            }
            // It would approve something that the person has not seen.
            if matches!(instruction, Instruction::Promote(_)) && head != *seen {
                let stage = head.latest.stage;
                return Err(Error::Refused(format!(
                    "release {number} has just moved on, and {stage}"
                )));
            }
            head.latest.stage = head.latest.stage.after(instruction).ok_or_else(|| {
                Error::Refused(format!(
                    "no release is under way; release {number} {}",
                    head.latest.stage
                ))
            })?;
            if self
                .store
                .commit(&[(keys::HEAD, version)], head.writes())
                .await?
            {
                return Ok(head);
            }
        }
    }
}
