//! Validates `strategy` and `maxSurge`: how the instances of a service are replaced.

use super::{ServiceValidator, Versions};
use crate::{
    base::{VersionName, Weight},
    manifest::{
        container::{Mount, VolumeSource},
        service::{
            Strategy, Version,
            raw::{self, Amount},
        },
        validator::value,
    },
};

impl ServiceValidator<'_> {
    pub(super) fn strategy(
        &mut self,
        written: &raw::Service,
        versions: &Versions,
        default: Option<&VersionName>,
    ) -> Strategy {
        let replicas = match default.and_then(|default| versions.get(default)) {
            Some(Version::Container(container)) => container.replicas,
            _ => 1,
        };
        if written.strategy.get() == Some(&raw::Strategy::Recreate) {
            let obstacles = [
                ("`canary`", written.canary.place()),
                ("`mirror`", written.mirror.place()),
                ("`rollout`", written.rollout.place()),
                ("`maxSurge`", written.max_surge.place()),
                (
                    "several versions",
                    written.versions.place().filter(|_| versions.len() > 1),
                ),
                (
                    "more than one replica",
                    written.strategy.place().filter(|_| replicas > 1),
                ),
            ];
            for (what, at) in obstacles
                .into_iter()
                .filter_map(|(what, place)| Some((what, place?)))
            {
                let hint =
                    "`recreate` never runs two instances at once; use `surge` if that is safe";
                self.base
                    .refuse(at, format!("`strategy: recreate` cannot have {what}"), hint);
            }
            return Strategy::Recreate;
        }
        if !written.strategy.is_set() {
            self.refuse_writable_volumes(written);
        }
        let max = value!(written.max_surge).map(|amount| match amount {
            Amount::Instances(count) => count,
            Amount::OfReplicas(share) => (replicas * share.hundredths())
                .div_ceil(Weight::ALL.hundredths())
                .max(1),
        });
        Strategy::Surge { max }
    }

    fn refuse_writable_volumes(&mut self, written: &raw::Service) {
        let containers = written
            .versions
            .entries()
            .map(|(_, own, _)| own)
            .filter(|own| !own.endpoints.is_set() && !own.discover.is_set());
        let mut mounts = containers.flat_map(|own| {
            written
                .container
                .get()
                .map_or(&own.volumes, |shared| own.volumes.or(&shared.volumes))
                .items()
        });
        let writable = mounts.find(|(Mount((_, volume)), _)| {
            !volume.read_only && volume.source != VolumeSource::Tmpfs
        });
        if let Some((_, at)) = writable {
            let hint = "add `strategy: recreate` if two instances must never share it, as with a database; otherwise `strategy: surge`";
            self.base.refuse(
                at,
                "a service with a writable volume must state its `strategy`",
                hint,
            );
        }
    }
}
