//! Services that are reached only through a gateway, under the same checks as any other.

use super::{scene::service, source::Source, world::World};
use crate::{manifest::objects_from, xds::Listener};

/// The service has a `listen` so that the checks know where to find it, and the planner sees none.
fn source(name: &str, image: u8, steps: &str) -> Source {
    let versions = format!("versions: {{v1: {{image: 'good:{image}'}}}}");
    let text = format!(
        "{{kind: Gateway, name: public, listen: 8080, routes: [{{pipeline: api}}]}}\n---\n\
         {{kind: Pipeline, name: api, steps: {}}}",
        steps.replace("SERVICE", name)
    );
    let mut source = Source::written(&service(
        name,
        &["listen: 8080\nhosts: [web.test]", &versions],
    ));
    source.objects = objects_from(&text);
    source
}

/// Invariant 3, for what a rule names beside clusters.
fn rules_lead_somewhere(world: &World) -> Result<(), String> {
    let held = &world.host.envoy.held;
    for site in held
        .gateway_listeners()
        .map(|(_, site)| &site.content)
        .filter(|site| held.has_listener(&site.listener))
    {
        if !site.filter_chains().all(|id| {
            held.pipelines
                .iter()
                .any(|file| file.filter_chains.contains_key(id))
        }) {
            return Err("3: a route names a pipeline that Envoy lacks".to_owned());
        }
        if !site.internal_routes.is_empty()
            && !held
                .all_listeners()
                .any(|one| matches!(one, Listener::Internal { .. }))
        {
            return Err("3: a route names a relay that Envoy lacks".to_owned());
        }
    }
    Ok(())
}

#[test]
fn releases_renames_and_edits_behind_a_gateway_break_no_invariant() {
    const STEPS: [&str; 3] = [
        "[{proxy: {service: SERVICE}}]",
        "[{rateLimit: {requests: 5}}, {proxy: {service: SERVICE}}]",
        "[{proxy: {service: SERVICE}, jumpIf: {timeout: z}}, {name: z, respond: {}}]",
    ];
    for seed in 1..=40 {
        let mut world = World::new(seed, None, true);
        world.crashes = [0, 5][world.rng.usize(..2)];
        for _ in 0..6 {
            let rng = &mut world.rng;
            let next = source(
                ["web", "web", "www"][rng.usize(..3)],
                rng.u8(..3),
                STEPS[rng.usize(..3)],
            );
            world.set_source(next);
            if let Err(violation) = world.converge(0, rules_lead_somewhere) {
                let trace = world.trace.unwrap_or_default();
                panic!(
                    "seed {seed}: {violation}\n{}",
                    trace[trace.len().saturating_sub(50)..].join("\n")
                );
            }
        }
    }
}
