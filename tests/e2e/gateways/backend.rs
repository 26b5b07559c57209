//! A server that echoes what it received, and misbehaves as each request asks.

use std::io::{self, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use cutover_test_support::Head;

/// It responds with `NAME|X-TRAIL|BODY-LENGTH`, or for a path with `/show` its whole request. The header
/// `x-NAME` is a status to respond with, or `drop`. The backend `stuck` answers only its probes.
pub struct Backend {
    name: &'static str,
    port: u16,
    seen: Arc<Mutex<Vec<Vec<u8>>>>,
}

impl Backend {
    pub fn start(name: &'static str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let backend = Self {
            name,
            port: listener.local_addr().unwrap().port(),
            seen: Arc::default(),
        };
        let seen = backend.seen.clone();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let seen = seen.clone();
                thread::spawn(move || serve(name, &stream, &seen));
            }
        });
        backend
    }

    pub fn service(&self) -> String {
        let Self { name, port, .. } = self;
        let keys =
            "health: {path: /healthz, timeout: 60s}\nretry: false\nupstream: {connectTimeout: 60s}";
        format!(
            "---\nkind: Service\nname: {name}\n{keys}\nversions: {{v1: {{endpoints: ['127.0.0.1:{port}']}}}}\n"
        )
    }

    /// The body of each request but the probes.
    pub fn bodies(&self) -> Vec<Vec<u8>> {
        self.seen.lock().unwrap().clone()
    }
}

fn serve(name: &str, mut stream: &TcpStream, seen: &Mutex<Vec<Vec<u8>>>) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let mut reader = BufReader::new(stream);
    loop {
        let head = Head::read(&mut reader)?;
        let body = head.read_bytes(&mut reader)?;
        let (path, asked) = (head.second_word(), head.header(&format!("x-{name}")));
        if path != "/healthz" {
            seen.lock().unwrap().push(body.clone());
            match asked {
                _ if name == "stuck" => return reader.read_to_end(&mut Vec::new()).map(drop),
                "drop" => return Ok(()),
                _ => {}
            }
        }
        let text = match path.contains("/show") {
            true => head.lines().join("\n") + "\n",
            false => format!("{name}|{}|{}", head.header("x-trail"), body.len()),
        };
        let (status, length) = (asked.parse().unwrap_or(200), text.len());
        let response = format!(
            "HTTP/1.1 {status} Said\r\nx-user: from-{name}\r\ncontent-length: {length}\r\n\r\n{text}"
        );
        stream.write_all(response.as_bytes())?;
    }
}
