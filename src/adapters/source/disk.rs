//! Reads a file whole or not at all.

use std::{
    fs::{self, File},
    io::{self, Read},
    os::{fd::AsRawFd, unix::fs::OpenOptionsExt},
    path::Path,
    time::Duration,
};

use cutover_core::yaml::Problem;

use super::writers::Writers;

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("a writer has it open")]
    BeingWritten,
    #[error("it does not exist")]
    Missing,
    #[error("it is not a regular file")]
    NotRegular,
    #[error("it is larger than {} MiB", .0 >> 20)]
    TooLarge(usize),
    #[error(transparent)]
    Io(io::Error),
}

impl From<io::Error> for ReadError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::NotFound => Self::Missing,
            // Opening gives this while another process holds a write lease.
            io::ErrorKind::WouldBlock => Self::BeingWritten,
            _ => Self::Io(error),
        }
    }
}

impl ReadError {
    pub fn hint(&self) -> &'static str {
        match self {
            Self::BeingWritten => "wait for the writer to close it",
            Self::Missing => "create it, or correct the path",
            Self::NotRegular => {
                "a directory, pipe or device cannot stand in for a file; `validate -f -` reads a pipe"
            }
            Self::TooLarge(_) => "check that this is the right file, or split it",
            Self::Io(_) => "check the path and its permissions",
        }
    }

    pub fn problem(&self, source: &str) -> Problem {
        Problem::new(
            source,
            &format!("cannot be read: {self}"),
            Some(self.hint()),
        )
    }
}

/// The kernel announces a new file just before its creator counts as a writer, and a close just
/// before the writer stops counting. No event follows the latter, so both are given a moment.
const SETTLING_MICROS: [u64; 8] = [50, 100, 200, 400, 1000, 3000, 10_000, 30_000];

pub fn read(path: &Path, largest: usize, writers: &Writers) -> Result<Vec<u8>, ReadError> {
    let is_fresh = || {
        let modified = fs::metadata(path).and_then(|metadata| metadata.modified());
        modified.is_ok_and(|time| {
            time.elapsed()
                .is_ok_and(|age| age < Duration::from_millis(100))
        })
    };
    for pause in SETTLING_MICROS {
        match read_once(path, largest, writers) {
            Err(ReadError::BeingWritten) if !writers.has_open(path) => {}
            Ok(bytes) if bytes.is_empty() && is_fresh() => {}
            settled => return settled,
        }
        std::thread::sleep(Duration::from_micros(pause));
    }
    read_once(path, largest, writers)
}

fn read_once(path: &Path, largest: usize, writers: &Writers) -> Result<Vec<u8>, ReadError> {
    // Merely opening a device can have effects. The second look catches a swap in between.
    if !fs::metadata(path)?.is_file() {
        return Err(ReadError::NotRegular);
    }
    let file = File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY)
        .open(path)?;
    let metadata = file.metadata()?;
    if !metadata.is_file() {
        return Err(ReadError::NotRegular);
    }
    let size = usize::try_from(metadata.len())
        .ok()
        .filter(|size| *size <= largest)
        .ok_or(ReadError::TooLarge(largest))?;
    match Lease::take(&file)? {
        Some(_lease) => read_bounded(&file, size, largest),
        None => read_unleased(&file, path, largest, writers),
    }
}

/// Goes by what the watcher saw, and by whether the file changed under the read.
pub fn read_unleased(
    file: &File,
    path: &Path,
    largest: usize,
    writers: &Writers,
) -> Result<Vec<u8>, ReadError> {
    let stamp = || {
        file.metadata()
            .map(|metadata| (metadata.len(), metadata.modified().ok()))
    };
    let (before, was_open) = (stamp()?, writers.has_open(path));
    let bytes = read_bounded(file, 0, largest)?;
    if was_open || writers.has_open(path) || stamp()? != before {
        Err(ReadError::BeingWritten)
    } else {
        Ok(bytes)
    }
}

pub fn read_bounded(
    reader: impl Read,
    expected: usize,
    largest: usize,
) -> Result<Vec<u8>, ReadError> {
    let mut bytes = Vec::with_capacity(expected + 1);
    reader.take(largest as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > largest {
        Err(ReadError::TooLarge(largest))
    } else {
        Ok(bytes)
    }
}

/// Proof that nobody has the file open for writing. A new writer waits until it is dropped.
struct Lease<'a>(&'a File);

impl<'a> Lease<'a> {
    /// `None` where leases cannot be had, as on another user's file.
    fn take(file: &'a File) -> Result<Option<Self>, ReadError> {
        const F_SETSIG: libc::c_int = 10;
        // A writer that meets the lease signals us. SIGIO would end the process; SIGURG is ignored.
        let taken = fcntl(file, F_SETSIG, libc::SIGURG)
            .and_then(|()| fcntl(file, libc::F_SETLEASE, libc::F_RDLCK));
        match taken {
            Ok(()) => Ok(Some(Self(file))),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock && !is_remote(file) => {
                Err(ReadError::BeingWritten)
            }
            Err(_) => Ok(None),
        }
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        // Closing is not enough while a child that was just forked shares the descriptor.
        let _ = fcntl(self.0, libc::F_SETLEASE, libc::F_UNLCK);
    }
}

/// NFS and SMB refuse a lease whenever the server has not delegated the file, writer or not.
fn is_remote(file: &File) -> bool {
    const NFS_CIFS_SMB2: [u32; 3] = [0x6969, 0xff53_4d42, 0xfe53_4d42];
    rustix::fs::fstatfs(file).is_ok_and(|system| NFS_CIFS_SMB2.contains(&(system.f_type as u32)))
}

#[allow(unsafe_code)]
fn fcntl(file: &File, command: libc::c_int, argument: libc::c_int) -> io::Result<()> {
    // SAFETY: the descriptor is open while `file` is borrowed, and the commands used here take an
    // integer and touch no memory.
    let result = unsafe { libc::fcntl(file.as_raw_fd(), command, argument) };
    if result == -1 {
        Err(io::Error::last_os_error())
    } else {
        Ok(())
    }
}
