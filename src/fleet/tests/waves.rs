//! How `--waves` is parsed, and how hosts are assigned to waves.

use proptest::{prelude::*, test_runner::RngSeed};

use crate::fleet::waves::{ChangedHost, WaveAssignments, Waves};

fn role(name: &str, count: usize) -> Vec<ChangedHost> {
    let host = |index| ChangedHost {
        is_ingress: name == "edge",
        role: [[("role".into(), name.into())].into()].into(),
        is_drained: false,
        name: format!("{name}{index:03}"),
    };
    (0..count).map(host).collect()
}

/// How many hosts of a role each wave has.
fn sizes(assignments: &WaveAssignments, role: &str) -> Vec<usize> {
    let count = |wave| {
        assignments
            .iter()
            .filter(|(name, its)| name.starts_with(role) && **its == wave)
            .count()
    };
    (1..=assignments.values().copied().max().unwrap_or(0))
        .map(count)
        .collect()
}

fn assign(waves: &str, hosts: Vec<ChangedHost>) -> WaveAssignments {
    waves.parse::<Waves>().unwrap().assign(hosts)
}

#[test]
fn waves_are_cumulative_round_up_and_are_never_empty() {
    for (waves, hosts, expected) in [
        ("1,25%,100%", 100, &[1, 24, 75][..]),
        ("1,25%,100%", 10, &[1, 2, 7]),
        ("1,25%,100%", 3, &[1, 2]),
        ("1,25%,100%", 0, &[]),
        ("2", 5, &[2, 3]),
        ("10,1%,50%", 40, &[10, 10, 20]),
        ("100%", 7, &[7]),
    ] {
        assert_eq!(
            sizes(&assign(waves, role("web", hosts)), "web"),
            expected,
            "{waves} of {hosts}"
        );
    }
}

#[test]
fn roles_are_counted_apart_with_ingress_last_and_drained_hosts_never_first() {
    let mut hosts = [role("edge", 2), role("job", 2), role("web", 8)].concat();
    hosts[2].is_drained = true;
    let assignments = assign("1,25%,100%", hosts);
    assert_eq!(sizes(&assignments, "web"), [1, 1, 6, 0, 0]);
    assert_eq!(sizes(&assignments, "job"), [1, 0, 1, 0, 0]);
    assert_eq!(sizes(&assignments, "edge"), [0, 0, 0, 1, 1]);
    assert_eq!(assignments["job001"], 1);
}

#[test]
fn waves_that_are_invalid_are_refused() {
    for waves in [
        "", "0", "0%", "101%", "1,,2", "-1", "2,2", "50%,25%", "100%,3", "one",
    ] {
        assert!(waves.parse::<Waves>().is_err(), "{waves}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn every_host_gets_one_wave_whatever_their_order(
        first in 1..9usize,
        percent in 1..100usize,
        hosts in (1..40usize, 1..40usize).prop_flat_map(|(web, edge)| Just([role("web", web), role("edge", edge)].concat()).prop_shuffle()),
    ) {
        let waves = format!("{first},{percent}%");
        let assignments = assign(&waves, hosts.clone());
        prop_assert_eq!(&assignments, &assign(&waves, hosts.iter().rev().cloned().collect()));
        prop_assert_eq!(assignments.len(), hosts.len());
        prop_assert!(!sizes(&assignments, "").contains(&0));
        let (web, edge) = (sizes(&assignments, "web"), sizes(&assignments, "edge"));
        prop_assert_eq!(web[0], first.min(web.iter().sum()));
        prop_assert!(web.iter().rposition(|size| *size > 0) < edge.iter().position(|size| *size > 0));
    }
}
