//! Finding, claiming and clearing a state directory.

use std::{
    fs::{self, File, Permissions, TryLockError},
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{self, Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use cutover_core::{state::layout::Layout, xds::TableId};

use super::Error;
use crate::adapters::os::files::{create_private_dir, if_present};

/// A controller that was just killed may take a moment to let go.
const LOCK_PATIENCE: Duration = Duration::from_millis(500);

/// Held by the one process that may change the directory. The kernel releases it, so there is
/// never a stale one to clear.
pub struct Lock(#[expect(dead_code, reason = "closing it releases the lock")] File);

/// The directory need not exist.
pub fn locate(dir: &Path) -> Result<Layout, Error> {
    let absolute = path::absolute(dir).map_err(Error::io("find", dir))?;
    let resolve = |ancestor: &Path| {
        Some(
            ancestor
                .canonicalize()
                .ok()?
                .join(absolute.strip_prefix(ancestor).ok()?),
        )
    };
    let root: PathBuf = absolute
        .ancestors()
        .find_map(resolve)
        .unwrap_or(absolute.clone())
        .components()
        .collect();
    match root.to_str() {
        Some(text) if !text.contains(char::is_control) => Ok(Layout::new(root)),
        _ => Err(Error::NotText(root)),
    }
}

pub fn claim(layout: &Layout) -> Result<Lock, Error> {
    let root = layout.root();
    if let excess @ 1.. = layout.excess_length() {
        return Err(Error::TooLong {
            path: root.to_owned(),
            excess,
        });
    }
    let marker = fs::metadata(layout.marker()).ok();
    // Another user would not see the first one's Envoy, and would leave records that it cannot read.
    if let Some(uid) = marker
        .as_ref()
        .map(MetadataExt::uid)
        .filter(|uid| *uid != rustix::process::geteuid().as_raw())
    {
        return Err(Error::OtherUser {
            path: root.to_owned(),
            uid,
        });
    }
    if marker.is_none() {
        refuse_foreign(layout)?;
        root.parent()
            .map_or(Ok(()), fs::create_dir_all)
            .and_then(|()| create_private_dir(root))
            .map_err(Error::io("create", root))?;
        // A directory that holds other things is not ours to close.
        if fs::read_dir(root).is_ok_and(|mut entries| entries.next().is_none()) {
            fs::set_permissions(root, Permissions::from_mode(0o700))
                .map_err(Error::io("restrict", root))?;
        }
    }
    let lock = lock(root)?;
    if marker.is_none() {
        File::create(layout.marker()).map_err(Error::io("create", &layout.marker()))?;
    }
    for folder in [
        layout.envoy_dir(),
        layout.service_records(),
        layout.published_records(),
        layout.links(),
        layout.mounts(),
        layout.egress_dirs(),
        layout.logs(),
    ] {
        create_private_dir(&folder).map_err(Error::io("create", &folder))?;
    }
    Ok(lock)
}

/// What is in these folders gets deleted, by `down` or when no container accounts for it.
fn refuse_foreign(layout: &Layout) -> Result<(), Error> {
    // An instance's id or an egress key, or else a container's name, which begins with the owner.
    let is_ours = |name: &str| {
        let id = name.strip_suffix(".new").unwrap_or(name);
        (id.len() == 12 && id.bytes().all(|byte| byte.is_ascii_hexdigit()))
            || name.starts_with(&format!("cutover-{}-", layout.owner()))
    };
    for folder in [layout.mounts(), layout.links(), layout.egress_dirs()] {
        let mut entries = fs::read_dir(&folder).into_iter().flatten().flatten();
        if let Some(entry) = entries.find(|entry| !entry.file_name().to_str().is_some_and(is_ours))
        {
            return Err(Error::Foreign(entry.path()));
        }
    }
    for (folder, sign) in [
        (layout.envoy_dir(), layout.bootstrap()),
        (layout.service_records(), layout.published_records()),
    ] {
        if let Some(entry) = fs::read_dir(folder)
            .into_iter()
            .flatten()
            .flatten()
            .next()
            .filter(|_| !sign.exists())
        {
            return Err(Error::Foreign(entry.path()));
        }
    }
    Ok(())
}

/// The directory itself is locked, since a lock file could be deleted as stale.
fn lock(root: &Path) -> Result<Lock, Error> {
    let file = File::open(root).map_err(Error::io("open", root))?;
    let deadline = Instant::now() + LOCK_PATIENCE;
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(Lock(file)),
            Err(TryLockError::WouldBlock) if Instant::now() < deadline => {
                thread::sleep(Duration::from_millis(10))
            }
            Err(TryLockError::WouldBlock) => return Err(Error::Locked(root.to_owned())),
            Err(TryLockError::Error(error)) => return Err(Error::io("lock", root)(error)),
        }
    }
}

/// Deletes the records, the secrets in them, and the sockets. Events and logs stay to be read.
/// Envoy's files stay only for an Envoy that someone else runs.
pub fn clear(layout: &Layout, _: &Lock, keep_envoy_files: bool) -> Result<(), Error> {
    let mut folders = vec![
        layout.service_records(),
        layout.egress_dirs(),
        layout.fleet(),
        layout.acme_records(),
    ];
    let mut files = vec![
        layout.host_record(),
        layout.host_record().with_added_extension("damaged"),
        layout.control_socket(),
        layout.spare_control_socket(),
        layout.acme_socket(),
    ];
    if !keep_envoy_files {
        folders.push(layout.published_records());
        files.extend([
            layout.admin_socket(),
            layout.probe_socket(),
            layout.spare_probe_socket(),
        ]);
        files.extend(TableId::public().map(|table| layout.internal_socket(table)));
        files.extend(super::records_in(&layout.envoy_dir())?);
    }
    for folder in &folders {
        if_present(fs::remove_dir_all(folder)).map_err(Error::io("delete", folder))?;
    }
    for file in &files {
        if_present(fs::remove_file(file)).map_err(Error::io("delete", file))?;
    }
    Ok(())
}
