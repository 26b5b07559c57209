//! `cutover events`.

use anstyle::Style;
use cutover_core::{
    manifest::ObjectName,
    state::{layout::Layout, status::printable},
};

use super::{Exit, Outcome, args::Events, output, require_history};
use crate::adapters::store::{
    Event, {self},
};

pub fn events(layout: &Layout, args: &Events) -> Outcome {
    require_history(layout)?;
    let mut events = store::read_events(layout)?;
    if let Some(wanted) = &args.service {
        events.retain(|event| subject_and_message(event).0 == wanted);
        if events.is_empty() {
            output::note(&printable(&format!(
                "No event is about {wanted}; `cutover status` has the names."
            )));
        }
    }
    let dim = Style::new().dimmed();
    for event in events.iter().skip(
        args.tail
            .map_or(0, |tail| events.len().saturating_sub(tail)),
    ) {
        if args.format.json {
            output::json_line(event)?;
        } else {
            let (subject, message) = subject_and_message(event);
            let what = format!(
                "{:15} {subject}: {}",
                event.kind,
                message.replace('\n', "\n    ")
            );
            output::line(&format!(
                "{dim}{}{dim:#} {}",
                printable(&event.time),
                printable(&what)
            ))?;
        }
    }
    Ok(Exit::AsDesired)
}

/// A gateway's or a pipeline's events are the host's, and begin with its name.
fn subject_and_message(event: &Event) -> (&str, &str) {
    let is_object = |name: &str| ObjectName::from(name).kind().is_some();
    match &event.service {
        Some(service) => (service.as_str(), &event.message),
        None => (event
            .message
            .split_once(": ")
            .filter(|(name, _)| is_object(name) && !name.contains([' ', '.', ':'])))
        .unwrap_or(("host", &event.message)),
    }
}
