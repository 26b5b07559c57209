//! Envoy as a program on the host.

use std::{
    ffi::OsString,
    fs::{self, File},
    io::{self, Read, Seek, SeekFrom},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Stdio,
};

use cutover_core::base::digest;
use tokio::process::Command;

use super::{Error, Result, detach, program::Answer};

const SAMPLE: u64 = 16 * 1024;

pub fn on_path(name: &Path) -> Option<PathBuf> {
    let runs = |path: &PathBuf| {
        fs::metadata(path)
            .is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
    };
    std::env::split_paths(&std::env::var_os("PATH")?)
        .map(|folder| folder.join(name))
        .find(runs)
}

/// Makes `path` independent of the working directory. A bare name may be one on PATH.
pub fn locate(path: PathBuf) -> PathBuf {
    let bare = path.components().count() == 1 && !path.exists();
    let path = bare.then(|| on_path(&path)).flatten().unwrap_or(path);
    std::path::absolute(&path).unwrap_or(path)
}

/// Stands for the content. Hashing 100 MB would delay every start, so it covers the size and
/// both ends; the first holds the build id, which the linker derives from the whole.
pub fn fingerprint(path: &Path) -> Result<String> {
    let sample = || {
        let mut file = File::open(path)?;
        let size = file.metadata()?.len();
        let mut bytes = size.to_le_bytes().to_vec();
        for offset in [0, size.saturating_sub(SAMPLE)] {
            file.seek(SeekFrom::Start(offset))?;
            (&file).take(SAMPLE).read_to_end(&mut bytes)?;
        }
        Ok(bytes)
    };
    Ok(digest(sample().map_err(unusable(path))?, 16))
}

pub async fn ask(path: &Path, arguments: &[OsString]) -> Result<Answer> {
    let mut command = Command::new(path);
    command
        .args(arguments)
        .current_dir("/")
        .stdin(Stdio::null())
        .kill_on_drop(true);
    let output = command.output().await.map_err(unusable(path))?;
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    Ok(Answer {
        success: output.status.success(),
        text,
    })
}

pub async fn launch(path: &Path, arguments: &[OsString], log: File) -> Result<u32> {
    let mut command = Command::new(path);
    command.args(arguments);
    detach::spawn(command, log).await.map_err(unusable(path))
}

fn unusable(path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |source| Error::Binary {
        path: path.to_owned(),
        source,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fingerprint_follows_the_content_and_not_the_file() {
        let of = |content: &[u8]| {
            let file = tempfile::NamedTempFile::new().unwrap();
            fs::write(&file, content).unwrap();
            fingerprint(file.path()).unwrap()
        };
        let body = vec![0; 100_000];
        let original = of(&[b"a", &body[..], b"a"].concat());
        assert_eq!(original, of(&[b"a", &body[..], b"a"].concat()));
        assert_ne!(original, of(&[b"b", &body[..], b"a"].concat()));
        assert_ne!(original, of(&[b"a", &body[..], b"b"].concat()));
        assert_ne!(original, of(&[b"a", &body[1..], b"a"].concat()));
    }
}
