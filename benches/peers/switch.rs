//! The time from triggering a switch to the first response from a version that is already running.

use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::bare::{Routes, bare_envoy, workers};
use crate::contender::{Backends, Proxy, VERSIONS};
use crate::measure::print_times;
use crate::proxies;
use cutover_test_support::{Connection, Host, get};

/// The pause after each switch, so that every contender is equally idle before its next one. It
/// also outlasts the 100 ms for which nginx's old workers go on accepting connections.
const PAUSE: Duration = Duration::from_millis(200);

pub fn one_service() {
    let (host, backends) = (Host::without_docker(), Backends::start());
    let mut all = proxies::all(&host, &backends);
    all.insert(
        1,
        bare_envoy(&host, &backends, 0, Routes::of(&host), workers(&host)),
    );
    compare("Warm switch", &host, &all, 51);
}

pub fn among_many() {
    for count in [100, 1000] {
        let (host, backends) = (Host::without_docker(), Backends::start());
        let ours = proxies::cutover(&host, &backends, count - 1);
        let bare = |routes| bare_envoy(&host, &backends, count - 1, routes, workers(&host));
        let all = [
            bare(Routes::Minimal),
            bare(Routes::of(&host)),
            bare(Routes::RuntimeWeights),
            ours,
        ];
        compare(
            &format!("Warm switch of one service among {count}"),
            &host,
            &all,
            21,
        );
    }
}

#[derive(Default)]
struct Row {
    times: Vec<Duration>,
    failed: usize,
    /// Connections that were idle during a switch, and were closed by it.
    closed: usize,
}

fn compare(title: &str, host: &Host, proxies: &[Proxy<'_>], rounds: usize) {
    let mut rows: Vec<_> = proxies.iter().map(|_| Row::default()).collect();
    for (round, version) in VERSIONS
        .into_iter()
        .cycle()
        .skip(1)
        .take(rounds)
        .enumerate()
    {
        let mut turns: Vec<_> = proxies.iter().zip(&mut rows).collect();
        turns.rotate_left(round % proxies.len());
        for (proxy, row) in turns {
            let mut idle = Connection::open(proxy.port).unwrap();
            idle.send(&get("/")).unwrap();
            let trigger = (proxy.prepare_switch)(version);
            row.times.push(time_until_served(
                (proxy.port, proxy.reconnects),
                version,
                trigger,
                &mut row.failed,
            ));
            host.wait().exits(0);
            sleep(PAUSE);
            row.closed += usize::from(idle.send(&get("/")).is_err());
        }
    }
    let ours = proxies
        .iter()
        .zip(&rows)
        .find(|(proxy, _)| proxy.port == host.port);
    let is_flawless = ours.is_some_and(|(_, row)| row.failed + row.closed == 0);
    let named = proxies.iter().zip(rows).map(
        |(
            proxy,
            Row {
                times,
                failed,
                closed,
            },
        )| {
            (
                format!("{} ({failed} failed, {closed} closed)", proxy.name),
                times,
            )
        },
    );
    print_times(title, &named.collect::<Vec<_>>());
    assert!(
        is_flawless,
        "cutover has failed a request or closed a connection"
    );
}

/// Triggers a switch, and returns the time until `version` responds. Uses one connection unless
/// `reconnects` is set, and adds the requests that fail meanwhile to `failed`.
pub fn time_until_served(
    (port, reconnects): (u16, bool),
    version: &str,
    trigger: impl FnOnce(),
    failed: &mut usize,
) -> Duration {
    let (mut connection, request) = (Connection::open(port).unwrap(), get("/"));
    let mut has_switched = || {
        let response = connection
            .send(&request)
            .ok()
            .filter(|response| response.status == 200);
        *failed += usize::from(response.is_none());
        if reconnects
            || response
                .as_ref()
                .is_none_or(|response| response.header("connection") == "close")
        {
            connection = Connection::open(port).unwrap();
        }
        response.is_some_and(|response| response.version() == version)
    };
    assert!(!has_switched(), "{version} answered before the switch");
    let start = Instant::now();
    trigger();
    while !has_switched() {
        assert!(
            start.elapsed() < Duration::from_secs(30),
            "the switch did not take effect"
        );
        // A client that never pauses would take a core away from what is measured.
        sleep(start.elapsed() / 50);
    }
    start.elapsed()
}
