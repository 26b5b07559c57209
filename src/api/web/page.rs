//! The page's files, and the one document that it polls.

use std::{
    collections::{BTreeMap, VecDeque},
    fs,
    os::unix::fs::MetadataExt,
    sync::Arc,
};

use axum::{
    Router,
    extract::State,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
    routing::get,
};
use cutover_core::{
    base::{RevisionId, ServiceName, Timestamp, VersionName},
    manifest::Step,
    state::{
        layout::Layout,
        status::{Percent, Status},
    },
};
use parking_lot::Mutex;
use serde::Serialize;

use super::{
    Sources,
    traffic::{HISTORY, Point},
};
use crate::adapters::{
    os::system,
    store::{
        Event, {self},
    },
};

const MOST_EVENTS: usize = 200;

const FILES: [(&str, &str, &str); 6] = [
    (
        "/",
        "text/html; charset=utf-8",
        include_str!("page/index.html"),
    ),
    (
        "/page.css",
        "text/css; charset=utf-8",
        include_str!("page/page.css"),
    ),
    (
        "/page.js",
        "text/javascript; charset=utf-8",
        include_str!("page/page.js"),
    ),
    (
        "/parts.js",
        "text/javascript; charset=utf-8",
        include_str!("page/parts.js"),
    ),
    (
        "/chart.js",
        "text/javascript; charset=utf-8",
        include_str!("page/chart.js"),
    ),
    ("/icon.svg", "image/svg+xml", include_str!("page/icon.svg")),
];

pub fn routes() -> Router<Arc<Sources>> {
    FILES.into_iter().fold(
        Router::new().route("/state.json", get(state)),
        |router, (path, kind, text)| {
            router.route(
                path,
                get(move || async move { ([(header::CONTENT_TYPE, kind)], text) }),
            )
        },
    )
}

/// Nothing in it comes from a container's settings, so it cannot hold their secrets.
#[derive(Serialize)]
struct Document<'a> {
    host: String,
    version: &'static str,
    now: Timestamp,
    /// In milliseconds.
    history: u128,
    status: &'a Status,
    steps: BTreeMap<ServiceName, Vec<ShownStep>>,
    lines: BTreeMap<&'a ServiceName, Vec<Line<'a>>>,
    /// The latest first.
    events: &'a [Event],
}

#[derive(Serialize)]
struct Line<'a> {
    id: &'a RevisionId,
    version: &'a VersionName,
    points: &'a VecDeque<Point>,
}

#[derive(Serialize)]
struct ShownStep {
    weight: Percent,
    hold: Option<String>,
    approve: bool,
}

impl From<Step> for ShownStep {
    fn from(
        Step {
            weight,
            hold,
            approve,
        }: Step,
    ) -> Self {
        let hold = (!hold.is_zero()).then(|| humantime::format_duration(hold).to_string());
        Self {
            weight: Percent(weight),
            hold,
            approve,
        }
    }
}

async fn state(State(sources): State<Arc<Sources>>) -> Response {
    let reader = sources.clone();
    let events = tokio::task::spawn_blocking(move || reader.timeline.events())
        .await
        .unwrap_or_default();
    let traffic = sources.sampler.traffic().await;
    let Some(status) = sources.status() else {
        return (StatusCode::SERVICE_UNAVAILABLE, "starting\n").into_response();
    };
    let mut lines = BTreeMap::<_, Vec<_>>::new();
    for (id, series) in traffic
        .series
        .iter()
        .filter(|(_, series)| !series.is_idle())
    {
        let (service, version) = &series.subject;
        lines.entry(service).or_default().push(Line {
            id,
            version,
            points: &series.points,
        });
    }
    let steps = (sources
        .vitals
        .services()
        .into_iter()
        .filter(|(_, vitals)| !vitals.steps.is_empty()))
    .map(|(name, vitals)| {
        (
            name,
            vitals.steps.into_iter().map(ShownStep::from).collect(),
        )
    });
    let document = Document {
        host: crate::adapters::os::system::hostname(),
        version: env!("CARGO_PKG_VERSION"),
        now: system::now(),
        history: HISTORY.as_millis(),
        status: &status,
        steps: steps.collect(),
        lines,
        events: &events,
    };
    match serde_json::to_vec(&document) {
        Ok(json) => ([(header::CONTENT_TYPE, "application/json")], json).into_response(),
        Err(_) => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
    }
}

/// The latest events, read again only when their file has changed.
pub struct Timeline {
    layout: Layout,
    last: Mutex<(Option<Stamp>, Arc<Vec<Event>>)>,
}

/// A file's inode and length.
type Stamp = (u64, u64);

impl Timeline {
    pub fn new(layout: Layout) -> Self {
        Self {
            layout,
            last: Mutex::default(),
        }
    }

    fn events(&self) -> Arc<Vec<Event>> {
        let mut last = self.last.lock();
        let stamp = fs::metadata(self.layout.events())
            .ok()
            .map(|file| (file.ino(), file.len()));
        if stamp != last.0
            && let Ok(events) = store::read_events(&self.layout)
        {
            *last = (
                stamp,
                Arc::new(events.iter().rev().take(MOST_EVENTS).cloned().collect()),
            );
        }
        last.1.clone()
    }
}
