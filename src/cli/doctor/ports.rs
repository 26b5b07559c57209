//! Checks that Envoy will be able to listen where the manifests say.

use std::{
    collections::BTreeSet,
    io::{self, ErrorKind},
    net::{SocketAddr, TcpListener},
};

use super::check::Check;

const NAME: &str = "ports";

/// `bound_by_envoy` are the addresses on which this state directory's Envoy already listens.
pub fn check(
    wanted: &BTreeSet<SocketAddr>,
    bound_by_envoy: &BTreeSet<SocketAddr>,
    envoy_is_container: bool,
) -> Vec<Check> {
    let is_ours = |address: &SocketAddr| {
        bound_by_envoy
            .iter()
            .any(|ours| ours.port() == address.port())
    };
    let failures: Vec<_> = (wanted.iter().filter(|address| !is_ours(address)))
        .filter_map(|address| {
            Some(bind_failure(
                *address,
                &TcpListener::bind(address).err()?,
                envoy_is_container,
            ))
        })
        .collect();
    match wanted.first() {
        _ if !failures.is_empty() => failures,
        None => Vec::new(),
        Some(only) if wanted.len() == 1 => {
            vec![Check::ok(
                NAME,
                format!(
                    "{only} is {}",
                    if is_ours(only) {
                        "held by Envoy"
                    } else {
                        "free"
                    }
                ),
            )]
        }
        Some(_) => {
            vec![Check::ok(
                NAME,
                format!("all {} addresses are free, or held by Envoy", wanted.len()),
            )]
        }
    }
}

fn bind_failure(address: SocketAddr, error: &io::Error, envoy_is_container: bool) -> Check {
    let port = address.port();
    let lower_the_limit = format!("`sudo sysctl net.ipv4.ip_unprivileged_port_start={port}`");
    let (why, remedy) = match error.kind() {
        ErrorKind::AddrInUse => (
            "another program listens there".to_owned(),
            format!("stop it (`sudo ss -ltnp 'sport = :{port}'` names it), or change `listen`"),
        ),
        ErrorKind::PermissionDenied => {
            let capability = if envoy_is_container {
                ""
            } else {
                "give cutover the ambient CAP_NET_BIND_SERVICE, "
            };
            (
                "this user may not use so low a port".to_owned(),
                format!("run as root, {capability}or {lower_the_limit}"),
            )
        }
        ErrorKind::AddrNotAvailable => (
            "this host has no such address".to_owned(),
            "use one that `ip address` lists, or a bare port".to_owned(),
        ),
        _ => (error.to_string(), "change `listen`".to_owned()),
    };
    Check::fail(NAME, format!("cannot listen on {address}: {why}"), remedy)
}
