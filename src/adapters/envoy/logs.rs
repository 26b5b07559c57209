//! Envoy's own log and its access log, as files that are kept within bounds.

use std::{
    fs::{self, File},
    io::{self, Read, Seek, SeekFrom},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use cutover_core::state::layout::Layout;

const MIB: u64 = 1024 * 1024;
const ACCESS_LOG_LIMIT: u64 = 10 * MIB;
const OLDER_ACCESS_LOGS: u32 = 3;
const ENVOY_LOG_LIMIT: u64 = 2 * MIB;
/// One entry can hold a whole rejected file.
const TAIL: u64 = 4 * MIB;

pub fn envoy_log(layout: &Layout) -> PathBuf {
    layout.logs().join("envoy.log")
}

/// Opens a log for appending, so that a writer follows when it is emptied.
pub fn open(path: &Path) -> io::Result<File> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    File::options()
        .create(true)
        .append(true)
        .mode(0o600)
        .open(path)
}

/// What was written after `offset`, or the end of that if it is long.
pub fn since(path: &Path, offset: u64) -> io::Result<String> {
    let mut file = File::open(path)?;
    let size = file.metadata()?.len();
    let offset = if offset > size { 0 } else { offset };
    file.seek(SeekFrom::Start(offset.max(size.saturating_sub(TAIL))))?;
    let mut bytes = Vec::new();
    file.take(TAIL).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// Bounds both logs. True if Envoy must be told to reopen the access log, which stays so until
/// it has.
pub fn rotate(layout: &Layout) -> io::Result<bool> {
    let size = |path: &Path| fs::metadata(path).map_or(0, |file| file.len());
    let access = layout.access_log();
    let older = |age: u32| access.with_added_extension(age.to_string());
    if size(&access) > ACCESS_LOG_LIMIT {
        for age in (1..OLDER_ACCESS_LOGS)
            .rev()
            .filter(|age| older(*age).exists())
        {
            fs::rename(older(age), older(age + 1))?;
        }
        fs::rename(&access, older(1))?;
    }

    // This one is Envoy's standard error, which it cannot reopen.
    let own = envoy_log(layout);
    if size(&own) > ENVOY_LOG_LIMIT {
        // On a full disk the copy fails, and emptying the log matters all the more.
        let copied = fs::copy(&own, own.with_added_extension("1"));
        open(&own)?.set_len(0)?;
        copied?;
    }
    Ok(!access.exists() && older(1).exists())
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn three_older_access_logs_are_kept_and_reopening_is_asked_for_until_it_is_done() {
        let dir = tempfile::tempdir().unwrap();
        let layout = Layout::new(dir.path().to_owned());
        let access = layout.access_log();
        for round in 1..=5 {
            let log = open(&access).unwrap();
            assert!(!rotate(&layout).unwrap());
            log.set_len(ACCESS_LOG_LIMIT + round).unwrap();
            assert!(rotate(&layout).unwrap() && rotate(&layout).unwrap());
        }
        let round =
            |age| Some(access.with_added_extension(age).metadata().ok()?.len() - ACCESS_LOG_LIMIT);
        assert_eq!(
            ["1", "2", "3", "4"].map(round),
            [Some(5), Some(4), Some(3), None]
        );
    }

    #[test]
    fn envoys_own_log_is_emptied_under_its_writer() {
        let dir = tempfile::tempdir().unwrap();
        let layout = Layout::new(dir.path().to_owned());
        let path = envoy_log(&layout);
        let mut log = open(&path).unwrap();
        log.write_all(&vec![b'x'; ENVOY_LOG_LIMIT as usize + 1])
            .unwrap();
        assert!(!rotate(&layout).unwrap());
        log.write_all(b"later").unwrap();
        assert_eq!(fs::read_to_string(&path).unwrap(), "later");
        assert_eq!(
            path.with_added_extension("1").metadata().unwrap().len(),
            ENVOY_LOG_LIMIT + 1
        );
    }
}
