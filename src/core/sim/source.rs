//! A source of manifests, and the edits that people make to it.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    sync::{Arc, LazyLock},
    time::Duration,
};

use fastrand::Rng;

use crate::{
    base::{ServiceName, VersionName, Weight},
    manifest::{
        Analysis, Container, Endpoint, Hook, Maintenance, Object, ObjectName, Protocol, Rollout,
        Service, Step, Strategy, Version, services_from,
    },
    plan::Desired,
};

pub const DRAIN: Duration = Duration::from_secs(8);
pub const STANDBY: Duration = Duration::from_secs(20);
/// An image's name says how it behaves. `local` ones are on the host from the start.
pub const SOUND: [&str; 2] = ["good", "local"];
const FLAWED: [&str; 5] = ["sick", "crashing", "erring", "missing", "unmigrated"];
pub const TAGS: u8 = 4;

static PLAIN: LazyLock<Service> = LazyLock::new(|| {
    let text = "kind: Service\nname: a\nlisten: 80\nhealth: {startTimeout: 15s}\nversions: {v1: {image: good:0}}";
    Service {
        drain_timeout: DRAIN,
        ..services_from(text).unwrap().remove(0)
    }
});

/// A service may depend on or call those in earlier places.
#[derive(Clone, Default)]
pub struct Source {
    places: [Option<Service>; 3],
    pub services: BTreeMap<ServiceName, Arc<Service>>,
    /// With any, they stand in for the services' `listen`.
    pub objects: BTreeMap<ObjectName, Arc<Object>>,
}

impl Source {
    pub fn random(rng: &mut Rng) -> Self {
        let mut source = Self::default();
        for place in 0..[1, 1, 2, 3][rng.usize(..4)] {
            source.places[place] = Some(new_service(place, rng));
        }
        for _ in 0..rng.u8(..8) {
            source.edit(false, rng);
        }
        source.mend();
        source
    }

    /// It cannot be edited.
    pub fn written(manifest: &str) -> Self {
        let services = services_from(manifest).unwrap_or_else(|problems| panic!("{problems:#?}"));
        let named = |service: Service| {
            (
                service.name.clone(),
                Arc::new(Service {
                    drain_timeout: DRAIN,
                    health: PLAIN.health.clone(),
                    ..service
                }),
            )
        };
        Self {
            services: services.into_iter().map(named).collect(),
            ..Self::default()
        }
    }

    pub fn desired(&self) -> Desired {
        let mut services = self.services.clone();
        for service in services.values_mut().filter(|_| !self.objects.is_empty()) {
            Arc::make_mut(service).listen = None;
        }
        Desired {
            services,
            objects: self.objects.clone(),
            is_complete: true,
            remove_after: Duration::from_secs(3),
        }
    }

    pub fn edit(&mut self, may_be_flawed: bool, rng: &mut Rng) {
        let present: Vec<_> = (0..3)
            .filter(|place| self.places[*place].is_some())
            .collect();
        let place = present[rng.usize(..present.len())];
        let earlier = rng
            .choice(&self.places[..place])
            .and_then(|other| Some(other.as_ref()?.name.clone()));
        let Some(service) = &mut self.places[place] else {
            return;
        };
        let name = VersionName::from(["v1", "v2", "v3"][rng.usize(..3)]);
        let share = Weight::from_hundredths(rng.u32(..5) * 1000);
        match rng.u8(..24) {
            0..=2 => drop(service.versions.insert(name, version(may_be_flawed, rng))),
            3..=5 => drop(
                service
                    .versions
                    .insert(service.default.clone(), version(may_be_flawed, rng)),
            ),
            6 => {
                service.versions = BTreeMap::from([(name.clone(), version(may_be_flawed, rng))]);
                service.default = name;
            }
            7 if name != service.default => drop(service.versions.remove(&name)),
            7 | 8 => service.default = rng.choice(service.versions.keys()).unwrap().clone(),
            9 | 10 => {
                service
                    .versions
                    .entry(name.clone())
                    .or_insert_with(|| version(may_be_flawed, rng));
                service.canary.insert(name, share);
            }
            11 => drop(service.mirror.insert(name, share)),
            12 => containers(service).for_each(|container| container.replicas = rng.u32(1..4)),
            13 => containers(service).for_each(|container| container.spec.init ^= true),
            14 if service.strategy != Strategy::Recreate => {
                service.strategy = Strategy::Surge {
                    max: rng.choice([None, Some(1), Some(1), Some(2)]).unwrap(),
                };
            }
            14 | 15 => toggle(
                &mut service.pre_start,
                Hook {
                    is_for_fleet: false,
                    entrypoint: None,
                    command: None,
                    timeout: DRAIN * 2,
                },
            ),
            16 => toggle(&mut service.rollout, rollout(rng)),
            17 => toggle(&mut service.warmup, Duration::from_secs(2)),
            18 => toggle(
                &mut service.maintenance,
                Maintenance {
                    status: 503,
                    body: String::new(),
                },
            ),
            19 => service.listen = Some(address(place, service.protocol, rng)),
            20 => service.depends_on = earlier.into_iter().collect(),
            21 => service.egress = earlier.into_iter().collect(),
            22 => service.name = service_name(place, rng),
            _ => match rng.usize(..3) {
                other if self.places[other].is_none() => {
                    self.places[other] = Some(new_service(other, rng))
                }
                other if present.len() > 1 => self.places[other] = None,
                _ => {}
            },
        }
        self.admit();
    }

    pub fn change(&mut self, name: &ServiceName, change: impl FnOnce(&mut Service)) {
        change(
            self.places
                .iter_mut()
                .flatten()
                .find(|service| service.name == *name)
                .unwrap(),
        );
        self.admit();
    }

    /// Replaces each image that cannot work.
    pub fn mend(&mut self) {
        for container in self.places.iter_mut().flatten().flat_map(containers) {
            if !SOUND
                .iter()
                .any(|kind| container.spec.image.starts_with(kind))
            {
                container.spec.image = "good:0".to_owned();
            }
        }
        self.admit();
    }

    /// Takes out whatever the reader of manifests would refuse.
    fn admit(&mut self) {
        let mut admitted = BTreeMap::<ServiceName, Arc<Service>>::new();
        for service in self.places.iter_mut().flatten() {
            service
                .depends_on
                .retain(|name| admitted.contains_key(name));
            service.egress.retain(|name| {
                admitted
                    .get(name)
                    .is_some_and(|callee| callee.protocol == Protocol::Http)
            });
            fit(service);
            let unchanged = self
                .services
                .get(&service.name)
                .filter(|before| ***before == *service);
            admitted.insert(
                service.name.clone(),
                unchanged
                    .cloned()
                    .unwrap_or_else(|| Arc::new(service.clone())),
            );
        }
        self.services = admitted;
    }
}

fn fit(service: &mut Service) {
    if service.strategy == Strategy::Recreate {
        service.versions.retain(|name, _| *name == service.default);
        service.rollout = None;
        containers(service).for_each(|container| container.replicas = 1);
    }
    if service.protocol != Protocol::Http {
        (service.maintenance, service.version_header) = (None, None);
        service.hosts.clear();
        service.mirror.clear();
        service
            .rollout
            .iter_mut()
            .for_each(|rollout| rollout.analysis = None);
    }
    if service.protocol == Protocol::None {
        (service.listen, service.warmup) = (None, None);
        service.canary.clear();
        service
            .rollout
            .iter_mut()
            .for_each(|rollout| rollout.steps.clear());
        for version in service
            .versions
            .values_mut()
            .filter(|version| matches!(version, Version::Endpoints(_)))
        {
            *version = PLAIN.versions[&PLAIN.default].clone();
        }
    }
    for shares in [&mut service.canary, &mut service.mirror] {
        shares.retain(|name, _| *name != service.default && service.versions.contains_key(name));
    }
}

fn new_service(place: usize, rng: &mut Rng) -> Service {
    let protocol = match rng.u8(..6) {
        0 => Protocol::Tcp,
        1 => Protocol::None,
        _ => Protocol::Http,
    };
    let surge = Strategy::Surge {
        max: rng.bool().then_some(1),
    };
    Service {
        name: service_name(place, rng),
        protocol,
        listen: Some(address(place, protocol, rng)),
        hosts: vec![format!("{place}.test")],
        versions: BTreeMap::from([(PLAIN.default.clone(), version(false, rng))]),
        strategy: if rng.u8(..6) == 0 {
            Strategy::Recreate
        } else {
            surge
        },
        rollout: (rng.u8(..3) == 0).then(|| rollout(rng)),
        ..PLAIN.clone()
    }
}

fn service_name(place: usize, rng: &mut Rng) -> ServiceName {
    format!("{}{place}", rng.char('a'..='c')).as_str().into()
}

/// One of two ports that share a route table, one that does not, or one that services share.
fn address(place: usize, protocol: Protocol, rng: &mut Rng) -> SocketAddr {
    let own = [8080, 8088, 8100][rng.usize(..3)] + u16::try_from(place).unwrap();
    SocketAddr::from((
        [0, 0, 0, 0],
        if protocol == Protocol::Http && rng.u8(..3) == 0 {
            80
        } else {
            own
        },
    ))
}

fn version(may_be_flawed: bool, rng: &mut Rng) -> Version {
    if rng.u8(..8) == 0 {
        let endpoint = |_| Endpoint::Tcp {
            host: "127.0.0.1".to_owned(),
            port: rng.u16(3000..3004),
        };
        return Version::Endpoints((0..2).map(endpoint).collect());
    }
    let kinds: &[&str] = if may_be_flawed && rng.u8(..4) == 0 {
        &FLAWED
    } else {
        &SOUND
    };
    let mut version = PLAIN.versions[&PLAIN.default].clone();
    if let Version::Container(container) = &mut version {
        container.spec.image = format!("{}:{}", kinds[rng.usize(..kinds.len())], rng.u8(..TAGS));
        container.replicas = [1, 1, 2, 3][rng.usize(..4)];
    }
    version
}

fn rollout(rng: &mut Rng) -> Rollout {
    let step = |weight| Step {
        weight: Weight::from_hundredths(weight),
        hold: Duration::from_secs(rng.u64(..3)),
        approve: rng.u8(..5) == 0,
    };
    Rollout {
        steps: [1000, 6000].map(step)[..rng.usize(..3)].to_vec(),
        analysis: rng.bool().then(Analysis::default),
        standby: STANDBY,
        deadline: Duration::from_secs(60),
        notify: Vec::new(),
    }
}

fn containers(service: &mut Service) -> impl Iterator<Item = &mut Container> {
    service
        .versions
        .values_mut()
        .filter_map(|version| match version {
            Version::Container(container) => Some(&mut **container),
            Version::Endpoints(_) | Version::Discovered(_) => None,
        })
}

fn toggle<T>(setting: &mut Option<T>, value: T) {
    *setting = setting.is_none().then_some(value);
}
