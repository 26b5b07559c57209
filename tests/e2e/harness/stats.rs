//! Envoy's own statistics.

use std::io::{BufReader, Write};
use std::os::unix::net::UnixStream;

use super::{Head, Host, template};

impl Host {
    /// A line for each statistic whose name matches the regex.
    pub fn envoy_stats(&self, filter: &str) -> Vec<String> {
        let mut admin = UnixStream::connect(self.path("state/admin.sock")).unwrap();
        write!(admin, "GET /stats?filter={filter} HTTP/1.1\r\nhost: admin\r\n\r\n").unwrap();
        let mut answer = BufReader::new(admin);
        let head = Head::read(&mut answer).unwrap();
        assert_eq!(head.second_word(), "200");
        head.read_body(&mut answer).unwrap().lines().map(str::to_owned).collect()
    }

    /// Gives the flags of `run` by which Envoy looks for idle statistics this often, and not hourly.
    pub fn evicting_every(&self, seconds: u32) -> &'static str {
        let hourly = template("bootstrap");
        assert!(hourly.contains("3600s"));
        self.write_file("templates/bootstrap.json.j2", hourly.replace("3600s", &format!("{seconds}s")));
        "--templates $DIR/templates"
    }
}
