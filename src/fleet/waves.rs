//! Who gets a release when. All of it is pure.

use std::{
    collections::{BTreeMap, BTreeSet},
    str::FromStr,
};

use cutover_core::manifest::Labels;

/// Each host's wave as it was published, counted from 1. No wave is empty. A host that stands in for
/// a dead one goes in an earlier wave than its ticket says.
pub type Tickets = BTreeMap<String, u32>;

/// `1,25%,100%`: how many hosts have the release after each wave. The rest follow in a last one.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Waves(Vec<Size>);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Size {
    Hosts(usize),
    Percent(usize),
}

/// A host that a release changes. They sort in the order in which they get it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Changed {
    pub is_ingress: bool,
    pub role: BTreeSet<Labels>,
    /// It has no traffic, so it would prove little as the first.
    pub is_drained: bool,
    pub name: String,
}

impl FromStr for Waves {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (mut sizes, mut hosts, mut percent) = (Vec::new(), 0, 0);
        for word in text.split(',').map(str::trim) {
            let (number, is_percent) = word
                .strip_suffix('%')
                .map_or((word, false), |number| (number, true));
            let number = number
                .parse()
                .ok()
                .filter(|number| *number > 0 && (!is_percent || *number <= 100));
            let number = number
                .ok_or_else(|| format!("{word:?} is neither a number of hosts nor 1% to 100%"))?;
            let is_all_taken = percent == 100;
            let earlier = if is_percent { &mut percent } else { &mut hosts };
            if std::mem::replace(earlier, number) >= number || is_all_taken {
                return Err(format!(
                    "waves are cumulative, so {word} must be more than those before it"
                ));
            }
            sizes.push(if is_percent {
                Size::Percent(number)
            } else {
                Size::Hosts(number)
            });
        }
        Ok(Self(sizes))
    }
}

impl Waves {
    /// Some hosts are to try the release before others.
    pub fn is_staged(&self) -> bool {
        self.0.iter().any(|size| *size != Size::Percent(100))
    }

    /// Each role is counted apart, and the roles advance side by side. Ingress roles start when all
    /// others have finished, since they may ask for a version that the release brings.
    pub fn assign(&self, mut hosts: Vec<Changed>) -> Tickets {
        hosts.sort();
        let mut places = Vec::new();
        for role in hosts.chunk_by(|a, b| (a.is_ingress, &a.role) == (b.is_ingress, &b.role)) {
            let reach = |size: &Size| match *size {
                Size::Hosts(hosts) => hosts,
                Size::Percent(percent) => (role.len() * percent).div_ceil(100),
            };
            for (rank, host) in role.iter().enumerate() {
                let step = self
                    .0
                    .iter()
                    .position(|size| rank < reach(size))
                    .unwrap_or(self.0.len());
                places.push((&host.name, (host.is_ingress, step)));
            }
        }
        let used: BTreeSet<_> = places.iter().map(|(_, place)| *place).collect();
        let numbers: BTreeMap<_, u32> = used.into_iter().zip(1..).collect();
        places
            .into_iter()
            .map(|(name, place)| (name.clone(), numbers[&place]))
            .collect()
    }
}
