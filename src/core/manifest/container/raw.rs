//! The container keys as users write them.
//!
//! The doc comments here become the descriptions in the JSON Schema, which users read in their
//! editors.

use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    Capability, DockerName, Folder, Identifier, Image, LabelName, Mount, SecretName, Signal,
    SocketPath, UlimitName, User,
};
use crate::{
    manifest::{
        discovery::raw::Discover,
        values::{
            Address, Argument, CommandLine, Delay, Flag, HostPath, Interval, Memory, NanoCpus,
            OneOrMore, Port, Replicas, SecretText, Text, UlimitValue, VariableName,
            deny_unknown_keys,
        },
    },
    yaml::{Entries, Field, List, ListOr, ScalarOr, finding::Span},
};

/// A command: either one string, which is split into words as a shell would split it, or a list of
/// words.
pub type Command = ScalarOr<CommandLine, List<Argument>>;

/// The container that a version runs, or the `endpoints` or `discover` that it has instead of one.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = deny_unknown_keys)]
pub struct Container {
    /// The addresses of servers that cutover does not run, each `host:port` or `unix:/path`.
    /// Allowed only in a version, and with no other key.
    pub endpoints: Field<OneOrMore<Address>>,
    /// Looks up the addresses of servers that cutover does not run. Allowed only in a version, and
    /// with no other key.
    pub discover: Field<Discover>,
    /// The image to run.
    pub image: Field<Image>,
    /// When to pull the image. The default is `missing`.
    pub pull: Field<Pull>,
    /// How often `pull: always` checks the registry. The default is 1m.
    pub pull_interval: Field<Interval>,
    /// Replaces the image's entrypoint.
    pub entrypoint: Field<Command>,
    /// Replaces the image's command.
    pub command: Field<Command>,
    /// Environment variables. They override those from `envFile`.
    pub env: Field<Entries<VariableName, SecretText>>,
    /// Files of `NAME=value` lines to read environment variables from. A later file overrides an
    /// earlier one.
    pub env_file: Field<OneOrMore<HostPath>>,
    /// Files to mount read-only under `/run/secrets`. Write `{NAME: PATH}`, or a list of paths.
    pub secrets: Field<ListOr<List<HostPath>, Entries<SecretName, HostPath>>>,
    /// The volumes to mount, each `name:/path[:ro]`, `./folder:/path[:ro]` or `tmpfs:/path`.
    pub volumes: Field<OneOrMore<Mount>>,
    /// The user to run as, optionally followed by a colon and a group.
    pub user: Field<User>,
    /// The working directory, as an absolute path in the container.
    pub working_dir: Field<Folder>,
    /// The Docker network to join, which is created if it is missing. It may also be `host` or
    /// `none`.
    pub network: Field<DockerName>,
    /// The DNS names of the instances on that network.
    pub aliases: Field<OneOrMore<DockerName>>,
    /// Docker labels to put on the container.
    pub labels: Field<Entries<LabelName, Text>>,
    /// The CPU and memory limits of each instance.
    pub resources: Field<Resources>,
    /// Resource limits of the process, such as `{nofile: 1024}` or `{nofile: {soft: 1024, hard:
    /// 4096}}`.
    pub ulimits: Field<Entries<UlimitName, ScalarOr<UlimitValue, Ulimit>>>,
    /// Makes the root file system read-only.
    pub read_only: Field<Flag>,
    /// The Linux capabilities to add.
    pub cap_add: Field<OneOrMore<Capability>>,
    /// The Linux capabilities to drop, or `ALL`.
    pub cap_drop: Field<OneOrMore<Capability>>,
    /// Runs an init process that forwards signals and reaps children.
    pub init: Field<Flag>,
    /// Docker's log driver and its options. By default, logs are limited in size.
    pub logging: Field<Logging>,
    /// The number of instances, at most 256. The default is 1.
    pub replicas: Field<Replicas>,
    /// Replaces the image's stop signal.
    pub stop_signal: Field<Signal>,
    /// How long to wait after the stop signal before the container is killed. The default is 10s,
    /// or 30s for a worker.
    pub stop_timeout: Field<Delay>,
    /// The Unix socket on which the application listens. The default is `/run/cutover/app.sock`.
    pub socket: Field<SocketPath>,
    /// The TCP port on which the application listens, if it does not use a Unix socket.
    pub port: Field<Port>,
}

/// When to pull the image.
#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum Pull {
    /// Pulls the image only if the host does not have it.
    Missing,
    /// Checks the registry at every `pullInterval`, and rolls out the new image when the tag points
    /// to one.
    Always,
    /// Never pulls. The image must already be on the host.
    Never,
}

/// The CPU and memory limits of each instance.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = deny_unknown_keys)]
pub struct Resources {
    /// The number of CPUs that an instance may use, such as `0.5`.
    pub cpus: Field<NanoCpus>,
    /// The memory that an instance may use, such as `512MiB`.
    pub memory: Field<Memory>,
}

/// The soft and hard limits on a resource. -1 means unlimited.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = deny_unknown_keys, extend("required" = ["soft", "hard"]))]
pub struct Ulimit {
    /// The limit with which the process starts.
    pub soft: Field<UlimitValue>,
    /// The highest value to which the process may raise its limit.
    pub hard: Field<UlimitValue>,
}

/// Docker's log driver and its options.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = deny_unknown_keys)]
pub struct Logging {
    /// The name of the driver. The default is `json-file`.
    pub driver: Field<Identifier>,
    /// The driver's options.
    pub options: Field<Entries<Identifier, SecretText>>,
}

impl Container {
    /// The position of each key other than `endpoints` and `discover`, or `None` for one that is
    /// not set.
    pub fn container_keys(&self) -> Vec<Option<Span>> {
        macro_rules! spans {
            ($($key:ident)*) => {{
                let Self { endpoints: _, discover: _, $($key),* } = self;
                vec![$($key.span()),*]
            }};
        }
        spans!(
            image pull pull_interval entrypoint command env env_file secrets volumes user working_dir
            network aliases labels resources ulimits read_only cap_add cap_drop init logging replicas
            stop_signal stop_timeout socket port
        )
    }
}
