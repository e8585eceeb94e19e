//! What a search prints, and the file that it writes.

use std::time::Duration;

use pagepool::Config;

use super::goal::{Aim, Goal};
use super::space::changed_lines;
use super::trial::{RunFigures, Trial};
use crate::input::traces::Workload;
use crate::output::table::Table;
use crate::output::text::{mib, microseconds, number, or_dash, percent, printable};

const HEADINGS: [&str; 8] =
    ["trace", "config", "reserved MiB", "ratio", "µs/step", "% step", "waits", "allowed µs"];

/// Before and after, for each trace.
pub fn summary(workloads: &[Workload], goal: &Goal, before: &Trial, after: &Trial) -> String {
    let mut table = Table::new(HEADINGS);
    let trials = [("before", before), ("after", after)];
    for (index, workload) in workloads.iter().enumerate() {
        let allowed = goal.bounds[index].steady_time;
        let allowed = allowed.filter(|_| matches!(goal.aim, Aim::LeastMemory { .. }));
        for (label, trial) in trials {
            let run = trial.runs[index].as_ref().ok();
            let time = run.map(|run| run.steady_time);
            let waits = |run: &RunFigures| format!("{}/{}", run.stream_waits, run.host_waits);
            table.push([
                workload.name.clone(),
                label.into(),
                run.map_or("does not fit".into(), |run| mib(run.reserved)),
                number(run.and_then(|run| workload.over_live(run.reserved)), 4),
                number(time.map(microseconds), 1),
                percent(time.and_then(|time| workload.share_of_step(time))),
                or_dash(run.map(waits)),
                number(allowed.map(microseconds), 1),
            ]);
        }
    }
    let mut text = format!("Tuned for {}.\n\n{}\n", goal.describe(), table.plain());
    if workloads.len() > 1 {
        let [before, after] = [before, after].map(|trial| number(mean_ratio(workloads, trial), 4));
        text += &format!("The geometric mean of the ratios goes from {before} to {after}.\n");
    }
    if after.config == before.config {
        text += "No config that was tried does better than the one before.\n";
    }
    text + &format!("Changed from the default: {}", printable(&changes(&after.config)))
}

/// A trial in a few words.
pub fn brief(workloads: &[Workload], trial: &Trial) -> String {
    let time: Duration = trial.runs.iter().flatten().map(|run| run.steady_time).sum();
    let time = microseconds(time) / workloads.len() as f64;
    format!("reserved / live {}, and {time:.1} µs a step", number(mean_ratio(workloads, trial), 4))
}

fn mean_ratio(workloads: &[Workload], trial: &Trial) -> Option<f64> {
    let mut logarithms = Vec::new();
    for (workload, run) in workloads.iter().zip(&trial.runs) {
        logarithms.extend(workload.over_live(run.as_ref().ok()?.reserved).map(f64::ln));
    }
    let count = logarithms.len();
    (count > 0).then(|| (logarithms.iter().sum::<f64>() / count as f64).exp())
}

/// The settings that differ from the default, as a list that `PAGEPOOL_CONF` takes.
pub fn changes(config: &Config) -> String {
    let list = changed_lines(config).join(", ").replace(" = ", "=").replace('"', "");
    if list.is_empty() { "nothing".into() } else { list }
}

/// The TOML file. It sets every key, so it gives the same figures whatever it is applied over.
pub fn document(workloads: &[Workload], goal: &Goal, found: &Trial) -> String {
    let names: Vec<_> = workloads.iter().map(|workload| workload.name.as_str()).collect();
    let comments = [
        format!("Written by pagepool tune, for {}.", goal.describe()),
        format!("Traces: {}", names.join(", ")),
        format!("Changed from the default: {}", changes(&found.config)),
    ];
    let comments = comments.map(|comment| format!("# {}\n", printable(&comment)));
    format!("{}\n{}", comments.concat(), found.config.to_toml())
}
