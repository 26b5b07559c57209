//! Where things are in a state directory.

use std::path::{Path, PathBuf};

use crate::{
    base::{MAX_SOCKET_PATH_LEN, Owner, digest},
    xds::{FileId, TableId},
};

#[derive(Clone, Debug)]
pub struct Layout {
    root: PathBuf,
}

impl Layout {
    /// `root` must be canonical, since ownership derives from it.
    pub fn new(root: PathBuf) -> Self {
        Self { root }
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn owner(&self) -> Owner {
        Owner::from(digest(self.root.as_os_str().as_encoded_bytes(), 12).as_str())
    }

    /// By how many bytes the directory's path is too long for the sockets under it.
    pub fn excess_length(&self) -> usize {
        let longest = self.egress_socket("0123456789ab");
        longest
            .as_os_str()
            .len()
            .saturating_sub(MAX_SOCKET_PATH_LEN)
    }

    /// An empty file, which says that a controller has taken the directory.
    pub fn marker(&self) -> PathBuf {
        self.root.join(".cutover")
    }

    /// A second name for [`Self::control_socket`], from which it is brought back if it is deleted.
    pub fn spare_control_socket(&self) -> PathBuf {
        self.root.join(".control")
    }

    pub fn spare_probe_socket(&self) -> PathBuf {
        self.root.join(".probe")
    }

    pub fn control_socket(&self) -> PathBuf {
        self.root.join("control.sock")
    }

    pub fn admin_socket(&self) -> PathBuf {
        self.root.join("admin.sock")
    }

    pub fn probe_socket(&self) -> PathBuf {
        self.root.join("probe.sock")
    }

    pub fn internal_socket(&self, table: TableId) -> PathBuf {
        self.root.join(format!("relay-{}.sock", table.0))
    }

    pub fn acme_socket(&self) -> PathBuf {
        self.root.join("acme.sock")
    }

    pub fn acme_records(&self) -> PathBuf {
        self.root.join("state/acme")
    }

    pub fn events(&self) -> PathBuf {
        self.root.join("events.jsonl")
    }

    pub fn envoy_dir(&self) -> PathBuf {
        self.root.join("envoy")
    }

    pub fn bootstrap(&self) -> PathBuf {
        self.envoy_dir().join("bootstrap.json")
    }

    pub fn envoy_file(&self, file: FileId) -> PathBuf {
        self.envoy_dir().join(file.to_string())
    }

    pub fn host_record(&self) -> PathBuf {
        self.root.join("state/host.json")
    }

    pub fn service_records(&self) -> PathBuf {
        self.root.join("state/services")
    }

    pub fn published_records(&self) -> PathBuf {
        self.root.join("state/published")
    }

    pub fn fleet(&self) -> PathBuf {
        self.root.join("state/fleet")
    }

    pub fn links(&self) -> PathBuf {
        self.root.join("sock")
    }

    pub fn mounts(&self) -> PathBuf {
        self.root.join("run")
    }

    pub fn egress_dirs(&self) -> PathBuf {
        self.root.join("egress")
    }

    pub fn egress_dir(&self, key: &str) -> PathBuf {
        self.egress_dirs().join(key)
    }

    pub fn egress_socket(&self, key: &str) -> PathBuf {
        self.egress_dir(key).join("egress.sock")
    }

    pub fn logs(&self) -> PathBuf {
        self.root.join("logs")
    }

    pub fn access_log(&self) -> PathBuf {
        self.logs().join("access.log")
    }
}
