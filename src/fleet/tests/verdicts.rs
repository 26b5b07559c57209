use std::{collections::BTreeMap, time::Duration};

use cutover_core::{
    manifest::{Outline, Texts},
    state::status::Phase,
};

use crate::fleet::{
    DEFAULT_PATIENCE, HostReports, Member, Record, Report, Stage, Stalls,
    head::{Pace, Rolling},
    verdict::{Evidence, judge},
};

fn web(version: &str) -> String {
    format!(
        "kind: Service\nname: web\nlisten: 8080\nversions:\n  {version}: {{image: 'web:{version}'}}\n"
    )
}

fn member(words: &str) -> Member {
    let phases = [
        ("converged", Phase::Converged),
        ("failed", Phase::Failed),
        ("degraded", Phase::Degraded),
    ];
    let phase = phases.iter().find(|(word, _)| words.contains(word));
    let labels = [(
        "role".into(),
        if words.contains("job") { "job" } else { "web" }.into(),
    )]
    .into();
    let report = Report {
        release_id: Some(if words.contains("old") { "old" } else { "new" }.into()),
        phase: phase.map_or(Phase::Progressing, |(_, phase)| *phase),
        message: "no image".into(),
        drained: words.contains("drained"),
        ..Report::opening(labels, None)
    };
    Member {
        report,
        reported_at: String::new(),
        is_live: !words.contains("silent"),
        version: Default::default(),
    }
}

/// In wave 2 of 3, where `a` is in the first wave, `b` in the second, and `c` and `d` in the third.
fn verdict(hosts: [&str; 4]) -> String {
    let says = |word| hosts.iter().any(|words| words.contains(word));
    let members = ["a", "b", "c", "d"]
        .into_iter()
        .zip(hosts)
        .chain([("stranger", "failed")]);
    let census = HostReports {
        hosts: members
            .map(|(name, words)| (name.into(), member(words)))
            .collect(),
    };
    let pace = if says("paused") {
        Pace::Paused
    } else {
        Pace::Running
    };
    let substitutes = says("called")
        .then(|| ("c".to_owned(), 2))
        .into_iter()
        .collect();
    let rolling = Rolling {
        wave: 2,
        waves: 3,
        pace,
        substitutes,
        ..Rolling::default()
    };
    let text = format!("{}---\n{}nodes: {{role: job}}\n", web("v1"), web("v1"));
    let evidence = Evidence {
        id: "new",
        outline: &Outline::of(&Texts::from([("desired.yaml".into(), text)])),
        tickets: &[
            ("a".into(), 1),
            ("b".into(), 2),
            ("c".into(), 3),
            ("d".into(), 3),
        ]
        .into(),
        census: &census,
        trusts_silence: !says("outage"),
        overdue: says("overdue")
            .then(|| ("b".to_owned(), "is stalled".to_owned()))
            .into_iter()
            .collect(),
    };
    match judge(&rolling, &evidence) {
        Some(Stage::Rolling(Rolling {
            wave: 2,
            substitutes,
            ..
        })) => {
            format!(
                "calls {}",
                Vec::from_iter(substitutes.into_keys()).join(", ")
            )
        }
        Some(stage) => stage.to_string(),
        None => "waits".into(),
    }
}

#[test]
fn a_wave_opens_only_when_those_before_it_have_converged() {
    for (host, expected) in [
        ("converged", "is in wave 3 of 3"),
        ("progressing", "waits"),
        ("degraded", "waits"),
        ("degraded overdue", "has failed: b is stalled"),
        ("degraded overdue drained", "is in wave 3 of 3"),
        ("old converged", "waits"),
        ("old failed", "waits"),
        ("failed", "has failed: b: no image"),
        ("converged paused", "waits"),
        ("failed paused", "has failed: b: no image"),
        (
            "silent converged",
            "has failed: b went silent after taking it",
        ),
        ("silent converged outage", "waits"),
        ("silent old", "is in wave 3 of 3"),
        ("silent old outage", "waits"),
        ("silent drained", "is in wave 3 of 3"),
    ] {
        assert_eq!(
            verdict(["converged", host, "old failed", "old"]),
            expected,
            "{host}"
        );
    }
}

#[test]
fn a_role_whose_hosts_were_skipped_tries_the_release_on_one_more() {
    let gone = "silent old";
    for (hosts, expected) in [
        ([gone, gone, "old", "old"], "calls c"),
        ([gone, "silent drained", "old drained", "old"], "calls d"),
        (["converged", "silent old job", "old", "old job"], "calls d"),
        ([gone, "silent old job", "old", "old job"], "calls c, d"),
        ([gone, gone, "called progressing", "old"], "waits"),
        (
            [gone, gone, "called failed", "old"],
            "has failed: c: no image",
        ),
        ([gone, gone, "called converged", "old"], "is in wave 3 of 3"),
        ([gone, gone, "called silent old", "old"], "calls c, d"),
        (
            ["converged", "silent old job", "old", "old"],
            "is in wave 3 of 3",
        ),
        ([gone; 4], "has failed: no host was left to try it"),
    ] {
        assert_eq!(verdict(hosts), expected, "{hosts:?}");
    }
}

#[test]
fn only_an_unbroken_stall_becomes_overdue() {
    let release = Record {
        id: "new".into(),
        ..super::formats::head().latest
    };
    let (mut stalls, began) = (Stalls::default(), std::time::Instant::now());
    for (minute, words, expected) in [
        (0, "degraded", None),
        (4, "progressing", None),
        (10, "degraded", None),
        (14, "degraded", None),
        (15, "degraded", Some("has been degraded for 5m: no image")),
        (16, "silent old", None),
        (17, "old converged", None),
        (22, "old converged", Some("has not taken it in 5m")),
    ] {
        let hosts = BTreeMap::from([("a".to_owned(), member(words))]);
        let now = began + Duration::from_secs(60 * minute);
        let overdue = stalls.overdue(&release, hosts.iter(), DEFAULT_PATIENCE, now);
        assert_eq!(overdue.get("a").map(String::as_str), expected, "{minute}");
    }
}
