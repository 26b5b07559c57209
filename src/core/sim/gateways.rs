//! Random edits to a service that is reached only through a gateway, under the same checks as any
//! other.

use super::{scripted::service, source::Source, world::World};
use crate::{manifest::objects_from, xds::Listener};

/// A service behind a gateway and a pipeline with these `steps`. The service has a `listen` only so
/// that the checker knows its frontend: [`Source::desired`] hides that from the planner.
fn source(name: &str, image: u8, steps: &str) -> Source {
    let versions = format!("versions: {{v1: {{image: 'good:{image}'}}}}");
    let text = format!(
        "{{kind: Gateway, name: public, listen: 8080, routes: [{{pipeline: api}}]}}\n---\n\
         {{kind: Pipeline, name: api, steps: {}}}",
        steps.replace("SERVICE", name)
    );
    let mut source = Source::from_manifest(&service(
        name,
        &["listen: 8080\nhosts: [web.test]", &versions],
    ));
    source.objects = objects_from(&text);
    source
}

/// Extends invariant 3 to the other things that a gateway's routes name: filter chains and internal
/// listeners.
fn check_gateway_references(world: &World) -> Result<(), String> {
    let active = &world.host.envoy.active;
    for gateway in active
        .gateway_listeners()
        .map(|(_, gateway)| &gateway.content)
        .filter(|gateway| active.has_listener(&gateway.listener))
    {
        if !gateway.filter_chains().all(|id| {
            active
                .pipelines
                .iter()
                .any(|file| file.filter_chains.contains_key(id))
        }) {
            return Err("3: a route names a pipeline that Envoy lacks".to_owned());
        }
        if !gateway.internal_routes.is_empty()
            && !active
                .all_listeners()
                .any(|listener| matches!(listener, Listener::Internal { .. }))
        {
            return Err("3: a route names an internal listener that Envoy lacks".to_owned());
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
        world.crash_percent = [0, 5][world.rng.usize(..2)];
        for _ in 0..6 {
            let rng = &mut world.rng;
            let next = source(
                ["web", "web", "www"][rng.usize(..3)],
                rng.u8(..3),
                STEPS[rng.usize(..3)],
            );
            world.set_source(next);
            if let Err(violation) = world.converge(0, check_gateway_references) {
                let trace = world.trace.unwrap_or_default();
                panic!(
                    "seed {seed}: {violation}\n{}",
                    trace[trace.len().saturating_sub(50)..].join("\n")
                );
            }
        }
    }
}
