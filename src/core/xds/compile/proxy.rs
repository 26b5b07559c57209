//! A `proxy` step. One with no jump is an ordinary route, and one with jumps goes through a relay.

use super::stages::Compiler;
use crate::{
    manifest::{NO_RESULT, PipelineStep, ProxyStep, StepAction},
    xds::{Choice, Filter, Forward, InternalForward, ResultRule, RuleAction},
};

impl Compiler<'_> {
    pub(super) fn proxy(&mut self, step: &PipelineStep, proxy: &ProxyStep) {
        let steps = self.steps;
        let to_proxies = step.jumps.iter().filter_map(|(result, to)| {
            let target = steps.get(*to)?;
            if let StepAction::Proxy(second) = &target.action {
                Some((result, target, second))
            } else {
                None
            }
        });
        let second = to_proxies
            .clone()
            .next()
            .map(|(_, target, second)| self.forward(target, second));
        let again_on = to_proxies
            .map(|(result, ..)| self.outcome(step, result))
            .collect();
        let first = self.forward(step, proxy);

        let has_shares =
            |forward: &Forward| forward.choices.iter().any(|choice| choice.dice.is_some());
        if second.iter().chain([&first]).any(has_shares) {
            // Envoy has one random number for a request, and the service's canaries use that.
            self.prelude(Filter::ThrowDice);
        }
        let ending = if step.jumps.is_empty() {
            RuleAction::Forward(Box::new(first))
        } else {
            let relay = self.relay(self.label(), [first].into_iter().chain(second).collect());
            RuleAction::Hop(InternalForward {
                relay,
                again_on,
                resend: proxy.resend,
            })
        };
        self.exit(None, ending);
    }

    fn forward(&mut self, step: &PipelineStep, proxy: &ProxyStep) -> Forward {
        let mut taken = 0;
        let candidates = proxy.candidates.iter().map(|candidate| {
            let dice = candidate.share.map(|share| {
                taken += share.hundredths();
                (taken - share.hundredths(), taken)
            });
            Choice {
                service: candidate.service.clone(),
                headers: candidate.headers.clone(),
                dice,
            }
        });
        let choices = candidates
            .chain(Forward::to(&proxy.service).choices)
            .collect();
        let mirror = proxy.mirror.as_ref().map(|(service, share)| {
            let key = format!("{}-mirror-{}", self.out.id, self.out.relays.len());
            (self.relay(key, vec![Forward::to(service)]), *share)
        });
        let answers = step.jumps.iter().filter_map(|(result, to)| {
            let target = self.steps.get(*to)?;
            let StepAction::Respond(response) = &target.action else {
                return None;
            };
            Some((
                self.outcome(step, result),
                (self.outcome(target, NO_RESULT), response.clone()),
            ))
        });
        let verdict = ResultRule {
            step: self.place(step),
            failure_codes: proxy.failure_codes.clone(),
            answers: answers.collect(),
        };
        Forward {
            choices,
            mirror,
            timeout: proxy.timeout,
            retry: proxy.retry.clone(),
            verdict: Some(verdict),
        }
    }
}
