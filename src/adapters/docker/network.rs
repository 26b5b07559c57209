//! The networks that containers join: the manifest's, and this owner's own for `port:`.

use std::{
    collections::{BTreeSet, HashMap},
    net::IpAddr,
    time::Duration,
};

use bollard::models::{
    EndpointIpamConfig, EndpointSettings, Ipam, Network, NetworkCreateRequest, NetworkInspect,
};
use ipnet::IpNet;

use super::{
    Engine, Error, Launch, Result,
    engine::{EFFECT, QUESTION},
    error::{Cause, if_found},
    labels::{self, Entrance, Purpose},
    subnet::Subnet,
};

const MTU: &str = "com.docker.network.driver.mtu";
const SUBNET_TRIES: u32 = 6;

/// A network's name, and a container's place on it.
pub(super) type Membership = (String, EndpointSettings);

impl Engine {
    pub(super) fn port_network(&self) -> String {
        format!("cutover-{}", self.owner)
    }

    /// The networks that the container is to join, created if missing. None means Docker's default.
    pub(super) async fn memberships(
        &self,
        launch: &Launch,
        purpose: Purpose<'_>,
    ) -> Result<Vec<Membership>> {
        let mut memberships = Vec::new();
        if let Some(Entrance::Port(_)) = Entrance::of(launch, purpose) {
            if let Some(mode @ ("host" | "none")) = launch.spec.network.as_deref() {
                let reason = "`port` needs a container with an address of its own";
                return Err(Error::new(format!("use network {mode}"), reason));
            }
            let ipv4_address = Some(self.free_address(&launch.avoid).await?);
            let ipam_config = Some(EndpointIpamConfig {
                ipv4_address,
                ..Default::default()
            });
            memberships.push((
                self.port_network(),
                EndpointSettings {
                    ipam_config,
                    ..Default::default()
                },
            ));
        }
        if let Some(name) = &launch.spec.network {
            self.ensure_network(name).await?;
            let aliases = launch
                .is_instance(purpose)
                .then(|| launch.spec.aliases.iter().cloned().collect());
            memberships.push((
                name.clone(),
                EndpointSettings {
                    aliases,
                    ..Default::default()
                },
            ));
        }
        Ok(memberships)
    }

    async fn ensure_network(&self, name: &str) -> Result<()> {
        if self.networks_named(name).await?.is_empty() {
            let _turn = self.network_creation.lock().await;
            if self.networks_named(name).await?.is_empty() {
                self.create_network(name, None).await?;
            }
        }
        Ok(())
    }

    async fn free_address(&self, avoid: &BTreeSet<IpAddr>) -> Result<String> {
        let name = self.port_network();
        let network = match self.network_details(&name).await? {
            Some(network) => network,
            None => self.create_port_network(&name).await?,
        };
        let operation = || format!("find an address on network {name}");
        if !network
            .labels
            .is_some_and(|labels| labels::is_owned_by(&labels, &self.owner))
        {
            return Err(Error::new(operation(), Cause::NotOurs));
        }
        let members = network.containers.unwrap_or_default().into_values();
        let in_use =
            members.filter_map(|member| Some(member.ipv4_address?.parse::<IpNet>().ok()?.addr()));
        let taken: BTreeSet<_> = in_use.chain(avoid.iter().copied()).collect();
        let free = Subnet::of(network.ipam.as_ref())
            .and_then(|net| net.pick(|ip| taken.contains(&ip.into())));
        free.map(|address| address.to_string())
            .ok_or_else(|| Error::new(operation(), "none is free"))
    }

    async fn create_port_network(&self, name: &str) -> Result<NetworkInspect> {
        let _turn = self.network_creation.lock().await;
        let mut failure = Error::new(
            format!("create network {name}"),
            "it was removed again at once",
        );
        for _ in 0..SUBNET_TRIES {
            if let Some(network) = self.network_details(name).await? {
                return Ok(network);
            }
            let subnet = self.scout_subnet().await?;
            match self.create_network(name, Some(subnet.ipam())).await {
                // Somebody else may have been given the subnet meanwhile.
                Err(error) if error.is_refusal() => {
                    failure = error;
                    tokio::time::sleep(Duration::from_millis(fastrand::u64(..200))).await;
                }
                outcome => outcome?,
            }
        }
        self.network_details(name).await?.ok_or(failure)
    }

    /// Fixed addresses need an explicit subnet, yet only Docker knows its pools and the host's
    /// routes. So a short-lived network shows which subnet it would choose.
    async fn scout_subnet(&self) -> Result<Subnet> {
        let name = format!("{}-scout", self.port_network());
        if self.networks_named(&name).await?.is_empty() {
            self.create_network(&name, None).await?;
        }
        let mut subnet = None;
        for scout in self
            .networks_named(&name)
            .await?
            .iter()
            .filter(|scout| self.owns(scout))
        {
            subnet = Subnet::of(scout.ipam.as_ref());
            self.remove_network(scout).await?;
        }
        subnet.ok_or_else(|| Error::new("choose a subnet", "Docker offered none for IPv4"))
    }

    async fn create_network(&self, name: &str, ipam: Option<Ipam>) -> Result<()> {
        // The daemon's `mtu` reaches only its default bridge, though the host's links need it on all.
        let default_bridge = self.networks_named("bridge").await?.pop();
        let mtu = default_bridge.and_then(|bridge| bridge.options?.remove_entry(MTU));
        let request = NetworkCreateRequest {
            name: name.to_owned(),
            driver: Some("bridge".to_owned()),
            ipam,
            options: Some(mtu.into_iter().collect()),
            labels: Some(HashMap::from([(
                labels::OWNER.to_owned(),
                self.owner.to_string(),
            )])),
            ..Default::default()
        };
        match self
            .call(format!("create network {name}"), EFFECT, |docker| {
                docker.create_network(request)
            })
            .await
        {
            Err(error) if error.is_conflict() => return Ok(()),
            outcome => outcome?,
        };
        // Older engines let two processes create the same name, and then accept neither. The first stays.
        let mut namesakes = self.networks_named(name).await?;
        namesakes.sort_by(|a, b| (&a.created, &a.id).cmp(&(&b.created, &b.id)));
        for extra in namesakes.iter().skip(1).filter(|extra| self.owns(extra)) {
            self.remove_network(extra).await?;
        }
        Ok(())
    }

    /// Keeps those that any container names, since a stopped one could not start without them.
    pub(super) async fn remove_unused_networks(&self) -> Result<()> {
        let containers = self.all_containers().await?.into_iter();
        let memberships = containers.filter_map(|container| container.network_settings?.networks);
        let used: BTreeSet<_> = memberships.flat_map(HashMap::into_keys).collect();
        for network in self
            .networks()
            .await?
            .iter()
            .filter(|network| self.owns(network))
        {
            if !network
                .name
                .as_ref()
                .is_some_and(|name| used.contains(name))
            {
                self.remove_network(network).await?;
            }
        }
        Ok(())
    }

    async fn remove_network(&self, network: &Network) -> Result<()> {
        let (Some(id), Some(name)) = (&network.id, &network.name) else {
            return Ok(());
        };
        let removal = self.call(format!("remove network {name}"), EFFECT, |docker| {
            docker.remove_network(id)
        });
        if_found(removal.await).map(drop)
    }

    fn owns(&self, network: &Network) -> bool {
        network
            .labels
            .as_ref()
            .is_some_and(|labels| labels::is_owned_by(labels, &self.owner))
    }

    async fn networks(&self) -> Result<Vec<Network>> {
        self.call("list networks", QUESTION, |docker| {
            docker.list_networks(None)
        })
        .await
    }

    /// By listing, since an inspection would take a name such as `db` for the start of an id.
    async fn networks_named(&self, name: &str) -> Result<Vec<Network>> {
        let mut networks = self.networks().await?;
        networks.retain(|network| network.name.as_deref() == Some(name));
        Ok(networks)
    }

    async fn network_details(&self, name: &str) -> Result<Option<NetworkInspect>> {
        let operation = format!("inspect network {name}");
        if_found(
            self.call(operation, QUESTION, |docker| {
                docker.inspect_network(name, None)
            })
            .await,
        )
    }
}
