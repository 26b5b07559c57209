//! Socket addresses.

use std::{net::SocketAddr, path::PathBuf};

use serde::{Deserialize, Serialize};

/// The longest path, in bytes, that fits in the address of a Unix socket.
pub const MAX_SOCKET_PATH_LEN: usize = 107;

/// Where Envoy connects to reach an instance.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Address {
    Unix(PathBuf),
    Tcp(SocketAddr),
}

/// Whether the two addresses conflict, so that they cannot both be bound. A wildcard address
/// conflicts with every address of its family on that port, and `[::]` also covers IPv4.
pub fn overlap(a: SocketAddr, b: SocketAddr) -> bool {
    let covers =
        |a: SocketAddr, b: SocketAddr| a.ip().is_unspecified() && (a.is_ipv6() || b.is_ipv4());
    a.port() == b.port() && (a.ip() == b.ip() || covers(a, b) || covers(b, a))
}
