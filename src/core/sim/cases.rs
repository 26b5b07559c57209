//! The shortest story of each fault that the random runs have found. The checker judges every step.

use std::{sync::Arc, time::Duration};

use super::{
    faults::{Fault, Harm},
    scene::{host_with, service, web},
    world::World,
};
use crate::{
    base::Timestamp,
    plan::{Command, Job, apply_command},
    xds::FileId,
};

const ONE: &str = "versions: {v1: {image: good:1}}";
const PAIR: &str = "versions: {v1: {image: good:1, replicas: 2}}";
const NEXT: &str = "versions: {v1: {image: good:2}}";
const TWO: &str = "versions: {v1: {image: good:1}, v2: {image: good:2}}";
const HOOK: &str = "hooks: {preStart: {command: [migrate]}}";
const ENDPOINT: &str = "versions: {v1: {endpoints: ['localhost:3000']}}";
const TCP: &str = "protocol: tcp\nlisten: 5432";
const MINUTE: Duration = Duration::from_secs(60);

#[test]
fn a_retry_does_not_repeat_a_hook_that_succeeds() {
    let mut world = host_with(&web(&[ONE]));
    world.apply(&web(&[NEXT, HOOK]));
    world.run_until(|world| world.ledger.created.len() == 2);
    world.stalled = |job| matches!(job, Job::InspectImage(_));
    world.command(&Command::Retry("web".into()));
    world.run_for(MINUTE / 6);
    world.settle();
    assert_eq!(world.ledger.created.len(), 3);
}

#[test]
fn max_surge_leaves_room_for_a_version_beside_the_default() {
    let keys = |tag| {
        format!(
            "versions: {{v1: {{image: good:1, replicas: 3}}, v2: {{image: good:{tag}, replicas: 2}}}}"
        )
    };
    let mut world = host_with(&web(&["maxSurge: 1\ndefault: v1", &keys(2)]));
    world.apply(&web(&["maxSurge: 1\ndefault: v1", &keys(3)]));
    world.settle();
}

#[test]
fn a_sick_instance_drains_though_the_controller_restarts() {
    let mut world = host_with(&web(&[PAIR]));
    world.run_for(MINUTE);
    world.send_slow_requests();
    world.harm(&world.instance_of("v1"), Harm::Sick);
    world.step().unwrap();
    world.crash();
    world.settle();
}

#[test]
fn a_port_stays_open_when_the_records_are_lost() {
    let mut world = host_with(&web(&[ONE]));
    world.ledger.writes.clear();
    world.suffer(Fault::RecordsLost);
    world.settle();
    assert_eq!(
        world
            .ledger
            .writes
            .iter()
            .filter(|file| **file == FileId::Listeners)
            .count(),
        1
    );
}

#[test]
fn lost_routes_keep_their_clusters() {
    let mut world = host_with(&service("db", &[TCP, ONE]));
    world.suffer(Fault::RecordsLost);
    world.settle();

    let mut world = host_with(&web(&[TWO, "default: v1\ncanary: {v2: 10}"]));
    world.harm(&world.instance_of("v2"), Harm::Sick);
    world.suffer(Fault::RecordsLost);
    world.run_for(MINUTE);
}

#[test]
fn a_release_to_or_from_endpoints_survives_the_loss_of_memory() {
    for (old, new) in [(ENDPOINT, ONE), (ONE, ENDPOINT)] {
        let mut world = host_with(&web(&[old]));
        world.apply(&web(&[new]));
        world.suffer(Fault::DockerDown);
        world.lose_memory();
        world.settle();
    }
}

#[test]
fn a_renamed_tcp_service_serves_until_its_successor_does() {
    let mut world = host_with(&service("db", &[TCP, ONE]));
    world.stalled = |job| matches!(job, Job::Start(_));
    world.apply(&service("store", &[TCP, ONE]));
    world.run_for(MINUTE / 6);
    world.settle();
}

#[test]
fn the_time_to_drain_begins_when_envoy_has_loaded_the_file() {
    let mut world = host_with(&web(&[PAIR]));
    world.apply(&web(&[ONE]));
    let end = world.now + MINUTE / 6;
    while world.now < end {
        world.step().unwrap();
        world.unread.clear();
    }
    world.unread.insert(FileId::Clusters);
    world.send_slow_requests();
    world.settle();
}

#[test]
fn an_ended_instance_holds_up_convergence() {
    let mut world = host_with(&web(&[PAIR]));
    world.apply(&web(&[ONE]));
    world.send_slow_requests();
    world.run_until(|world| world.ledger.routed.len() == 1);
    let surplus = world
        .host
        .containers
        .keys()
        .find(|id| !world.ledger.routed.contains(id))
        .unwrap()
        .clone();
    world.stalled = |job| matches!(job, Job::ReadLog(_));
    world.harm(&surplus, Harm::Killed);
    world.run_for(MINUTE / 6);
    assert!(!world.controller.plan.is_converged());
}

#[test]
fn a_hook_that_is_being_started_is_not_removed() {
    let mut world = host_with(&web(&[ONE]));
    world.stalled = |job| matches!(job, Job::Start(_));
    world.apply(&web(&[NEXT, HOOK]));
    world.run_until(|world| world.ledger.created.len() == 2);
    world.command(&Command::Retry("web".into()));
    world.run_for(MINUTE / 20);
    world.settle();
    assert_eq!(world.ledger.created.len(), 3);
}

#[test]
fn the_last_routed_service_goes_though_all_state_is_lost() {
    let worker = service("worker", &["protocol: none", ONE]);
    let mut world = host_with(&(web(&[ONE]) + &worker));
    world.apply(&worker);
    world.suffer(Fault::RecordsLost);
    world.lose_memory();
    world.settle();
}

#[test]
fn a_sick_standby_that_is_also_a_version_is_reported() {
    let rollout = "rollout: {steps: [{weight: 50, hold: 1s}]}";
    let mut world = host_with(&web(&[TWO, rollout, "default: v1"]));
    world.apply(&web(&[TWO, rollout, "default: v2"]));
    world.run_until(|world| {
        world
            .saved
            .services
            .values()
            .all(|memory| memory.standby.is_some())
    });
    world.harm(&world.instance_of("v1"), Harm::Sick);
    world.run_for(MINUTE / 20);
    assert!(
        world.controller.plan.services[0]
            .message
            .contains("v1 has 0 of 1 ready")
    );
}

#[test]
fn a_renamed_service_serves_on_when_the_records_are_lost() {
    let mut world = host_with(&web(&[ONE]));
    world.stalled = |job| matches!(job, Job::Start(_));
    world.apply(&web(&[ONE]).replace("name: web", "name: site"));
    world.suffer(Fault::RecordsLost);
    world.run_for(MINUTE / 6);
    world.settle();
}

#[test]
fn a_canary_can_go_while_envoy_cannot_be_asked() {
    let mut world = host_with(&web(&[TWO, "default: v1\ncanary: {v2: 10}"]));
    world.suffer(Fault::AdminSilent);
    world.crash();
    world.apply(&web(&[ONE]));
    world.settle();
}

#[test]
fn a_dependant_keeps_its_route_when_all_state_is_lost() {
    let mut world = host_with(&(service("db", &[TCP, ONE]) + &web(&[ONE, "dependsOn: [db]"])));
    world.suffer(Fault::RecordsLost);
    world.lose_memory();
    world.settle();
}

#[test]
fn a_stored_time_does_not_cut_a_drain_short() {
    let mut world = host_with(&web(&[PAIR]));
    world.apply(&web(&[ONE]));
    world.send_slow_requests();
    world.run_until(|world| {
        world
            .controller
            .remembered
            .services
            .values()
            .any(|memory| !memory.draining.is_empty())
    });
    world.save();
    world.crash();
    for memory in world.saved.services.values_mut() {
        Arc::make_mut(memory)
            .draining
            .values_mut()
            .for_each(|since| *since = Timestamp(0));
    }
    world.settle();
}

#[test]
fn a_handover_that_was_not_saved_keeps_its_traffic() {
    let mut world = host_with(&web(&[ONE]));
    let before = world.saved.clone();
    world.stalled = |job| matches!(job, Job::Remove { .. });
    world.apply(&web(&[ENDPOINT]));
    world.send_slow_requests();
    world.run_until(|world| {
        world
            .records
            .clusters_of(&"web".into())
            .unwrap()
            .revisions
            .values()
            .all(|pool| {
                pool.endpoints
                    .keys()
                    .all(|id| !world.ledger.created.contains(id))
            })
    });
    world.crash();
    world.saved = before;
    world.apply(&web(&[NEXT]));
    world.settle();
}

#[test]
fn a_pool_is_not_tried_before_envoy_has_its_new_member() {
    let mut world = host_with(&web(&[ONE]));
    world.lose_memory();
    world.harm(&world.instance_of("v1"), Harm::Killed);
    world.apply(&web(&[ONE, "maintenance: {status: 503}"]));
    for _ in 0..20 {
        world.step().unwrap();
        world.unread.clear();
        assert!(
            !world.controller.plan.services[0]
                .message
                .contains("through Envoy")
        );
    }
    world.settle();
}

#[test]
fn lost_routes_keep_their_clusters_through_a_change_of_protocol() {
    let (http, tcp) = (web(&[ONE]), service("web", &[TCP, ONE]));
    for (old, new) in [(&http, &tcp), (&tcp, &http)] {
        let mut world = host_with(old);
        world.apply(new);
        world.suffer(Fault::RecordsLost);
        world.settle();
    }
}

#[test]
fn a_pin_to_an_adopted_revision_that_has_died_is_not_converged() {
    let mut world = host_with(&web(&[ONE]));
    world.stalled = |job| matches!(job, Job::Pull(_));
    world.apply(&web(&[NEXT]));
    world.lose_memory();
    world.run_for(MINUTE / 20);
    world.command(&Command::Rollback {
        service: "web".into(),
        to: None,
    });
    world.harm(&world.instance_of("v1"), Harm::Killed);
    world.run_for(MINUTE / 6);
    assert!(
        world.controller.plan.services[0]
            .message
            .contains("cannot be started")
    );
}

#[test]
fn rollback_all_keeps_a_service_whose_memory_was_lost() {
    let mut world = host_with(&web(&[ONE]));
    world.lose_memory();
    world.settle();
    world.command(&Command::RollbackAll);
    world.run_for(MINUTE);
    assert_eq!(world.ledger.routed.len(), 1);
}

#[test]
fn envoy_does_not_start_before_its_files_are_written() {
    let mut world = host_with(&web(&[ONE]));
    world.suffer(Fault::EnvoyKilled);
    world.suffer(Fault::RecordsLost);
    world.suffer(Fault::DiskFull);
    world.run_until(|world| {
        world
            .controller
            .observed
            .jobs
            .contains_key(&Job::StartEnvoy.key())
    });
    assert!(world.records.listeners.is_some());
}

#[test]
fn a_rollback_that_was_not_saved_keeps_its_traffic() {
    let mut world = host_with(&web(&[TWO, "default: v1"]));
    world.apply(&web(&[TWO, "default: v2"]));
    world.settle();
    let before = world.saved.clone();
    world.command(&Command::Rollback {
        service: "web".into(),
        to: None,
    });
    world.run_until(|world| {
        world
            .records
            .clusters_of(&"web".into())
            .unwrap()
            .revisions
            .len()
            == 1
    });
    world.crash();
    world.saved = before;
    world.settle();
}

#[test]
fn a_service_goes_though_only_its_clusters_are_on_record() {
    let worker = service("worker", &["protocol: none", ONE]);
    let mut world = host_with(&(web(&[ONE]) + &worker));
    world.apply(&worker);
    world.suffer(Fault::EnvoyKilled);
    world.lose_memory();
    (world.records.tables, world.records.listeners) = Default::default();
    world.doubt_promises();
    world.settle();
}

#[test]
fn recreate_starts_one_of_two_revisions_that_share_the_default() {
    let mut world = host_with(&web(&[ONE, "warmup: 1m"]));
    world.apply(&web(&[NEXT, "warmup: 1m"]));
    world.run_until(|world| {
        world
            .saved
            .services
            .values()
            .all(|memory| memory.default_slot.len() == 2)
    });
    world.stalled = |job| matches!(job, Job::Pull(_));
    world.apply(&web(&[
        "strategy: recreate\nversions: {v1: {image: good:3}}",
    ]));
    world.suffer(Fault::Reboot);
    world.run_for(MINUTE / 6);
    world.settle();
}

#[test]
fn a_canary_that_is_all_there_is_serves_until_the_first_default_can() {
    let entrance = ("0.0.0.0:8080".parse().unwrap(), Some("web.test".to_owned()));
    let mut world = host_with(&service("worker", &["protocol: none", ONE]));
    world.stalled = |job| matches!(job, Job::Start(_));
    let both = "versions: {v1: {image: good:1}, v2: {endpoints: ['localhost:3000']}}";
    world.apply(&web(&[both, "default: v1\ncanary: {v2: 10}"]));
    world.run_until(|world| world.serves(&entrance));
    world.apply(&web(&[ONE]));
    world.ledger.promised.insert(entrance);
    world.run_for(MINUTE / 6);
    world.settle();
}

#[test]
fn max_surge_holds_while_a_restarted_controller_cannot_ask_envoy() {
    let keys = |tag| {
        format!(
            "maxSurge: 1\nmaintenance: {{}}\nversions: {{v1: {{image: good:{tag}, replicas: 2}}}}"
        )
    };
    let mut world = host_with(&web(&[&keys(1)]));
    world.apply(&web(&[&keys(2)]));
    world.run_until(|world| world.ledger.seen_healthy.len() == 4);
    world.suffer(Fault::AdminSilent);
    world.crash();
    world.settle();
    assert_eq!(world.ledger.created.len(), 4);
}

#[test]
fn an_abort_in_mid_pull_is_tied_to_the_image_that_comes() {
    let mut world = host_with(&web(&[ONE]));
    world.stalled = |job| matches!(job, Job::Pull(_));
    world.apply(&web(&[NEXT]));
    world.run_for(MINUTE / 12);
    world.command(&Command::Abort("web".into()));
    world.stalled = |_| false;
    world.run_for(MINUTE / 6);
    let memory = world
        .controller
        .remembered
        .services
        .values()
        .next()
        .unwrap();
    assert!(memory.failure.as_ref().unwrap().desired.revision.is_some());
}

#[test]
fn a_rollout_with_no_analysis_promotes_no_candidate_that_is_down() {
    for (harm, is_turned_back) in [(Harm::Killed, true), (Harm::Sick, false)] {
        let keys = |tag| {
            format!(
                "rollout: {{steps: [{{weight: 50, hold: 5s}}]}}\nversions: {{v{tag}: {{image: good:{tag}}}}}"
            )
        };
        let mut world = host_with(&service("db", &[TCP, &keys(1)]));
        let memory = |world: &World| {
            world
                .controller
                .remembered
                .services
                .values()
                .next()
                .unwrap()
                .clone()
        };
        world.apply(&service("db", &[TCP, &keys(2)]));
        world.run_until(|world| {
            memory(world)
                .rollout
                .as_ref()
                .is_some_and(|progress| progress.hold.is_some())
        });
        world.stalled = |job| matches!(job, Job::Start(_));
        world.harm(&world.instance_of("v2"), harm);
        world.run_for(MINUTE / 6);
        assert_eq!(memory(&world).failure.is_some(), is_turned_back);
        assert!(
            memory(&world)
                .rollout
                .as_ref()
                .is_none_or(|progress| progress.step == 0)
        );
    }
}

#[test]
fn a_rollout_that_is_past_its_last_step_cannot_be_paused() {
    let keys = "maxSurge: 1\nrollout: {steps: [{weight: 5, hold: 1s}], analysis: false}";
    let mut world = host_with(&web(&[PAIR, keys]));
    world.apply(&web(&[&PAIR.replace("good:1", "good:2"), keys]));
    world.run_until(|world| {
        world
            .saved
            .services
            .values()
            .any(|it| it.rollout.as_ref().is_some_and(|it| it.step == 1))
    });
    let refusal = apply_command(
        &Command::Pause("web".into()),
        &world.saved,
        &world.desired.services,
        world.now,
    );
    assert!(refusal.unwrap_err().contains("has passed its last step"));
}
