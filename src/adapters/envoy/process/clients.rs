//! Finds out from /proc whether an Envoy still has clients. After a hot restart the old Envoy has
//! no admin interface, so it cannot be asked.

use std::{collections::BTreeSet, fs, io, ops::RangeInclusive};

/// Socket states, as the tables in /proc/net spell them.
const TCP_LISTEN: &str = "0A";
const UNIX_CONNECTED: &str = "03";
/// Only the controller connects to these sockets, so their connections do not count as clients.
const PRIVATE_SOCKETS: [&str; 2] = ["admin.sock", "probe.sock"];

/// Whether the process has client connections. Returns true if that cannot be determined.
pub fn has_clients(pid: u32) -> bool {
    read(pid).unwrap_or(true)
}

fn read(pid: u32) -> io::Result<bool> {
    let mut inodes = BTreeSet::new();
    for entry in fs::read_dir(format!("/proc/{pid}/fd"))? {
        let target = match fs::read_link(entry?.path()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            target => target?,
        };
        let inode = target
            .to_str()
            .and_then(|target| target.strip_prefix("socket:[")?.strip_suffix(']'));
        inodes.extend(inode.map(str::to_owned));
    }
    let table = |name| {
        fs::read(format!("/proc/{pid}/net/{name}"))
            .map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
    };
    // A host without IPv6 has no table for it.
    let tcp = table("tcp")? + &table("tcp6").unwrap_or_default();
    Ok(has_tcp_clients(&tcp, &inodes, &ephemeral_ports())
        || has_unix_clients(&table("unix")?, &inodes))
}

fn ephemeral_ports() -> RangeInclusive<u16> {
    let text = fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range").unwrap_or_default();
    let mut ports = text.split_whitespace().filter_map(|port| port.parse().ok());
    ports.next().unwrap_or(32768)..=ports.next().unwrap_or(60999)
}

/// A connection counts as a client's unless its local port is an ephemeral one, which marks a
/// connection that Envoy opened to an upstream. A listening socket counts too, because Envoy may
/// accept another client until it has closed that socket.
fn has_tcp_clients(
    table: &str,
    inodes: &BTreeSet<String>,
    ephemeral: &RangeInclusive<u16>,
) -> bool {
    let (mut listening, mut connected) = (BTreeSet::new(), BTreeSet::new());
    for line in table.lines() {
        let fields: Vec<_> = line.split_whitespace().collect();
        let [_, local, _, state, _, _, _, _, _, inode, ..] = fields[..] else {
            continue;
        };
        let port = local
            .rsplit_once(':')
            .and_then(|(_, port)| u16::from_str_radix(port, 16).ok());
        if state == TCP_LISTEN {
            listening.extend(port);
        }
        if inodes.contains(inode) {
            connected.extend(port);
        }
    }
    connected
        .iter()
        .any(|port| listening.contains(port) || !ephemeral.contains(port))
}

/// In /proc/net/unix only the accepting end of a connection has a path, so a connected socket with
/// a path has a client.
fn has_unix_clients(table: &str, inodes: &BTreeSet<String>) -> bool {
    const STREAM: &str = "0001";
    table.lines().any(|line| {
        let fields: Vec<_> = line.split_whitespace().collect();
        matches!(fields[..], [_, _, _, _, STREAM, UNIX_CONNECTED, inode, _, ..] if inodes.contains(inode))
            && !PRIVATE_SOCKETS.iter().any(|name| line.ends_with(name))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn only(inode: &str) -> BTreeSet<String> {
        [inode.to_owned()].into()
    }

    #[test]
    fn tcp_listeners_and_accepted_connections_count_and_upstream_ones_do_not() {
        let table = "0: 0100007F:9C40 00000000:0000 0A 0:0 0:0 0 0 0 1\n\
                     1: 0100007F:9C40 0100007F:C001 01 0:0 0:0 0 0 0 2\n\
                     2: 0100007F:C002 0100007F:1F90 01 0:0 0:0 0 0 0 3\n\
                     3: 0100007F:0050 0100007F:C003 01 0:0 0:0 0 0 0 4\n";
        let busy = ["1", "2", "3", "4"]
            .map(|inode| has_tcp_clients(table, &only(inode), &(32768..=60999)));
        assert_eq!(busy, [true, true, false, true]);
    }

    #[test]
    fn accepted_unix_connections_count_unless_they_are_the_controllers() {
        let table = "0: 2 0 10000 0001 01 1 /my state/egress/a/egress.sock\n\
                     0: 3 0 0 0001 03 2 /my state/egress/a/egress.sock\n\
                     0: 3 0 0 0001 03 3\n\
                     0: 3 0 0 0001 03 4 /my state/admin.sock\n";
        let busy = ["1", "2", "3", "4"].map(|inode| has_unix_clients(table, &only(inode)));
        assert_eq!(busy, [false, true, false, false]);
    }

    #[test]
    fn a_process_that_cannot_be_read_counts_as_busy() {
        assert!(has_clients(u32::MAX));
    }
}
