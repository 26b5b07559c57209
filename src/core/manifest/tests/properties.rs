use std::{cell::Cell, path::Path, sync::Arc};

use proptest::{
    collection::vec,
    prelude::*,
    sample::{Index, select},
    strategy::Strategy,
    test_runner::{Config, RngSeed, TestRunner},
};

use super::{
    super::{Draft, HostFacts, arbitrary::manifest_text},
    *,
};
use crate::yaml::Finding;

const PIECES: [&str; 36] = [
    "\n",
    "\n  ",
    "\t",
    " ",
    ": ",
    "- ",
    "? ",
    "{",
    "}",
    "[",
    "]",
    ",",
    "&a ",
    "*a",
    "<<: ",
    "!",
    "!!str ",
    "|\n",
    ">-\n",
    "\"",
    "'",
    "\\",
    "#",
    "\n---\n",
    "\n...\n",
    "%",
    "\u{a0}",
    "\u{feff}",
    "\u{1b}",
    "é",
    "=",
    "~",
    "0",
    "-1",
    "99999999999",
    "1e999",
];

fn runner(cases: u32) -> TestRunner {
    TestRunner::new(Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })
}

fn damaged() -> impl Strategy<Value = String> {
    let samples = [
        include_str!("../../../../manifests/stack.yaml"),
        include_str!("../../../../manifests/rollout.yaml"),
        "export A='b'\nC=\"d\\n\" # e\n",
        "",
    ];
    (
        select(samples.to_vec()),
        vec((any::<Index>(), 0..4usize, select(&PIECES[..])), 1..6),
    )
        .prop_map(|(sample, edits)| {
            let mut chars: Vec<char> = sample.chars().collect();
            for (at, removed, piece) in edits {
                let start = at.index(chars.len() + 1);
                chars.splice(start..chars.len().min(start + removed), piece.chars());
            }
            chars.into_iter().collect()
        })
}

#[test]
fn damaged_text_is_accepted_or_gets_printable_problems() {
    let check = |text: String| {
        let _ = parse_env_file(text.as_bytes());
        for problem in services_from(&text).err().unwrap_or_default() {
            let shown = format!(
                "{problem}{}",
                problem.excerpt.as_deref().unwrap_or_default()
            );
            prop_assert!(
                !shown.contains(char::is_control) && problem.hint.is_some(),
                "{shown:?}"
            );
            prop_assert!(problem.report().contains(&problem.message));
        }
        Ok(())
    };
    runner(2000).run(&damaged(), check).unwrap();
}

#[test]
fn random_bytes_are_rejected_with_a_reason() {
    let check = |bytes: Vec<u8>| {
        let _ = parse_env_file(&bytes);
        prop_assert!(
            !ManifestFile::parse(&bytes, "a", Path::new("/"))
                .problems("a", [])
                .is_empty()
        );
        Ok(())
    };
    runner(1000)
        .run(
            &prop_oneof![vec(any::<u8>(), 0..40), vec(9..127u8, 0..40)],
            check,
        )
        .unwrap();
}

#[test]
fn hostile_manifests_are_mostly_accepted_and_survive_storage() {
    let accepted = Cell::new(0);
    let check = |text: String| {
        if let Ok(services) = services_from(&text) {
            accepted.set(accepted.get() + 1);
            let stored = serde_json::to_string(&services).unwrap();
            prop_assert_eq!(
                serde_json::from_str::<Vec<Service>>(&stored).unwrap(),
                services
            );
        }
        Ok(())
    };
    runner(100).run(&manifest_text(), check).unwrap();
    assert!(accepted.get() >= 80, "only {} of 100", accepted.get());
}

#[test]
fn an_edit_is_read_exactly_as_the_whole_file_would_be() {
    let (host, folder) = (
        HostFacts {
            name: "one".into(),
            ..HostFacts::default()
        },
        Path::new("/"),
    );
    let documents = [
        "kind: Service\nname: a\nlisten: 80\nhosts: [a.test]\ndependsOn: [b]\nversions: {v1: {image: a}}\n",
        "name: b\nkind: Service\nversions:\n  v1:\n    image: b\n    envFile: b.env\n    env:\n      A: |+\n        a\n\n",
        "# ${node.name}\nkind: Service\nname: ${node.name}\nversions: {v1: {image: c}}\n...\n",
        "kind: Service\nname: d\nnodes: {role: db}\nversions: {v1: {image: d}}\n",
        "kind: Gateway\nname: e\nlisten: 81\nroutes: [{service: a}]\n",
        "\n# nothing\n",
    ];
    let file = || vec(select(documents.to_vec()), 0..6).prop_map(|chosen| chosen.join("---\n"));
    let stray = proptest::option::weighted(0.4, (any::<Index>(), select(&PIECES[..])));
    let reused = Cell::new(0);
    let check = |(before, mut after, stray): (String, String, Option<(Index, &str)>)| {
        if let Some((at, piece)) = stray {
            after.insert_str(at.index(after.len() + 1), piece);
        }
        let before = ManifestFile::parse_for(&host, before.as_bytes(), "a", folder);
        let incremental = before.parse_edit(&host, after.as_bytes(), "a", folder);
        let whole = ManifestFile::parse_for(&host, after.as_bytes(), "a", folder);
        // A finding at each name shows whether an excerpt there would hide the same text.
        let summary = |file: &ManifestFile| {
            let more = file
                .drafts
                .iter()
                .map(|draft| Finding::new(draft.spans.name, "here", "hint"));
            (
                file.problems("a", more),
                file.objects.len(),
                file.matched,
                file.skipped,
            )
        };
        prop_assert_eq!(
            (&incremental.drafts, summary(&incremental)),
            (&whole.drafts, summary(&whole))
        );
        let is_old = |new: &Draft| {
            before
                .drafts
                .iter()
                .any(|old| Arc::ptr_eq(&old.service, &new.service))
        };
        reused.set(reused.get() + usize::from(incremental.drafts.iter().any(is_old)));
        Ok(())
    };
    runner(1000).run(&(file(), file(), stray), check).unwrap();
    assert!(
        reused.get() > 100,
        "only {} edits kept a service",
        reused.get()
    );
}
