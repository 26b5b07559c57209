//! Questions to Envoy's admin interface. They run on the thread that applies updates, so each is narrow.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    io,
    path::PathBuf,
    time::Duration,
};

use bytes::Bytes;
use cutover_core::{
    analysis::Reading,
    base::{InstanceId, RevisionId},
    state::observed::Loaded,
    xds::{ConfigVersion, FileId, TableId, endpoints_in_stat_name},
};
use http_body_util::{BodyExt, Empty};
use hyper::{Method, Request, StatusCode, header::HOST};
use hyper_util::rt::TokioIo;
use serde::{Deserialize, de::DeserializeOwned};
use tokio::net::UnixStream;

use super::counters;

const PATIENCE: Duration = Duration::from_secs(3);
const TEXTS: &str = "type=TextReadouts";
const GAUGES: &str = "type=Gauges&usedonly";
const COUNTERS: &str = "type=Counters&usedonly";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot connect to {}", path.display())]
    Connect { path: PathBuf, source: io::Error },
    #[error("its admin interface did not answer within {PATIENCE:?}")]
    Silent,
    #[error("its admin interface broke off")]
    Broken(#[from] hyper::Error),
    #[error("cannot ask its admin interface")]
    Request(#[from] hyper::http::Error),
    #[error("its admin interface answered {0}")]
    Status(StatusCode),
    #[error("its admin interface gave an answer that is not understood")]
    Json(#[from] serde_json::Error),
    #[error(transparent)]
    Counters(#[from] counters::Error),
}

impl Error {
    /// No Envoy is there.
    pub fn is_absent(&self) -> bool {
        use io::ErrorKind::{ConnectionRefused, NotFound};
        matches!(self, Self::Connect { source, .. } if matches!(source.kind(), NotFound | ConnectionRefused))
    }
}

#[derive(Clone)]
pub struct Admin {
    socket: PathBuf,
}

pub struct Server {
    pub version: String,
    /// It has loaded its files and accepts connections.
    pub is_live: bool,
}

/// How often Envoy has tried to load a file, and how often it refused it.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Updates {
    pub tried: u64,
    pub refused: u64,
}

impl Admin {
    pub fn new(socket: PathBuf) -> Self {
        Self { socket }
    }

    /// For the failures that a real Envoy cannot be made to show. `None` is answered with a 503.
    #[cfg(test)]
    pub fn stub(answer: fn(&str) -> Option<&'static str>) -> (Self, tempfile::TempDir) {
        let folder = tempfile::tempdir().unwrap();
        let socket = folder.path().join("admin.sock");
        let respond = async move |uri: hyper::Uri| {
            answer(&uri.to_string()).ok_or(StatusCode::SERVICE_UNAVAILABLE)
        };
        let listener = tokio::net::UnixListener::bind(&socket).unwrap();
        tokio::spawn(crate::adapters::os::serve::serve(
            listener,
            axum::Router::new().fallback(respond),
            PATIENCE,
        ));
        (Self::new(socket), folder)
    }

    /// The process that listens on the socket.
    pub async fn pid(&self) -> Option<u32> {
        self.connect()
            .await
            .ok()?
            .peer_cred()
            .ok()?
            .pid()?
            .try_into()
            .ok()
    }

    pub async fn server(&self) -> Result<Server, Error> {
        #[derive(Deserialize)]
        struct Info {
            version: String,
            #[serde(default)]
            state: String,
        }
        let Info { version, state } = self.json("/server_info").await?;
        // `COMMIT/1.39.3/Clean/RELEASE/BoringSSL`
        let version = version.split('/').nth(1).unwrap_or(&version).to_owned();
        Ok(Server {
            version,
            is_live: !state.ends_with("INITIALIZING"),
        })
    }

    /// `before` spares a question while the clusters are the same, and stands while new ones warm up.
    pub async fn loaded(&self, before: Option<&Loaded>) -> Result<Loaded, Error> {
        let versions = self.stats(TEXTS, "version_text$").await?;
        let serial = |text: &str| ConfigVersion(text.trim_matches('"').parse().unwrap_or(0));
        let mut files: BTreeMap<_, _> = stat_lines(&versions)
            .filter_map(|(name, value)| Some((file_of(name)?.0, serial(value))))
            .collect();

        let warm = before
            .and_then(|before| before.files.get(&FileId::Clusters))
            .copied();
        if files.get(&FileId::Clusters) != warm.as_ref() {
            let warming = self
                .stats(GAUGES, "^cluster_manager.warming_clusters$")
                .await?;
            if stat_lines(&warming).any(|(_, count)| count != "0") {
                files.insert(FileId::Clusters, warm.unwrap_or_default());
            }
        }
        Ok(Loaded {
            files,
            listening: self.listening().await?,
        })
    }

    async fn listening(&self) -> Result<BTreeSet<String>, Error> {
        #[derive(Deserialize)]
        struct Listeners {
            #[serde(default)]
            listener_statuses: Vec<Named>,
        }
        #[derive(Deserialize)]
        struct Named {
            name: String,
        }
        let listeners: Listeners = self.json("/listeners?format=json").await?;
        Ok(listeners
            .listener_statuses
            .into_iter()
            .map(|listener| listener.name)
            .collect())
    }

    /// For each instance, the requests in every cluster that it is or was a member of.
    pub async fn in_flight(&self) -> Result<HashMap<InstanceId, u64>, Error> {
        let gauges = self
            .stats(GAUGES, "^cluster.pool_.*upstream_rq_(pending_)?active$")
            .await?;
        let mut counts = HashMap::new();
        for (name, value) in stat_lines(&gauges) {
            let (Some(pool), Ok(count @ 1..)) = (name.split('.').nth(1), value.parse::<u64>())
            else {
                continue;
            };
            endpoints_in_stat_name(pool)
                .for_each(|member| *counts.entry(member).or_default() += count);
        }
        Ok(counts)
    }

    /// Whether any client is still sending a request or receiving an answer.
    async fn has_requests(&self) -> Result<bool, Error> {
        let gauges = self
            .stats(
                GAUGES,
                "^http.cutover.downstream_(rq_active|cx_tx_bytes_buffered)$",
            )
            .await?;
        Ok(stat_lines(&gauges).any(|(_, count)| count != "0"))
    }

    /// Whether any request or TCP connection is open.
    pub async fn is_busy(&self) -> Result<bool, Error> {
        Ok(self.has_requests().await? || !self.in_flight().await?.is_empty())
    }

    /// A number that grows with each request and TCP connection from outside the host.
    pub async fn arrivals(&self) -> Result<u64, Error> {
        // A listener on a Unix socket is the host's own.
        let counters = self
            .stats(
                COUNTERS,
                r"^listener.[0-9\[].*rq_completed$|^tcp.*downstream_cx_total$",
            )
            .await?;
        Ok(stat_lines(&counters)
            .filter_map(|(_, count)| count.parse::<u64>().ok())
            .sum())
    }

    pub async fn updates(&self) -> Result<BTreeMap<FileId, Updates>, Error> {
        let counters = self
            .stats(
                COUNTERS,
                r"(ds|discovery)\..*update_(attempt|rejected|failure)$",
            )
            .await?;
        let mut updates = BTreeMap::<_, Updates>::new();
        for ((file, counter), count) in stat_lines(&counters)
            .filter_map(|(name, value)| file_of(name).zip(value.parse::<u64>().ok()))
        {
            let updates = updates.entry(file).or_default();
            *if counter == "update_attempt" {
                &mut updates.tried
            } else {
                &mut updates.refused
            } += count;
        }
        Ok(updates)
    }

    pub async fn counts(
        &self,
        revisions: &[RevisionId],
    ) -> Result<BTreeMap<RevisionId, Reading>, Error> {
        let mut bodies = Vec::new();
        for path in counters::queries(&revisions.iter().map(RevisionId::key).collect::<Vec<_>>()) {
            bodies.push(self.call(Method::GET, &path).await?);
        }
        let mut by_key = counters::parse(&bodies)?;
        Ok(revisions
            .iter()
            .map(|id| (id.clone(), by_key.remove(id.key()).unwrap_or_default()))
            .collect())
    }

    /// How often each outcome of a pipeline has come about, since Envoy started.
    pub async fn outcomes(&self) -> Result<BTreeMap<String, u64>, Error> {
        Ok(counters::parse_pipelines(
            &self.call(Method::GET, counters::PIPELINES_QUERY).await?,
        )?)
    }

    pub async fn reopen_logs(&self) -> Result<(), Error> {
        self.call(Method::POST, "/reopen_logs").await.map(drop)
    }

    async fn stats(&self, kind: &str, pattern: &str) -> Result<String, Error> {
        let filter: String = url::form_urlencoded::byte_serialize(pattern.as_bytes()).collect();
        let text = self
            .call(Method::GET, &format!("/stats?{kind}&filter={filter}"))
            .await?;
        Ok(String::from_utf8_lossy(&text).into_owned())
    }

    async fn json<T: DeserializeOwned>(&self, path: &str) -> Result<T, Error> {
        Ok(serde_json::from_slice(
            &self.call(Method::GET, path).await?,
        )?)
    }

    async fn connect(&self) -> Result<UnixStream, Error> {
        UnixStream::connect(&self.socket)
            .await
            .map_err(|source| Error::Connect {
                path: self.socket.clone(),
                source,
            })
    }

    /// Each call connects anew, and so reaches the Envoy that has the socket now.
    async fn call(&self, method: Method, path: &str) -> Result<Bytes, Error> {
        let call = async {
            let (mut sender, connection) =
                hyper::client::conn::http1::handshake(TokioIo::new(self.connect().await?)).await?;
            let request = Request::builder()
                .method(method)
                .uri(path)
                .header(HOST, "admin")
                .body(Empty::<Bytes>::new())?;
            let exchange = async move {
                let response = sender.send_request(request).await?;
                match response.status() {
                    StatusCode::OK => Ok(response.collect().await?.to_bytes()),
                    status => Err(Error::Status(status)),
                }
            };
            tokio::join!(exchange, connection).0
        };
        tokio::time::timeout(PATIENCE, call)
            .await
            .unwrap_or(Err(Error::Silent))
    }
}

fn stat_lines(text: &str) -> impl Iterator<Item = (&str, &str)> {
    text.lines().filter_map(|line| line.split_once(": "))
}

/// The file that a subscription's stat is about, and the stat's last word.
fn file_of(stat: &str) -> Option<(FileId, &str)> {
    match stat.split('.').collect::<Vec<_>>()[..] {
        ["cluster_manager", "cds", last] => Some((FileId::Clusters, last)),
        ["listener_manager", "lds", last] => Some((FileId::Listeners, last)),
        ["sds", secret, last] => Some((FileId::Secret(secret.parse().ok()?), last)),
        ["extension_config_discovery", .., "pipelines", last] => Some((FileId::Pipelines, last)),
        ["http", .., "rds", table, last] => Some((
            FileId::Routes(TableId(table.strip_prefix("routes-")?.parse().ok()?)),
            last,
        )),
        _ => None,
    }
}
