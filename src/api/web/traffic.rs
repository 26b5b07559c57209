//! Requests: each version's totals, which never fall, and each revision's short history for the charts.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::Duration,
};

use cutover_core::{
    analysis::{Counts, Reading},
    base::{RevisionId, ServiceName, Timestamp, VersionName},
};
use serde::Serialize;

pub const HISTORY: Duration = Duration::from_secs(10 * 60);
/// Bounds the history of a revision, however often it is read.
const SHORTEST_POINT: Duration = Duration::from_millis(1500);

pub type Subject = (ServiceName, VersionName);

#[derive(Default)]
pub struct Traffic {
    pub totals: BTreeMap<Subject, Counts>,
    /// By revision, since a rollout is often between two of the same version.
    pub series: BTreeMap<RevisionId, Series>,
}

pub struct Series {
    pub subject: Subject,
    pub points: VecDeque<Point>,
    /// What Envoy said last, for as long as the revision is there.
    reading: Option<Reading>,
    /// What the next point will cover, and since when.
    open: (Counts, Timestamp),
    last_seen: Timestamp,
}

/// A stretch of time that ends at `time`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Point {
    time: Timestamp,
    /// Requests a second.
    rate: f32,
    /// A percentage of the requests, if there were any.
    errors: Option<f32>,
    /// In milliseconds.
    p95: Option<f32>,
}

impl Traffic {
    pub fn knows(&self, revision: &RevisionId) -> bool {
        self.series
            .get(revision)
            .is_some_and(|series| series.reading.is_some())
    }

    /// A revision that has gone is read once more, for the requests of its last moments.
    pub fn to_read(&self, present: &BTreeMap<RevisionId, Subject>) -> Vec<RevisionId> {
        let gone = self
            .series
            .keys()
            .filter(|id| self.knows(id) && !present.contains_key(id));
        present.keys().chain(gone).cloned().collect()
    }

    /// A revision's first reading only sets its zero: Envoy may have counted for it long before.
    pub fn take(
        &mut self,
        present: &BTreeMap<RevisionId, Subject>,
        mut counts: BTreeMap<RevisionId, Reading>,
        now: Timestamp,
    ) {
        for (id, subject) in present {
            self.series
                .entry(id.clone())
                .or_insert_with(|| Series::new(subject.clone(), now))
                .last_seen = now;
        }
        self.series
            .retain(|_, series| now.since(series.last_seen) < HISTORY);
        for (id, series) in &mut self.series {
            let (total, reading) = (
                self.totals.entry(series.subject.clone()).or_default(),
                counts.remove(id),
            );
            if let Some((reading, earlier)) = reading.as_ref().zip(series.reading.as_ref()) {
                let growth = reading.since(earlier);
                (*total, series.open.0) = (total.plus(&growth), series.open.0.plus(&growth));
            }
            series.reading = reading.filter(|_| present.contains_key(id));
            series.advance(now);
        }
        let subjects: BTreeSet<_> = self.series.values().map(|series| &series.subject).collect();
        self.totals.retain(|subject, _| subjects.contains(subject));
    }
}

impl Series {
    fn new(subject: Subject, now: Timestamp) -> Self {
        Self {
            subject,
            points: VecDeque::new(),
            reading: None,
            open: (Counts::default(), now),
            last_seen: now,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.points.iter().all(|point| point.errors.is_none())
    }

    fn advance(&mut self, now: Timestamp) {
        // Also those from the future, after the clock was set back.
        self.points
            .retain(|point| point.time <= now && now.since(point.time) < HISTORY);
        let (counts, since) = &mut self.open;
        *since = now.min(*since);
        let length = now.since(*since);
        if length >= SHORTEST_POINT && (self.last_seen == now || counts.requests > 0) {
            self.points.push_back(Point {
                time: now,
                rate: counts.requests as f32 / length.as_secs_f32(),
                errors: (counts.requests > 0).then(|| 100.0 * counts.error_rate() as f32),
                p95: counts.latency.quantile(0.95).map(|millis| millis as f32),
            });
            self.open = (Counts::default(), now);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn web() -> Subject {
        ("web".into(), "main".into())
    }

    /// Each of `present` is a revision of [`web`], and `envoy` has the requests of any revision.
    fn read(traffic: &mut Traffic, second: u64, present: &[&str], envoy: &[(&str, u64)]) {
        let present = present
            .iter()
            .map(|id| (RevisionId::from(*id), web()))
            .collect();
        let answer = |id: RevisionId| {
            let requests = envoy
                .iter()
                .find(|(other, _)| *other == id.as_str())
                .map_or(0, |(_, count)| *count);
            (
                id,
                [(
                    "all",
                    Counts {
                        requests,
                        ..Counts::default()
                    },
                )]
                .into(),
            )
        };
        let counts = traffic.to_read(&present).into_iter().map(answer).collect();
        traffic.take(&present, counts, Timestamp(second * 1000));
    }

    #[test]
    fn a_total_outlasts_its_revisions_and_a_restart_of_envoy() {
        let mut traffic = Traffic::default();
        read(&mut traffic, 0, &["a"], &[("a", 9000)]);
        read(&mut traffic, 10, &["a", "b"], &[("a", 9100)]);
        read(&mut traffic, 20, &["b"], &[("a", 9110), ("b", 40)]);
        read(&mut traffic, 30, &["b"], &[("b", 5)]);
        assert_eq!(traffic.totals[&web()].requests, 100 + 10 + 40 + 5);
        let rates = |id: &str| {
            traffic.series[&id.into()]
                .points
                .iter()
                .map(|point| point.rate)
                .collect::<Vec<_>>()
        };
        assert_eq!([rates("a"), rates("b")], [[10.0, 1.0], [4.0, 0.5]]);
    }

    #[test]
    fn nothing_is_kept_for_longer_than_the_history() {
        let mut traffic = Traffic::default();
        (0..3600).for_each(|second| read(&mut traffic, second, &["a"], &[("a", second)]));
        assert_eq!(traffic.series[&"a".into()].points.len(), 300);
        read(&mut traffic, 3600 + HISTORY.as_secs(), &[], &[]);
        assert!(traffic.totals.is_empty() && traffic.series.is_empty());
    }
}
