//! The sockets and the shared memory through which an old Envoy hands over to a new one in a hot
//! restart.
//!
//! Envoy expects its predecessor to live until a fixed timer stops it. Until then it asks the
//! predecessor for the socket of each new listener, and if nobody responds it hangs and then
//! aborts. But cutover stops a predecessor as soon as it is idle. So once the handover is done, the
//! predecessor's socket is replaced by a symlink to the successor's own. The successor then
//! receives its own request, reads it as a negative reply, and binds the listener itself.
//!
//! The sockets are in a private directory, because any local user can reach the abstract sockets
//! that Envoy uses by default. The directory is next to Envoy's shared memory in /dev/shm, where it
//! has the same lifetime and a short path.

use std::{
    fs::{self, DirBuilder, File},
    io,
    os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, symlink},
    path::{Path, PathBuf},
};

use cutover_core::base::Owner;

use super::{Error, Result, command::Launch};
use crate::adapters::os::files::if_present;

/// Envoy reuses its socket names after this many epochs.
const SOCKET_NAME_SLOTS: u32 = 3;
/// The range of base ids that cutover uses. Envoy multiplies the id by ten, and the result must fit
/// a signed 32-bit number. Small ids are left for Envoys that people start themselves.
const BASE_IDS: std::ops::Range<u32> = 1_000_000..200_000_000;
/// The last 8 bytes of the shared memory hold its flags. The only flag means "still initializing".
const FLAGS_SIZE: u64 = 8;

/// Where an Envoy is in the handover, according to the files.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HandoverState {
    /// No successor has taken over its listeners.
    Active,
    /// A successor has taken over its listeners.
    Superseded,
    /// Its socket is gone, so it cannot hand over.
    Unreachable,
}

/// The hot restart files of one state directory.
#[derive(Debug)]
pub struct Handover {
    shared: PathBuf,
    folder: PathBuf,
    seed: u64,
}

impl Handover {
    pub fn new(shared_memory: &Path, owner: &Owner) -> Self {
        Self {
            shared: shared_memory.to_owned(),
            folder: shared_memory.join(format!("cutover-{owner}")),
            seed: u64::from_str_radix(owner.as_str(), 16).unwrap_or_default(),
        }
    }

    pub fn socket_prefix(&self) -> PathBuf {
        self.folder.join("envoy")
    }

    /// The file to which the Envoy of `epoch` writes its base id, just after it has set the
    /// "initializing" flag. So the file shows that this Envoy has begun to start.
    pub fn start_marker(&self, epoch: u32) -> PathBuf {
        self.folder.join(format!("began-{epoch}"))
    }

    /// Prepares a cold start, and returns a base id that no other Envoy has.
    pub fn reset(&self) -> Result<u32> {
        self.remove()?;
        DirBuilder::new()
            .mode(0o700)
            .create(&self.folder)
            .map_err(Error::file("create", &self.folder))?;
        let first = BASE_IDS.start + (self.seed % u64::from(BASE_IDS.end - BASE_IDS.start)) as u32;
        Ok((first..BASE_IDS.end)
            .find(|id| !self.segment(*id).exists())
            .unwrap_or(first))
    }

    /// Removes the folder and the shared memory. No Envoy of ours may be running.
    pub fn remove(&self) -> Result<()> {
        if self.is_private()
            && let Ok(text) = fs::read_to_string(self.start_marker(0))
            && let Ok(base_id) = text.trim().parse()
        {
            self.remove_segment(base_id)?;
        }
        if_present(fs::remove_dir_all(&self.folder))
            .map(drop)
            .map_err(Error::file("remove", &self.folder))
    }

    pub fn remove_segment(&self, base_id: u32) -> Result<()> {
        remove_file(&self.segment(base_id))
    }

    /// Whether all the files that a hot restart of `current` needs are still there.
    pub fn is_possible(&self, current: &Launch) -> bool {
        self.is_private()
            && self.segment(current.base_id).exists()
            && self.state(current.base_id, current.epoch) == HandoverState::Active
    }

    /// Prepares a hot restart, by clearing what a failed successor of `current` left. Envoy never
    /// clears the "initializing" flag of a process that died, and every later successor would
    /// refuse to start.
    pub fn prepare(&self, current: &Launch) -> Result<()> {
        let next = current.epoch.saturating_add(1);
        remove_file(&self.start_marker(next))?;
        remove_file(&self.socket("parent", current.base_id, next))?;
        let path = self.segment(current.base_id);
        let clear_flags =
            |file: File| file.write_all_at(&[0; FLAGS_SIZE as usize], flags_offset(&file)?);
        File::options()
            .write(true)
            .open(&path)
            .and_then(clear_flags)
            .map_err(Error::file("write", &path))
    }

    pub fn state(&self, base_id: u32, epoch: u32) -> HandoverState {
        // The marker file is checked a second time, because `prepare` may have removed it and
        // cleared the flag in between.
        let successor_started = || self.start_marker(epoch.saturating_add(1)).exists();
        match fs::symlink_metadata(self.socket("parent", base_id, epoch)) {
            Err(_) => HandoverState::Unreachable,
            Ok(socket) if socket.is_symlink() => HandoverState::Superseded,
            Ok(_) if successor_started() && self.is_initialized(base_id) && successor_started() => {
                HandoverState::Superseded
            }
            Ok(_) => HandoverState::Active,
        }
    }

    /// Lets `current`, which has taken over, outlive its predecessor, by replacing the
    /// predecessor's socket as the module's documentation describes.
    pub fn release(&self, current: &Launch) -> Result<()> {
        let Some(previous) = current.epoch.checked_sub(1) else {
            return Ok(());
        };
        let socket = self.socket("parent", current.base_id, previous);
        if socket.is_symlink() || !self.is_private() {
            return Ok(());
        }
        let link = self.folder.join("link");
        remove_file(&link)?;
        symlink(self.socket("child", current.base_id, current.epoch), &link)
            .and_then(|()| fs::rename(&link, &socket))
            .map_err(Error::file("replace", &socket))
    }

    fn is_initialized(&self, base_id: u32) -> bool {
        let mut flags = [0; FLAGS_SIZE as usize];
        let read = |file: File| file.read_exact_at(&mut flags, flags_offset(&file)?);
        File::open(self.segment(base_id)).and_then(read).is_ok()
            && u64::from_ne_bytes(flags) & 1 == 0
    }

    /// Whether the directory exists and belongs to this user. Anyone can create a directory of this
    /// name in /dev/shm, so one that is not ours is never used.
    fn is_private(&self) -> bool {
        fs::symlink_metadata(&self.folder).is_ok_and(|folder| {
            folder.is_dir() && folder.uid() == rustix::process::geteuid().as_raw()
        })
    }

    fn socket(&self, role: &str, base_id: u32, epoch: u32) -> PathBuf {
        self.folder.join(format!(
            "envoy_{role}_{base_id}{}",
            epoch % SOCKET_NAME_SLOTS
        ))
    }

    fn segment(&self, base_id: u32) -> PathBuf {
        self.shared.join(format!("envoy_shared_memory_{base_id}0"))
    }
}

fn flags_offset(segment: &File) -> io::Result<u64> {
    segment
        .metadata()?
        .len()
        .checked_sub(FLAGS_SIZE)
        .ok_or_else(|| io::ErrorKind::UnexpectedEof.into())
}

fn remove_file(path: &Path) -> Result<()> {
    if_present(fs::remove_file(path))
        .map(drop)
        .map_err(Error::file("remove", path))
}

#[cfg(test)]
mod tests {
    use super::{super::command::tests::launch, *};

    /// Writes the files of an Envoy that is still initializing, or has finished.
    fn envoy(handover: &Handover, base_id: u32, epoch: u32, initializing: bool) {
        fs::write(
            handover.segment(base_id),
            [[9; 8], u64::from(initializing).to_ne_bytes()].concat(),
        )
        .unwrap();
        fs::write(handover.socket("parent", base_id, epoch), "").unwrap();
        fs::write(handover.start_marker(epoch), base_id.to_string()).unwrap();
    }

    fn serving() -> (tempfile::TempDir, Handover) {
        let shared = tempfile::tempdir().unwrap();
        let handover = Handover::new(shared.path(), &"0123456789ab".into());
        handover.reset().unwrap();
        envoy(&handover, 7, 0, false);
        (shared, handover)
    }

    #[test]
    fn an_envoy_is_active_until_its_successor_has_initialized() {
        let (_shared, handover) = serving();
        envoy(&handover, 7, 1, true);
        assert_eq!(handover.state(7, 0), HandoverState::Active);
        envoy(&handover, 7, 1, false);
        assert_eq!(handover.state(7, 0), HandoverState::Superseded);
        handover.release(&launch(1)).unwrap();
        envoy(&handover, 7, 2, true);
        assert_eq!(handover.state(7, 0), HandoverState::Superseded);
    }

    #[test]
    fn no_owner_gets_a_base_id_that_overflows_in_envoy() {
        let shared = tempfile::tempdir().unwrap();
        for owner in (0..100).map(|seed| cutover_core::base::digest([seed], 12)) {
            let base_id = Handover::new(shared.path(), &owner.as_str().into())
                .reset()
                .unwrap();
            assert!(
                i32::try_from(u64::from(base_id) * 10 + u64::from(SOCKET_NAME_SLOTS)).is_ok(),
                "{owner}"
            );
        }
    }

    #[test]
    fn a_failed_successor_is_forgotten() {
        let (_shared, handover) = serving();
        envoy(&handover, 7, 1, true);
        handover.prepare(&launch(0)).unwrap();
        assert_eq!(
            fs::read(handover.segment(7)).unwrap(),
            [[9; 8], [0; 8]].concat()
        );
        assert_eq!(handover.state(7, 0), HandoverState::Active);
    }

    #[test]
    fn the_shared_memory_of_another_envoy_is_neither_used_nor_removed() {
        let (shared, handover) = serving();
        let taken = handover.reset().unwrap();
        fs::write(handover.segment(taken), "").unwrap();
        let free = handover.reset().unwrap();
        assert_ne!(free, taken);
        envoy(&handover, free, 0, false);
        handover.remove().unwrap();
        let left: Vec<_> = fs::read_dir(shared.path())
            .unwrap()
            .map(|entry| entry.unwrap().path())
            .collect();
        assert_eq!(left, [handover.segment(taken)]);
    }
}
