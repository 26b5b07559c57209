//! Compares cutover with other proxies and with a baseline (a bare Envoy, or Docker's API), on the
//! same backends in one run. Contenders take turns, so that other load on the machine affects all alike.
//!
//! `cargo bench` runs the warm switch. `cargo bench -- TOPIC...` runs those topics, or `all`.

mod bare;
mod cold;
mod contender;
mod costs;
mod measure;
mod proxies;
mod scale;
mod soak;
mod switch;
mod throughput;

use std::process::ExitCode;

type Topic = fn();

const TOPICS: [(&str, Topic); 9] = [
    ("switch", switch::one_service),
    ("crowd", switch::among_many),
    ("cold", cold::release),
    ("fifty", cold::fifty),
    ("throughput", throughput::measure),
    ("costs", costs::measure),
    ("rest", scale::idle),
    ("plan", scale::plan),
    ("soak", soak::measure),
];

fn main() -> ExitCode {
    let names = TOPICS.map(|(name, _)| name);
    let mut selected: Vec<_> = std::env::args()
        .skip(1)
        .filter(|word| !word.starts_with('-'))
        .collect();
    if selected.is_empty() {
        selected.push(names[0].to_owned());
    }
    if let Some(unknown) = selected
        .iter()
        .find(|word| *word != "all" && !names.contains(&word.as_str()))
    {
        eprintln!(
            "There is no topic {unknown}; there are all, {}.",
            names.join(", ")
        );
        return ExitCode::from(2);
    }
    for (_, topic) in TOPICS
        .iter()
        .filter(|(name, _)| selected.iter().any(|word| word == name || word == "all"))
    {
        topic();
    }
    ExitCode::SUCCESS
}
