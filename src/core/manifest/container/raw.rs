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
            OneOrMore, Port, Replicas, SecretText, Text, UlimitValue, VariableName, closed,
        },
    },
    yaml::{Entries, Field, List, ListOr, ScalarOr, finding::Span},
};

/// Split into words as a shell would, or already a list of them.
pub type Command = ScalarOr<CommandLine, List<Argument>>;

/// A version's container, or the `endpoints` that stand in its place.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = closed)]
pub struct Container {
    /// Servers that something else runs: `host:port` or `unix:/path`. Only in a version, and alone.
    pub endpoints: Field<OneOrMore<Address>>,
    /// Where such servers are listed. Only in a version, and alone.
    pub discover: Field<Discover>,
    /// The image to run.
    pub image: Field<Image>,
    /// When to ask the registry. The default is `missing`.
    pub pull: Field<Pull>,
    /// How often `pull: always` asks (1m).
    pub pull_interval: Field<Interval>,
    /// Replaces the image's entrypoint.
    pub entrypoint: Field<Command>,
    /// Replaces the image's command.
    pub command: Field<Command>,
    /// Environment variables, which win over those of `envFile`.
    pub env: Field<Entries<VariableName, SecretText>>,
    /// Files of `NAME=value` lines. A later file wins.
    pub env_file: Field<OneOrMore<HostPath>>,
    /// Files to mount read-only under `/run/secrets`: `{NAME: PATH}` or a list of paths.
    pub secrets: Field<ListOr<List<HostPath>, Entries<SecretName, HostPath>>>,
    /// `name:/path[:ro]`, `./folder:/path[:ro]` or `tmpfs:/path`.
    pub volumes: Field<OneOrMore<Mount>>,
    /// A user, with a group after a colon.
    pub user: Field<User>,
    /// An absolute path in the container.
    pub working_dir: Field<Folder>,
    /// A Docker network, created if missing; or `host` or `none`.
    pub network: Field<DockerName>,
    /// Names of the instances on that network.
    pub aliases: Field<OneOrMore<DockerName>>,
    /// Labels of the container.
    pub labels: Field<Entries<LabelName, Text>>,
    /// Limits for each instance.
    pub resources: Field<Resources>,
    /// Like `{nofile: 1024}` or `{nofile: {soft: 1024, hard: 4096}}`.
    pub ulimits: Field<Entries<UlimitName, ScalarOr<UlimitValue, Ulimit>>>,
    /// Makes the root file system read-only.
    pub read_only: Field<Flag>,
    /// Capabilities to add.
    pub cap_add: Field<OneOrMore<Capability>>,
    /// Capabilities to drop, or `ALL`.
    pub cap_drop: Field<OneOrMore<Capability>>,
    /// Runs an init process that forwards signals and reaps children.
    pub init: Field<Flag>,
    /// Docker's log driver. Logs are bounded in size by default.
    pub logging: Field<Logging>,
    /// The number of instances (1), at most 256.
    pub replicas: Field<Replicas>,
    /// Replaces the image's stop signal.
    pub stop_signal: Field<Signal>,
    /// The time between that signal and a kill (10s; 30s for a worker).
    pub stop_timeout: Field<Delay>,
    /// Where the application listens, if not at `/run/cutover/app.sock`.
    pub socket: Field<SocketPath>,
    /// The port of an application that listens on TCP.
    pub port: Field<Port>,
}

/// When to ask the registry.
#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum Pull {
    /// Only for an image that the host lacks.
    Missing,
    /// At every `pullInterval`, rolling when the tag has moved.
    Always,
    /// The image must be on the host.
    Never,
}

/// Limits for each instance.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = closed)]
pub struct Resources {
    /// Like `0.5`.
    pub cpus: Field<NanoCpus>,
    /// Like `512MiB`.
    pub memory: Field<Memory>,
}

/// A limit on a resource; -1 is unlimited.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = closed, extend("required" = ["soft", "hard"]))]
pub struct Ulimit {
    /// The limit at the start.
    pub soft: Field<UlimitValue>,
    /// How far the process may raise it.
    pub hard: Field<UlimitValue>,
}

/// Docker's log driver.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = closed)]
pub struct Logging {
    /// The default is `json-file`.
    pub driver: Field<Identifier>,
    /// The driver's options.
    pub options: Field<Entries<Identifier, SecretText>>,
}

impl Container {
    /// Where each key but `endpoints` and `discover` is set.
    pub fn container_keys(&self) -> Vec<Option<Span>> {
        macro_rules! places {
            ($($key:ident)*) => {{
                let Self { endpoints: _, discover: _, $($key),* } = self;
                vec![$($key.place()),*]
            }};
        }
        places!(
            image pull pull_interval entrypoint command env env_file secrets volumes user working_dir
            network aliases labels resources ulimits read_only cap_add cap_drop init logging replicas
            stop_signal stop_timeout socket port
        )
    }
}
