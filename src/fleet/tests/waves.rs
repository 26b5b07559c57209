use proptest::{prelude::*, test_runner::RngSeed};

use crate::fleet::waves::{Changed, Tickets, Waves};

fn role(name: &str, count: usize) -> Vec<Changed> {
    let host = |index| Changed {
        is_ingress: name == "edge",
        role: [[("role".into(), name.into())].into()].into(),
        is_drained: false,
        name: format!("{name}{index:03}"),
    };
    (0..count).map(host).collect()
}

/// How many hosts of a role each wave has.
fn sizes(tickets: &Tickets, role: &str) -> Vec<usize> {
    let count = |wave| {
        tickets
            .iter()
            .filter(|(name, its)| name.starts_with(role) && **its == wave)
            .count()
    };
    (1..=tickets.values().copied().max().unwrap_or(0))
        .map(count)
        .collect()
}

fn assign(waves: &str, hosts: Vec<Changed>) -> Tickets {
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
    let tickets = assign("1,25%,100%", hosts);
    assert_eq!(sizes(&tickets, "web"), [1, 1, 6, 0, 0]);
    assert_eq!(sizes(&tickets, "job"), [1, 0, 1, 0, 0]);
    assert_eq!(sizes(&tickets, "edge"), [0, 0, 0, 1, 1]);
    assert_eq!(tickets["job001"], 1);
}

#[test]
fn waves_that_make_no_sense_are_refused() {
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
        let tickets = assign(&waves, hosts.clone());
        prop_assert_eq!(&tickets, &assign(&waves, hosts.iter().rev().cloned().collect()));
        prop_assert_eq!(tickets.len(), hosts.len());
        prop_assert!(!sizes(&tickets, "").contains(&0));
        let (web, edge) = (sizes(&tickets, "web"), sizes(&tickets, "edge"));
        prop_assert_eq!(web[0], first.min(web.iter().sum()));
        prop_assert!(web.iter().rposition(|size| *size > 0) < edge.iter().position(|size| *size > 0));
    }
}
