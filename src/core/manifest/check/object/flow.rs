//! The order of a pipeline's steps: its jumps, and what Envoy can make of them.

use std::collections::{BTreeMap, BTreeSet};

use super::{ObjectChecker, ObjectDraft, value};
use crate::{
    manifest::{ObjectName, Pipeline, PipelineStep, Spec, StepAction, written},
    yaml::{
        Field,
        finding::{Span, suggest},
        text::quote,
    },
};

const END: &str = "END";
const MOST_STEPS: usize = 64;

impl ObjectChecker<'_> {
    pub fn pipeline(mut self, document: &Field<written::Pipeline>) -> Option<ObjectDraft> {
        let (written, at) = document.located()?;
        let name = self
            .base
            .need(&written.name, at, "name: api")
            .map(|name| name.0.as_str());
        self.places.name = written.name.at();
        let listed = self
            .base
            .need(&written.steps, at, "steps: [{proxy: {service: web}}]")
            .map(Vec::len);
        if listed == Some(0) {
            self.refuse(
                written.steps.at(),
                "`steps` is empty",
                "add one, like `{proxy: {service: web}}`",
            );
        }
        self.base
            .at_most(MOST_STEPS, listed.unwrap_or(0), "steps", written.steps.at());

        let items: Vec<_> = written.steps.items().take(MOST_STEPS).collect();
        let names = self.step_names(&items);
        let mut steps = Vec::new();
        let mut is_whole = listed == Some(items.len());
        for (index, ((step, at), own_name)) in items.iter().zip(&names).enumerate() {
            let action = self.action(step, *at, name.unwrap_or_default());
            let jumps = action
                .as_ref()
                .and_then(|action| self.jumps(step, action, index, &names));
            is_whole &= jumps.is_some();
            steps.extend(action.map(|action| PipelineStep {
                name: own_name.clone(),
                action,
                jumps: jumps.unwrap_or_default(),
            }));
        }
        // With a step or a jump in doubt, others would be blamed for its absence.
        if is_whole {
            self.reachability(&steps, &items);
            self.jumps_from_proxies(&steps, &items);
            self.places.last_step = items.last().map_or(at, |(_, at)| *at);
        }
        Some(self.finish(
            ObjectName::pipeline(name?),
            Spec::Pipeline(Pipeline { steps }),
        ))
    }

    fn step_names(&mut self, steps: &[(&written::PipelineStep, Span)]) -> Vec<String> {
        let mut names = Vec::new();
        for ((step, at), number) in steps.iter().zip(1u32..) {
            let (name, at) = (
                value!(step.name).unwrap_or(number.to_string()),
                step.name.place().unwrap_or(*at),
            );
            if name == END {
                self.refuse(
                    at,
                    "`END` is the end of the pipeline",
                    "give the step another name",
                );
            } else if names.contains(&name) {
                self.refuse(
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
    fn jumps(
        &mut self,
        step: &written::PipelineStep,
        action: &StepAction,
        index: usize,
        names: &[String],
    ) -> Option<BTreeMap<String, usize>> {
        let (mut jumps, results) = (BTreeMap::new(), action.results());
        let mut wrong = step
            .jump_if
            .get()
            .map_or(usize::from(step.jump_if.is_set()), |jumps| jumps.0.len());
        for (written::Word(result), written::Word(target), at) in step.jump_if.entries() {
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
                    self.refuse(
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
                Some(_) => self.refuse(
                    at,
                    format!("the jump to {} goes backward", quote(target)),
                    "jump to a later step",
                ),
                None => self.refuse(
                    at,
                    format!("there is no step {}", quote(target)),
                    suggest(target, later),
                ),
            }
        }
        (wrong == 0).then_some(jumps)
    }

    fn reachability(&mut self, steps: &[PipelineStep], written: &[(&written::PipelineStep, Span)]) {
        let mut reached = BTreeSet::from([0]);
        for (index, (step, (_, at))) in steps.iter().zip(written).enumerate() {
            if reached.contains(&index) {
                reached.extend(
                    step.jumps
                        .values()
                        .copied()
                        .chain((!step.action.answers()).then_some(index + 1)),
                );
            } else {
                let hint = "`proxy` and `respond` end the pipeline: jump to this step, move it up, or remove it";
                self.refuse(
                    *at,
                    format!("the step {} can never be reached", quote(&step.name)),
                    hint,
                );
            }
        }
    }

    /// By the time of its result the request has left Envoy's filters, and can only be sent again
    /// or answered.
    fn jumps_from_proxies(
        &mut self,
        steps: &[PipelineStep],
        written: &[(&written::PipelineStep, Span)],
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
                self.refuse(
                    at,
                    message,
                    "a `proxy` can jump to a `respond`, or to one other `proxy`",
                );
            }
            let mut proxies = targets.filter(is_proxy);
            let leads_on = |to: &usize| steps.get(*to).is_some_and(|step| is_proxy(&step));
            match (proxies.next(), proxies.next()) {
                (Some(_), Some(_)) => self.refuse(
                    at,
                    "Envoy cannot choose between two other `proxy` steps",
                    "let these results jump to the same one",
                ),
                (Some(second), None) if second.jumps.values().any(leads_on) => self.refuse(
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
}
