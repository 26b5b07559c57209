//! File operations that several adapters need: optional files, private directories and secrets.

use std::{
    fs::{DirBuilder, File},
    io::{self, Read},
    os::unix::fs::DirBuilderExt,
    path::Path,
};

use cutover_core::yaml::decode;

const MAX_SECRET_BYTES: usize = 64 << 10;

/// Turns a "no such file" error into `None`. Every other error stays an error.
pub fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// Creates a directory and its missing parents with mode 0700. An existing one keeps its mode.
pub fn create_private_dir(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Reads a token or a password from a file that holds it on one line.
///
/// The file may be UTF-8 or UTF-16, with a byte order mark, blank lines and either line ending,
/// because editors add those. An error never quotes the content.
pub fn read_secret(path: &Path) -> Result<String, String> {
    read_single_line(path)
        .map_err(|why| format!("cannot use the secret in {}: {why}", path.display()))
}

fn read_single_line(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| {
            file.take(MAX_SECRET_BYTES as u64 + 1)
                .read_to_end(&mut bytes)
        })
        .map_err(|error| error.to_string())?;
    if bytes.len() > MAX_SECRET_BYTES {
        return Err(format!("it is larger than {} KiB", MAX_SECRET_BYTES >> 10));
    }
    let text = decode(&bytes).map_err(|finding| finding.message)?;
    let mut lines = text.lines().filter(|line| !line.trim().is_empty());
    match (lines.next(), lines.next()) {
        (Some(line), None) => Ok(line.to_owned()),
        (Some(_), Some(_)) => Err("it has more than one line".to_owned()),
        (None, _) => Err("it is empty".to_owned()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_saved(bytes: &[u8]) -> Result<String, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        read_secret(file.path())
    }

    #[test]
    fn a_secret_is_the_same_however_it_was_saved() {
        let utf16: Vec<u8> = "\u{feff} sésame \r\n"
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect();
        let utf8 = [" sésame ", " sésame \n\n", "\u{feff} sésame \r\n"].map(str::as_bytes);
        for bytes in utf8.into_iter().chain([&utf16[..]]) {
            assert_eq!(read_saved(bytes).unwrap(), " sésame ");
        }
    }

    #[test]
    fn a_file_that_cannot_be_a_secret_is_refused_and_not_quoted() {
        let long = "hunter2".repeat(MAX_SECRET_BYTES);
        for (bytes, why) in [
            (&b"hunter2\xff"[..], "not UTF-8"),
            (b" \r\n", "empty"),
            (b"hunter2\nhunter3", "more than one line"),
            (long.as_bytes(), "larger than 64 KiB"),
        ] {
            let error = read_saved(bytes).unwrap_err();
            assert!(error.contains(why) && !error.contains("hunter2"), "{error}");
        }
    }
}
