//! Envoy's own statistics.

use std::io::{BufReader, Write};
use std::os::unix::net::UnixStream;

use crate::{Head, Host, template};

impl Host {
    /// A line for each statistic whose name matches the regex.
    pub fn envoy_stats(&self, filter: &str) -> Vec<String> {
        let mut admin = UnixStream::connect(self.path("state/admin.sock")).unwrap();
        write!(
            admin,
            "GET /stats?filter={filter} HTTP/1.1\r\nhost: admin\r\n\r\n"
        )
        .unwrap();
        let mut response = BufReader::new(admin);
        let head = Head::read(&mut response).unwrap();
        assert_eq!(head.second_word(), "200");
        head.read_body(&mut response)
            .unwrap()
            .lines()
            .map(str::to_owned)
            .collect()
    }

    /// Writes a bootstrap template in which Envoy evicts idle statistics this often instead of
    /// hourly. Returns the flags of `cutover run` that select the template.
    pub fn evicting_every(&self, seconds: u32) -> &'static str {
        let hourly = template("bootstrap");
        assert!(hourly.contains("3600s"));
        self.write_file(
            "templates/bootstrap.json.j2",
            hourly.replace("3600s", &format!("{seconds}s")),
        );
        "--templates $DIR/templates"
    }
}
