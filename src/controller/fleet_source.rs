//! Manifests that a fleet supplies.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use cutover_core::{
    base::ServiceName,
    manifest::{HostFacts, Match, Object, ObjectName, RouteTarget, Service, StepAction},
    state::{layout::Layout, observed::FleetHook, status::FleetStatus},
};
use tokio::{
    sync::{Notify, mpsc},
    time::timeout,
};

use super::control::{Call, Request};
use crate::{
    adapters::kv::StoreUrl,
    fleet::{Fleet, FleetSnapshot, FleetWatch},
};

const SURVEY_PATIENCE: Duration = Duration::from_secs(3);

pub struct FleetSource {
    pub feed: FleetWatch,
    /// As it was at the last read.
    pub supply: FleetSnapshot,
    pub ports: BTreeMap<ServiceName, u16>,
}

impl FleetSource {
    pub fn status(&self, host: &HostFacts, hooks: Vec<FleetHook>) -> FleetStatus {
        let release = self.supply.release.as_ref();
        FleetStatus {
            node: host.name.clone(),
            release: release.map(|release| release.number),
            release_id: release.map(|release| release.id.clone()),
            message: self.supply.note(),
            ports: self.ports.clone(),
            hooks,
        }
    }

    /// Notifies `changed` of each new supply, and holds back each request for the status until the
    /// store has been asked. `cutover wait` right after `cutover publish` then waits for that release.
    pub(super) fn attach(
        &self,
        changed: Arc<Notify>,
        mut calls: mpsc::Receiver<Call>,
    ) -> mpsc::Receiver<Call> {
        let (feed, mut supply) = (self.feed.clone(), self.feed.subscribe());
        let (ready, queue) = mpsc::channel(calls.max_capacity());
        tokio::spawn(async move {
            loop {
                let call = tokio::select! {
                    Ok(()) = supply.changed() => {
                        changed.notify_one();
                        continue;
                    }
                    Some(call) = calls.recv() => call,
                    () = ready.closed() => return,
                };
                let (feed, ready) = (feed.clone(), ready.clone());
                tokio::spawn(async move {
                    if matches!(call.request, Request::Follow) {
                        feed.refresh().await;
                    }
                    drop(ready.send(call).await);
                });
            }
        });
        queue
    }
}

/// The port at which an ingress reaches each service. A later definition replaces one of its name.
///
/// An ingress speaks no TLS. Of the other ports, the best is one that is not on loopback, then the
/// service's own, then one whose route takes every request.
pub(super) fn ports<'a>(
    services: impl Iterator<Item = &'a Arc<Service>>,
    objects: impl Iterator<Item = &'a Arc<Object>>,
) -> BTreeMap<ServiceName, u16> {
    #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
    enum Way {
        Own,
        EveryRequest,
        SomeRequests,
    }
    let services: BTreeMap<_, _> = services
        .map(|service| (&service.name, service.listen))
        .collect();
    let objects: BTreeMap<&ObjectName, &Object> =
        objects.map(|object| (&object.name, &**object)).collect();
    let mut ways: Vec<_> = services
        .into_iter()
        .filter_map(|(name, listen)| Some((name, listen?, Way::Own)))
        .collect();
    for gateway in objects
        .values()
        .filter_map(|object| object.gateway())
        .filter(|it| it.tls.is_none())
    {
        ways.extend(
            gateway
                .tcp_service
                .iter()
                .map(|name| (name, gateway.listen, Way::EveryRequest)),
        );
        for route in &gateway.routes {
            let way = if route.matches == Match::default() {
                Way::EveryRequest
            } else {
                Way::SomeRequests
            };
            match &route.target {
                RouteTarget::Service(name) => ways.push((name, gateway.listen, way)),
                RouteTarget::Pipeline(name) => {
                    let pipeline = objects.get(name).and_then(|object| object.pipeline());
                    for step in pipeline.into_iter().flat_map(|pipeline| &pipeline.steps) {
                        if let StepAction::Proxy(proxy) = &step.action {
                            ways.push((&proxy.service, gateway.listen, way));
                        }
                    }
                }
                RouteTarget::Redirect(_) => {}
            }
        }
    }
    ways.sort_by_key(|(_, listen, way)| (listen.ip().is_loopback(), *way, listen.port()));
    let mut ports = BTreeMap::new();
    for (name, listen, _) in ways {
        ports.entry(name.clone()).or_insert(listen.port());
    }
    ports
}

/// For a host on which no controller runs: what the store says, or else what the host took last.
pub async fn look_up(
    url: Result<StoreUrl, String>,
    layout: &Layout,
    host: &HostFacts,
) -> FleetWatch {
    let fetch = async {
        anyhow::Ok(
            FleetSnapshot::fetch(
                &Fleet::new(&url.map_err(anyhow::Error::msg)?)?,
                Some(&host.name),
            )
            .await?,
        )
    };
    let fetched = timeout(SURVEY_PATIENCE, fetch)
        .await
        .unwrap_or_else(|_| Err(anyhow::anyhow!("the store is slow to answer")));
    FleetWatch::fixed(fetched.unwrap_or_else(|error| FleetSnapshot {
        trouble: Some(error.to_string()),
        ..FleetSnapshot::cached(&layout.fleet())
    }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::adapters::source::Source;

    #[test]
    fn a_service_is_offered_at_its_best_port_without_tls() {
        let service =
            |name| format!("{{kind: Service, name: {name}, versions: {{v1: {{image: a}}}}}}");
        let others = [
            "{kind: Service, name: own, listen: 9000, versions: {v1: {image: a}}}",
            "{kind: Gateway, name: a, listen: '127.0.0.1:7999', routes: [{service: web}]}",
            "{kind: Gateway, name: b, listen: 8000, routes: [{prefix: /w, service: web}, {prefix: /p, pipeline: p}, {service: own}]}",
            "{kind: Gateway, name: c, listen: 8001, routes: [{service: web}]}",
            "{kind: Gateway, name: d, listen: 8443, tls: {certificates: [{cert: c, key: k}]}, routes: [{service: sealed}]}",
            "{kind: Pipeline, name: p, steps: [{name: on, proxy: {service: piped}}]}",
        ];
        let documents = ["web", "piped", "sealed", "unreached"]
            .map(service)
            .into_iter()
            .chain(others.map(String::from));
        let text = documents.collect::<Vec<_>>().join("\n---\n");
        let mut source = Source::new("release".as_ref(), None);
        source.give(
            Arc::new([("desired.yaml".to_owned(), text)].into()),
            "release".to_owned(),
        );
        source.skip_named_files();
        let reading = source.read(&[]);
        assert_eq!(reading.problems, []);
        let expected =
            [("own", 9000), ("piped", 8000), ("web", 8001)].map(|(name, port)| (name.into(), port));
        assert_eq!(
            ports(reading.services.iter(), reading.objects.iter()),
            BTreeMap::from(expected)
        );
    }
}
