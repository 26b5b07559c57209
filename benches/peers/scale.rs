//! Measures the time, memory and CPU that the controller needs for many services.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::process::Signal;

use crate::cold::containers;
use crate::contender::Backends;
use crate::measure::{percentile, processor_time, resident_megabytes};
use crate::proxies::neighbours;
use cutover_test_support::Host;

const WINDOW: Duration = Duration::from_secs(20);
const MANY: usize = 1000;

pub fn idle() {
    println!("\nThe idle controller over {WINDOW:?}, probing each service's instance every second");
    print_idle(&Host::new(), "10 containers", containers(10));
    for is_tcp in [false, true] {
        let (host, backends) = (Host::without_docker(), Backends::start());
        let _on_socket = host.start_app("a");
        let (title, endpoint) = match is_tcp {
            true => (
                "endpoints on TCP",
                format!("127.0.0.1:{}", backends.port("a")),
            ),
            false => ("endpoints on Unix sockets", "unix:$DIR/a.sock".to_owned()),
        };
        print_idle(
            &host,
            &format!("{MANY} {title}"),
            neighbours(MANY, &endpoint),
        );
        host.stop(Signal::TERM);
        let percent = match is_tcp {
            true => bare_probes(|| TcpStream::connect(("127.0.0.1", backends.port("a")))),
            false => bare_probes(|| UnixStream::connect(host.path("a.sock"))),
        };
        println!(
            "    {:<40} {percent:>5.2}% of a core",
            "as many bare probes"
        );
    }
    let host = Host::without_docker();
    let _on_socket = host.start_app("a");
    let rarely_probed = neighbours(MANY, "unix:$DIR/a.sock")
        .replace("versions:", "health: {interval: 60s}\nversions:");
    print_idle(
        &host,
        &format!("{MANY}, probed once a minute"),
        rarely_probed,
    );
}

fn print_idle(host: &Host, title: &str, manifest: String) {
    host.deploy(manifest);
    let pid = host.controller_pid();
    let before = processor_time(pid);
    sleep(WINDOW);
    let percent = processor_time(pid)
        .saturating_sub(before)
        .div_duration_f64(WINDOW)
        * 100.0;
    println!(
        "  {title:<32} {:>5.1} MB  {percent:>5.2}% of a core",
        resident_megabytes(pid)
    );
}

/// The baseline: the percentage of a core that it takes to connect, send and read, with no parsing.
fn bare_probes<S: Read + Write>(connect: impl Fn() -> io::Result<S>) -> f64 {
    /// The number of probes that the controller sends in one batch.
    const BATCH_SIZE: usize = 32;
    let used = || processor_time(std::process::id());
    let (start, before) = (Instant::now(), used());
    for turn in 1..=WINDOW.as_secs() as usize * MANY / BATCH_SIZE {
        let mut streams: Vec<_> = (0..BATCH_SIZE).map(|_| connect().unwrap()).collect();
        for stream in &mut streams {
            stream
                .write_all(b"GET / HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n\r\n")
                .unwrap();
        }
        for mut stream in streams {
            assert!(stream.read(&mut [0; 512]).unwrap() > 0);
        }
        let next = Duration::from_secs_f64((turn * BATCH_SIZE) as f64 / MANY as f64);
        sleep(next.saturating_sub(start.elapsed()));
    }
    used()
        .saturating_sub(before)
        .div_duration_f64(start.elapsed())
        * 100.0
}

pub fn plan() {
    println!("\n`plan`, median of 5");
    for count in [MANY, 10 * MANY] {
        let host = Host::bare();
        host.write(neighbours(count, "127.0.0.1:$OTHER_PORT"));
        print_plan(
            &host,
            &format!("a first deploy of {count} services"),
            host.source,
        );
    }
    let (host, backends) = (Host::without_docker(), Backends::start());
    let others = neighbours(MANY - 1, &format!("127.0.0.1:{}", backends.port("a")));
    host.deploy(backends.manifest("a") + &others);
    host.write_file("next/desired.yaml", backends.manifest("b") + &others);
    print_plan(
        &host,
        &format!("one edit among {MANY} that run"),
        "next/desired.yaml",
    );
}

fn print_plan(host: &Host, title: &str, file: &str) {
    let time = |_| {
        let start = Instant::now();
        host.cutover(&format!("plan -f {file}")).exits(1);
        start.elapsed()
    };
    println!(
        "  {title:<36} {:.2?}",
        percentile(&(0..5).map(time).collect::<Vec<_>>(), 50)
    );
}
