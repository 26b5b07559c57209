//! Headless Chromium, driven through its DevTools protocol. It can reach only 127.0.0.1.

use std::fs;
use std::net::TcpStream;
use std::path::Path;

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio_tungstenite::tungstenite::{self, WebSocket};

use crate::{Process, Run, get, tool, unpacked, until, wait::DEADLINE};

/// Chromium aborts every request, even on loopback, when another test's container comes or goes.
const NETWORK_CHANGED: &str = "net::ERR_NETWORK_CHANGED";

pub struct Browser {
    socket: WebSocket<TcpStream>,
    /// The URL of each request that the page has made.
    pub requests: Vec<String>,
    /// Exceptions, and errors on the console.
    pub errors: Vec<String>,
    url: String,
    /// Chromium aborted the page or one of its files, so the page must be loaded again. An aborted
    /// `fetch` does not count, because the page retries those itself.
    is_half_loaded: bool,
    _process: Process,
    _profile: TempDir,
}

impl Browser {
    pub fn start() -> Self {
        let profile = tempfile::tempdir().unwrap();
        let (fonts, folder) = (
            tool("chromium").join("usr/share/fonts"),
            profile.path().display(),
        );
        let settings = format!(
            "<fontconfig><dir>{}</dir><cachedir>{folder}</cachedir></fontconfig>",
            fonts.display()
        );
        fs::write(profile.path().join("fonts.conf"), settings).unwrap();
        let process = unpacked("chromium", "usr/lib/chromium/chromium-headless-shell")
            .env("FONTCONFIG_FILE", profile.path().join("fonts.conf"))
            .args([
                "--no-sandbox",
                "--no-zygote",
                "--disable-gpu",
                "--disable-dev-shm-usage",
                "--hide-scrollbars",
            ])
            .args([
                "--disable-background-networking",
                "--no-proxy-server",
                "--remote-debugging-port=0",
            ])
            .args([
                "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
                &format!("--user-data-dir={folder}"),
            ])
            .arg("about:blank")
            .start();
        let mut found = None;
        until("Chromium has opened a page", || {
            found = page_of(profile.path());
            found.is_some()
        });
        let (port, url) = found.unwrap();
        let stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
        stream.set_read_timeout(Some(DEADLINE)).unwrap();
        let (socket, _) = tungstenite::client(url, stream).unwrap();
        let mut browser = Self {
            socket,
            requests: Vec::new(),
            errors: Vec::new(),
            url: String::new(),
            is_half_loaded: false,
            _process: process,
            _profile: profile,
        };
        for domain in ["Network", "Runtime", "Log"] {
            browser.call(&format!("{domain}.enable"), json!({}));
        }
        browser
    }

    pub fn open(&mut self, url: &str) {
        self.url = url.to_owned();
        self.is_half_loaded = false;
        self.call("Page.navigate", json!({ "url": url }));
    }

    pub fn evaluate(&mut self, script: &str) -> Value {
        self.call(
            "Runtime.evaluate",
            json!({"expression": script, "returnByValue": true}),
        )["result"]["value"]
            .take()
    }

    /// Waits until something that `selector` matches shows `text`.
    #[track_caller]
    pub fn await_text(&mut self, selector: &str, text: &str) {
        let all = format!("[...document.querySelectorAll({})]", json!(selector));
        let script = format!(
            "{all}.some(node => node.checkVisibility() && node.textContent.includes({}))",
            json!(text)
        );
        until(&format!("{selector} shows {text:?}"), || {
            let is_shown = self.evaluate(&script) == true;
            let is_loaded = !self.is_half_loaded;
            if !is_loaded {
                eprintln!("loading the page again, after {NETWORK_CHANGED}");
                self.open(&self.url.clone());
            }
            is_shown && is_loaded
        });
    }

    pub fn emulate(&mut self, width: u32, height: u32, scheme: &str) {
        let metrics = json!({"width": width, "height": height, "deviceScaleFactor": 1, "mobile": width < 600});
        self.call("Emulation.setDeviceMetricsOverride", metrics);
        self.call(
            "Emulation.setEmulatedMedia",
            json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]}),
        );
    }

    pub fn screenshot(&mut self, path: &Path) {
        let picture = self.call("Page.captureScreenshot", json!({}));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(
            path,
            BASE64_STANDARD
                .decode(picture["data"].as_str().unwrap())
                .unwrap(),
        )
        .unwrap();
    }

    fn call(&mut self, method: &str, parameters: Value) -> Value {
        self.socket
            .send(
                json!({"id": 1, "method": method, "params": parameters})
                    .to_string()
                    .into(),
            )
            .unwrap();
        loop {
            let mut message: Value =
                serde_json::from_slice(&self.socket.read().unwrap().into_data()).unwrap();
            let event = &message["params"];
            match message["method"].as_str() {
                None => return message["result"].take(),
                Some("Network.requestWillBeSent") => self
                    .requests
                    .push(event["request"]["url"].as_str().unwrap().into()),
                Some("Runtime.exceptionThrown" | "Runtime.consoleAPICalled") => {
                    self.errors.push(event.to_string())
                }
                Some("Network.loadingFailed") if event["errorText"] == NETWORK_CHANGED => {
                    self.is_half_loaded |= event["type"] != "Fetch"
                }
                Some("Log.entryAdded") if event.to_string().contains(NETWORK_CHANGED) => {}
                Some("Log.entryAdded") if event["entry"]["level"] == "error" => {
                    self.errors.push(event.to_string())
                }
                Some(_) => {}
            }
        }
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!(
                "---- the browser\n{:#?}\n{:#?}",
                Vec::from_iter(self.requests.iter().take(8)),
                self.errors
            );
        }
    }
}

/// The debugging port, and the first page's URL on it.
fn page_of(profile: &Path) -> Option<(u16, String)> {
    let port = fs::read_to_string(profile.join("DevToolsActivePort"))
        .ok()?
        .lines()
        .next()?
        .parse()
        .ok()?;
    let pages = get("/json/list")
        .host(&format!("127.0.0.1:{port}"))
        .send(port)
        .ok()?;
    let pages: Value = serde_json::from_str(&pages.body).ok()?;
    Some((port, pages[0]["webSocketDebuggerUrl"].as_str()?.to_owned()))
}
