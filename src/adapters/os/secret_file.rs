//! A token or a password that is kept in a file.

use std::{fs::File, io::Read, path::Path};

use cutover_core::yaml::decode;

const LARGEST: usize = 64 << 10;

/// Its one line, however an editor saved it. An error never quotes it.
pub fn read(path: &Path) -> Result<String, String> {
    line(path).map_err(|why| format!("cannot use the secret in {}: {why}", path.display()))
}

fn line(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(LARGEST as u64 + 1).read_to_end(&mut bytes))
        .map_err(|error| error.to_string())?;
    if bytes.len() > LARGEST {
        return Err(format!("it is larger than {} KiB", LARGEST >> 10));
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
        read(file.path())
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
        let long = "hunter2".repeat(LARGEST);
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
