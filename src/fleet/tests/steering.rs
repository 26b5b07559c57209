use std::sync::Arc;

use cutover_core::state::status::{FleetStatus, Status};
use serde_json::json;

use crate::fleet::{
    FleetSnapshot, Head, Instruction, Record, Release, Stage, head::Rolling, steering::Steering,
};

fn blank_status() -> Status {
    let json = r#"{"converged": false, "message": "", "errors": [], "owner": "", "controller": {"running": true},
                   "envoy": {}, "services": [], "current": true, "drained": false}"#;
    serde_json::from_str(json).unwrap()
}

fn record(number: u64, stage: Stage) -> Record {
    Record {
        number,
        id: number.to_string(),
        stage,
        ..super::formats::head().latest
    }
}

/// A host of `wave` whose rollout is in `state` at `step`, after these orders were given in wave 1.
fn situation(
    orders: &[Instruction],
    wave: u32,
    step: usize,
    state: &str,
) -> (FleetSnapshot, Status) {
    let mut stage = Stage::Rolling(Rolling {
        wave: 1,
        waves: 2,
        ..Rolling::default()
    });
    orders
        .iter()
        .for_each(|order| stage = stage.after(order).unwrap());
    if let Stage::Rolling(rolling) = &mut stage {
        rolling.wave = wave;
    }
    let head = Head {
        latest: record(2, stage),
        before: Some(record(1, Stage::Finished { hurried: false })),
    };
    let Record { number, id, .. } = head.assigned(Some(wave)).unwrap().clone();
    let service = json!({"name": "web", "phase": "progressing", "message": "", "traffic": {}, "revisions": [], "history": [],
        "stale": false, "rollout": {"step": step, "steps": 3, "state": state, "message": ""}});
    let fleet = Some(FleetStatus {
        release_id: Some(id.clone()),
        ..FleetStatus::default()
    });
    let release = Some(Arc::new(Release {
        number,
        id,
        texts: Arc::default(),
    }));
    (
        FleetSnapshot {
            release,
            head: Some(head),
            wave: Some(wave),
            ..FleetSnapshot::default()
        },
        Status {
            services: vec![serde_json::from_value(service).unwrap()],
            fleet,
            ..blank_status()
        },
    )
}

#[test]
fn hosts_obey_the_state_that_commands_leave_whenever_they_see_it() {
    use cutover_core::plan::Command;
    let promote = || Instruction::Promote([("web".into(), 1)].into());
    let step = |full| {
        Some(Command::Promote {
            service: "web".into(),
            full,
        })
    };
    for (orders, wave, at, state, expected) in [
        (vec![], 1, 1, "awaitingApproval", None),
        (vec![promote()], 1, 1, "awaitingApproval", step(false)),
        (vec![promote()], 1, 1, "holding", step(false)),
        (vec![promote()], 1, 1, "starting", None),
        (vec![promote(), promote()], 1, 2, "awaitingApproval", None),
        (vec![promote()], 2, 1, "holding", None),
        (vec![promote()], 2, 1, "awaitingApproval", step(false)),
        (
            vec![promote(), Instruction::Pause],
            1,
            1,
            "holding",
            Some(Command::Pause("web".into())),
        ),
        (vec![Instruction::Pause], 1, 1, "paused", None),
        (
            vec![Instruction::Pause, Instruction::Resume],
            1,
            1,
            "paused",
            Some(Command::Resume("web".into())),
        ),
        (vec![], 1, 1, "paused", None),
        (vec![Instruction::Finish], 2, 1, "holding", step(true)),
        (vec![Instruction::Finish], 2, 1, "failed", None),
        (
            vec![Instruction::Abort { by: "ci".into() }],
            1,
            1,
            "starting",
            step(true),
        ),
    ] {
        let (supply, status) = situation(&orders, wave, at, state);
        assert_eq!(
            Steering::default().next(&supply, &status),
            expected,
            "{orders:?} {wave} {at} {state}"
        );
    }
}

#[test]
fn a_rollout_that_begins_after_the_host_has_converged_keeps_its_steps() {
    let (supply, status) = situation(&[Instruction::Finish], 1, 1, "holding");
    let mut steering = Steering::default();
    steering.next(
        &supply,
        &Status {
            converged: true,
            services: Vec::new(),
            ..status.clone()
        },
    );
    assert_eq!(steering.next(&supply, &status), None);
}
