//! The history of what changed and why: JSON lines in two files of bounded size.

use std::{
    fs::{self, OpenOptions},
    io::Write,
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::PathBuf,
};

use cutover_core::{
    base::{RevisionId, ServiceName},
    state::layout::Layout,
};
use serde::{Deserialize, Serialize};

use super::Error;
use crate::adapters::os::files::if_present;

const FORMAT: u32 = 1;
const LARGEST_FILE: u64 = 1 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    pub time: String,
    pub service: Option<ServiceName>,
    pub kind: String,
    pub revision: Option<RevisionId>,
    pub message: String,
}

#[derive(Serialize)]
struct Line<'a> {
    format: u32,
    #[serde(flatten)]
    event: &'a Event,
}

fn older(layout: &Layout) -> PathBuf {
    layout.events().with_added_extension("1")
}

pub fn append(layout: &Layout, events: &[Event]) -> Result<(), Error> {
    let path = layout.events();
    let append = || {
        if fs::metadata(&path).is_ok_and(|file| file.len() > LARGEST_FILE) {
            fs::rename(&path, older(layout))?;
        }
        let mut file = OpenOptions::new()
            .read(true)
            .append(true)
            .create(true)
            .mode(0o600)
            .open(&path)?;
        let mut text = Vec::new();
        // A line that a crash or a full disk cut short must not take the next one with it.
        let mut last = [b'\n'];
        file.read_at(&mut last, file.metadata()?.len().saturating_sub(1))?;
        text.extend((last != [b'\n']).then_some(b'\n'));
        for event in events {
            serde_json::to_writer(
                &mut text,
                &Line {
                    format: FORMAT,
                    event,
                },
            )?;
            text.push(b'\n');
        }
        file.write_all(&text)?;
        file.sync_data()
    };
    append().map_err(Error::io("write", &path))
}

/// Oldest first. A line that cannot be understood is passed over.
pub fn read_events(layout: &Layout) -> Result<Vec<Event>, Error> {
    let mut events = Vec::new();
    for path in [older(layout), layout.events()] {
        let bytes = if_present(fs::read(&path))
            .map_err(Error::io("read", &path))?
            .unwrap_or_default();
        events.extend(
            bytes
                .split(|byte| *byte == b'\n')
                .filter_map(|line| serde_json::from_slice(line).ok()),
        );
    }
    Ok(events)
}
