//! Validates a Pipeline as a whole: the names of its steps, and that Envoy can follow their jumps.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    Pipeline, PipelineStep, raw,
    steps::{RawStep, StepAction},
};
use crate::{
    manifest::{
        kind::ObjectName,
        validator::{Validator, value},
        values::Word,
    },
    yaml::{
        Field,
        finding::{Span, suggest},
        text::quote,
    },
};

const END: &str = "END";
const MOST_STEPS: usize = 64;

/// Validates one Pipeline document.
pub fn validate(
    validator: &mut Validator,
    document: &Field<raw::Pipeline>,
) -> Option<(ObjectName, Pipeline)> {
    let (written, at) = document.located()?;
    let name = validator
        .need(&written.name, at, "name: api")
        .map(|name| name.0.as_str());
    validator.places.name = written.name.at();
    let listed = validator
        .need(&written.steps, at, "steps: [{proxy: {service: web}}]")
        .map(Vec::len);
    if listed == Some(0) {
        validator.refuse(
            written.steps.at(),
            "`steps` is empty",
            "add one, like `{proxy: {service: web}}`",
        );
    }
    validator.at_most(MOST_STEPS, listed.unwrap_or(0), "steps", written.steps.at());

    let items: Vec<_> = written.steps.items().take(MOST_STEPS).collect();
    let names = step_names(validator, &items);
    let mut steps = Vec::new();
    let mut is_whole = listed == Some(items.len());
    for (index, ((step, at), own_name)) in items.iter().zip(&names).enumerate() {
        let action = step.validate(validator, *at, name.unwrap_or_default());
        let jumps = action
            .as_ref()
            .and_then(|action| validate_jumps(validator, step, action, index, &names));
        is_whole &= jumps.is_some();
        if let Some(action) = action {
            steps.push(PipelineStep {
                name: own_name.clone(),
                action,
                jumps: jumps.unwrap_or_default(),
            });
        }
    }
    // With a step or a jump in doubt, others would be blamed for its absence.
    if is_whole {
        report_unreachable_steps(validator, &steps, &items);
        validate_jumps_from_proxies(validator, &steps, &items);
        validator.places.last_step = items.last().map_or(at, |(_, at)| *at);
    }
    Some((ObjectName::pipeline(name?), Pipeline { steps }))
}

fn step_names(validator: &mut Validator, steps: &[(&RawStep, Span)]) -> Vec<String> {
    let mut names = Vec::new();
    for ((step, at), number) in steps.iter().zip(1u32..) {
        let (name, at) = (
            value!(step.name).unwrap_or(number.to_string()),
            step.name.place().unwrap_or(*at),
        );
        if name == END {
            validator.refuse(
                at,
                "`END` is the end of the pipeline",
                "give the step another name",
            );
        } else if names.contains(&name) {
            validator.refuse(
                at,
                format!("there is already a step {}", quote(&name)),
                "rename one of them",
            );
        }
        names.push(name);
    }
    names
}

/// `None` if any is wrong.
fn validate_jumps(
    validator: &mut Validator,
    step: &RawStep,
    action: &StepAction,
    index: usize,
    names: &[String],
) -> Option<BTreeMap<String, usize>> {
    let (mut jumps, results) = (BTreeMap::new(), action.results());
    let mut wrong = step
        .jump_if
        .get()
        .map_or(usize::from(step.jump_if.is_set()), |jumps| jumps.0.len());
    for (Word(result), Word(target), at) in step.jump_if.entries() {
        let later = names
            .iter()
            .skip(index + 1)
            .map(String::as_str)
            .chain([END]);
        match names.iter().position(|name| name == target) {
            _ if !results.contains(&result.as_str()) => {
                let hint = match results.as_slice() {
                    [] => "it gives none, so remove `jumpIf`".to_owned(),
                    _ => suggest(result, results.iter().copied()),
                };
                validator.refuse(
                    at,
                    format!("this step cannot give the result {}", quote(result)),
                    hint,
                );
            }
            _ if target == END => wrong -= 1,
            Some(to) if to > index => {
                jumps.insert(result.clone(), to);
                wrong -= 1;
            }
            Some(_) => validator.refuse(
                at,
                format!("the jump to {} goes backward", quote(target)),
                "jump to a later step",
            ),
            None => validator.refuse(
                at,
                format!("there is no step {}", quote(target)),
                suggest(target, later),
            ),
        }
    }
    (wrong == 0).then_some(jumps)
}

fn report_unreachable_steps(
    validator: &mut Validator,
    steps: &[PipelineStep],
    written: &[(&RawStep, Span)],
) {
    let mut reached = BTreeSet::from([0]);
    for (index, (step, (_, at))) in steps.iter().zip(written).enumerate() {
        if reached.contains(&index) {
            reached.extend(step.jumps.values().copied());
            if !step.action.answers() {
                reached.insert(index + 1);
            }
        } else {
            let hint = "`proxy` and `respond` end the pipeline: jump to this step, move it up, or remove it";
            validator.refuse(
                *at,
                format!("the step {} can never be reached", quote(&step.name)),
                hint,
            );
        }
    }
}

/// By the time of its result the request has left Envoy's filters, and can only be sent again
/// or answered.
fn validate_jumps_from_proxies(
    validator: &mut Validator,
    steps: &[PipelineStep],
    written: &[(&RawStep, Span)],
) {
    let is_proxy = |step: &&PipelineStep| matches!(step.action, StepAction::Proxy(_));
    let targets = |step: &PipelineStep| -> Vec<_> {
        BTreeSet::from_iter(step.jumps.values())
            .into_iter()
            .filter_map(|to| steps.get(*to))
            .collect()
    };
    for (step, (written, _)) in steps.iter().zip(written).filter(|(step, _)| is_proxy(step)) {
        let (at, targets) = (written.jump_if.at(), targets(step).into_iter());
        if let Some(other) = targets.clone().find(|target| !target.action.answers()) {
            let message = format!(
                "Envoy cannot run the step {} after a `proxy`",
                quote(&other.name)
            );
            validator.refuse(
                at,
                message,
                "a `proxy` can jump to a `respond`, or to one other `proxy`",
            );
        }
        let mut proxies = targets.filter(is_proxy);
        let leads_on = |to: &usize| steps.get(*to).is_some_and(|step| is_proxy(&step));
        match (proxies.next(), proxies.next()) {
            (Some(_), Some(_)) => validator.refuse(
                at,
                "Envoy cannot choose between two other `proxy` steps",
                "let these results jump to the same one",
            ),
            (Some(second), None) if second.jumps.values().any(leads_on) => validator.refuse(
                at,
                format!(
                    "Envoy cannot go on to a third `proxy` after {}",
                    quote(&second.name)
                ),
                "let that step jump only to a `respond`",
            ),
            _ => {}
        }
    }
}
