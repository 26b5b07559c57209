//! Reads a Compose file for `cutover init --from`, together with the files next to it that Compose
//! would read.

use std::{
    collections::BTreeMap,
    env,
    fs::{File, Metadata},
    io::{self, Read},
    os::unix::fs::MetadataExt,
    path::{self, Path, PathBuf},
};

use anyhow::Context;
use cutover_core::{
    base::Secret,
    manifest::{
        ManifestFile,
        compose::{self, Conversion, Note, PROJECT_NAME, Project},
        parse_env_file,
    },
};

/// Converts the Compose file at `path`. Also returns the file mode for the manifest, which follows
/// the Compose file's, because the manifest repeats any secret in it.
pub fn convert(path: &Path, destination: &Path) -> anyhow::Result<(Conversion, u32)> {
    let path = if path == Path::new("-") {
        Path::new("/dev/stdin")
    } else {
        path
    };
    let (bytes, metadata) =
        read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let folder = folder_of(path)?;
    let mut notes = Vec::new();
    // A pipe usually carries the output of `docker compose config`, in which the variables are
    // already filled in.
    let variables = if metadata.is_file() {
        variables(&folder, &mut notes)
    } else {
        BTreeMap::new()
    };
    notes.extend(override_of(path));
    let project = Project {
        folder_name: &folder.file_name().unwrap_or_default().to_string_lossy(),
        base: (folder_of(destination)? != folder).then_some(&folder),
        variables: &variables,
        has_file: &|name| folder.join(name).exists(),
    };
    let conversion = compose::convert(&bytes, &project).map_err(anyhow::Error::msg);
    let mut conversion =
        conversion.with_context(|| format!("cannot convert {}", path.display()))?;
    notes.append(&mut conversion.notes);
    Ok((
        Conversion {
            notes,
            ..conversion
        },
        metadata.mode() & 0o666 | 0o600,
    ))
}

fn read(path: &Path) -> io::Result<(Vec<u8>, Metadata)> {
    let file = File::open(path)?;
    let mut bytes = Vec::new();
    (&file)
        .take(ManifestFile::MAX_SIZE as u64 + 1)
        .read_to_end(&mut bytes)?;
    if bytes.len() > ManifestFile::MAX_SIZE {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    Ok((bytes, file.metadata()?))
}

/// The variables from `.env`, and the project's name if the environment sets it.
fn variables(folder: &Path, notes: &mut Vec<Note>) -> BTreeMap<String, Secret> {
    let file = folder.join(".env");
    let parsed = file
        .is_file()
        .then(|| parse_env_file(&read(&file).ok()?.0).ok());
    if matches!(parsed, Some(None)) {
        let message =
            format!("cannot be read; if it sets {PROJECT_NAME}, the volumes' names are wrong");
        notes.push(Note {
            key: ".env".to_owned(),
            message,
        });
    }
    let mut variables = parsed.flatten().unwrap_or_default();
    if let Ok(name) = env::var(PROJECT_NAME) {
        variables.insert(PROJECT_NAME.to_owned(), name.as_str().into());
    }
    variables
}

/// A note about the override file, if there is one. Compose merges that file automatically, and
/// cutover does not.
fn override_of(path: &Path) -> Option<Note> {
    let names = ["override.yaml", "override.yml"].map(|extension| path.with_extension(extension));
    Some(Note {
        key: names
            .iter()
            .find(|name| name.exists())?
            .display()
            .to_string(),
        message: "is not read; to merge it, convert the output of `docker compose config`"
            .to_owned(),
    })
}

/// The folder of `file`. For a pipe, such as `/dev/stdin`, that is the working directory.
fn folder_of(file: &Path) -> io::Result<PathBuf> {
    let file = path::absolute(if file.starts_with("/dev") {
        Path::new("-")
    } else {
        file
    })?;
    let folder = file.parent().unwrap_or(&file);
    Ok(folder.canonicalize().unwrap_or_else(|_| folder.to_owned()))
}
