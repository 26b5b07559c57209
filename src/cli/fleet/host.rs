//! What `cutover run` adds when its source is a store.

use std::{net::IpAddr, sync::Arc, time::Duration};

use clap::Args;
use cutover_core::{
    plan::Command,
    state::{layout::Layout, status::Status, stored::HostState},
};
use tokio::sync::watch;

use crate::{
    api::control::{Connection, Reply, Request},
    cli::{args::Run, node::hostname},
    controller::{Controller, FleetSource, SourceKind, Statuses},
    fleet::{
        Agent, DEFAULT_LEASE, FleetSnapshot, FleetWatch, Settings, default_address, refuse_newer,
        steering::Steering,
    },
};

#[derive(Args)]
pub struct JoinArgs {
    /// The name or IP address at which the fleet's other hosts reach this one [default: its address
    /// on the way to the store, else the hostname]
    #[arg(long, value_name = "HOST", value_parser = parse_address)]
    advertise: Option<String>,
    /// How long the host may be out of touch with the store before it counts as silent [default: 20s]
    #[arg(long, value_name = "DURATION", value_parser = parse_lease)]
    lease: Option<Duration>,
}

pub struct Joined {
    agent: Agent,
    feed: FleetWatch,
    layout: Layout,
}

/// Makes the host's agent, and has `source` take its releases from that. Only `--once` needs the
/// store to answer.
pub async fn join(
    layout: &Layout,
    args: &Run,
    source: &mut FleetSource,
    stored: &HostState,
) -> anyhow::Result<Joined> {
    let host = args.source.node.facts();
    let url = source.url()?;
    refuse_newer(&layout.fleet())?;
    let fleet = source.connect()?;
    let first = if args.once {
        source.fetch_release(Some(&host.name)).await?
    } else if stored.source == source.stored_form() {
        FleetSnapshot::cached(&layout.fleet())
    } else {
        FleetSnapshot::default()
    };
    let address = match &args.joining.advertise {
        Some(address) => address.clone(),
        None => default_address(url)
            .await
            .map_or_else(hostname, |ip| ip.to_string()),
    };
    let lease = args.joining.lease.unwrap_or(DEFAULT_LEASE);
    let settings = Settings {
        fleet: fleet.clone(),
        host,
        address,
        lease,
        folder: layout.fleet(),
        is_visitor: args.once,
    };
    let (agent, feed) = Agent::new(settings, first);
    source.follow_agent(fleet, feed.clone());
    Ok(Joined {
        agent,
        feed,
        layout: layout.clone(),
    })
}

impl Joined {
    /// The controller has the state directory by now. This runs until the process ends.
    pub fn start(self, controller: &Controller) {
        let (to_agent, statuses) = watch::channel(None);
        tokio::spawn(self.agent.run(statuses));
        tokio::spawn(steer(
            self.layout,
            self.feed.subscribe(),
            controller.statuses(),
            to_agent,
        ));
    }
}

/// Gives the controller the commands that a person would, through the same socket. It passes each
/// status on to the agent, except one with an old failure that would count against a new release.
async fn steer(
    layout: Layout,
    mut supply: watch::Receiver<FleetSnapshot>,
    mut statuses: Statuses,
    to_agent: watch::Sender<Option<Arc<Status>>>,
) {
    let mut steering = Steering::default();
    loop {
        let (now, status) = (
            supply.borrow_and_update().clone(),
            statuses.borrow_and_update().clone(),
        );
        let command = status
            .as_ref()
            .and_then(|status| steering.next(&now, status));
        let is_retry = matches!(command, Some(Command::Retry(_)));
        if !is_retry {
            to_agent.send_if_modified(|old| std::mem::replace(old, status) != *old);
        }
        if let Some(command) = command
            && let Ok(Some(mut connection)) =
                Connection::open(&layout, &Request::Command(command)).await
            && let Ok(Some(Reply::Refused(refusal))) = connection.next().await
        {
            tracing::warn!("cannot steer as the fleet asks: {refusal}");
        }
        if is_retry {
            continue;
        }
        tokio::select! {
            Ok(()) = supply.changed() => {}
            Ok(()) = statuses.changed() => {}
            else => return,
        }
    }
}

fn parse_address(text: &str) -> Result<String, &'static str> {
    let bare = text.trim_matches(['[', ']']);
    let is_host = bare.parse::<IpAddr>().is_ok() || url::Host::parse(bare).is_ok();
    is_host
        .then(|| bare.to_owned())
        .ok_or("it must be a name or an IP address, without a port")
}

fn parse_lease(text: &str) -> Result<Duration, String> {
    let lease = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    (2..=3600)
        .contains(&lease.as_secs())
        .then_some(lease)
        .ok_or_else(|| "it must be from 2s to 1h".to_owned())
}
