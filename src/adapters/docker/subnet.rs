//! Chooses IP addresses on the network of the containers that have a `port:`.
//!
//! Docker gives a freed address to the next container at once, while Envoy may still send the old
//! container's traffic to it. So the range that Docker assigns from is kept small, and cutover
//! picks each address at random from the rest of the subnet.

use std::net::Ipv4Addr;

use bollard::models::{Ipam, IpamConfig};
use ipnet::Ipv4Net;

#[derive(Clone, Copy, Debug)]
pub(super) struct Subnet(Ipv4Net);

impl Subnet {
    pub(super) fn of(ipam: Option<&Ipam>) -> Option<Self> {
        ipam?
            .config
            .iter()
            .flatten()
            .find_map(|config| config.subnet.as_ref()?.parse().ok())
            .map(Self)
    }

    /// The range that Docker may assign from: the first eight addresses, which include the gateway.
    fn dynamic_range(self) -> Ipv4Net {
        Ipv4Net::new(self.0.network(), self.0.prefix_len().max(29)).unwrap_or(self.0)
    }

    pub(super) fn ipam(self) -> Ipam {
        let config = IpamConfig {
            subnet: Some(self.0.to_string()),
            ip_range: Some(self.dynamic_range().to_string()),
            gateway: self.0.hosts().next().map(|gateway| gateway.to_string()),
            ..Default::default()
        };
        Ipam {
            config: Some(vec![config]),
            ..Default::default()
        }
    }

    /// Picks a random free address outside the dynamic range. Returns `None` if all are taken.
    pub(super) fn pick(self, is_taken: impl Fn(Ipv4Addr) -> bool) -> Option<Ipv4Addr> {
        let first = self.dynamic_range().broadcast().to_bits().checked_add(1)?;
        let end = Some(self.0.broadcast().to_bits()).filter(|end| first < *end)?;
        let start = fastrand::u32(first..end);
        (start..end)
            .chain(first..start)
            .map(Ipv4Addr::from_bits)
            .find(|address| !is_taken(*address))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn every_address_outside_the_dynamic_range_is_picked_once() {
        let subnet = Subnet("10.1.2.0/27".parse().unwrap());
        let mut taken = BTreeSet::new();
        while let Some(address) = subnet.pick(|address| taken.contains(&address)) {
            assert!(taken.insert(address));
        }
        assert_eq!(
            taken,
            (8..=30).map(|last| Ipv4Addr::new(10, 1, 2, last)).collect()
        );
    }
}
