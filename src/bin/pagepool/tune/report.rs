//! What a search prints, and the file that it writes.

use std::time::Duration;

use pagepool::Config;
use pagepool::trace::measure::AsRecorded;

use super::goal::{Aim, Goal, span};
use super::trial::{RunFigures, Trial};
use crate::input::traces::Workload;
use crate::output::table::{self, Rows};
use crate::output::text::{
    mib, microseconds, number, or_dash, paragraph, percent, printable, size,
};

/// Before and after, for each trace.
pub fn summary(workloads: &[Workload], goal: &Goal, before: &Trial, after: &Trial) -> String {
    let mean = format!("µs {}, with warm-up", span(workloads));
    let headings = [
        "trace",
        "config",
        "reserved MiB",
        "ratio",
        "µs/step",
        "% step",
        "µs once",
        &mean,
        "waits",
        "allowed µs",
    ];
    let mut notes = String::new();
    let mut rows = vec![headings.map(String::from).to_vec()];
    let trials = [("before", before), ("after", after)];
    for (index, workload) in workloads.iter().enumerate() {
        let allowed = goal.bounds[index].step_cost;
        let allowed = allowed.filter(|_| matches!(goal.aim, Aim::LeastMemory { .. }));
        let name = &workload.name;
        notes.extend(workload.basis.note().map(|note| paragraph(&format!("{name}: {note}"), "")));
        notes.extend(earlier_work(workload, &after.runs[index]).map(|note| paragraph(&note, "")));
        for (label, trial) in trials {
            let run = trial.runs[index].as_ref().ok();
            let time = run.and_then(|run| run.cost).map(|cost| cost.steady);
            let warm_up = run.and_then(|run| run.cost).map(|cost| cost.warm_up);
            let mean = run.filter(|run| run.cost.is_none()).map(|run| run.step_cost);
            let waits = |run: &RunFigures| format!("{}/{}", run.stream_waits, run.host_waits);
            rows.push(vec![
                workload.name.clone(),
                label.into(),
                run.map_or("does not fit".into(), |run| mib(run.reserved)),
                number(run.and_then(|run| workload.over_live(run.reserved)), 4),
                number(time.map(microseconds), 1),
                percent(time.and_then(|time| workload.share_of_step(time))),
                number(warm_up.map(microseconds), 1),
                number(mean.map(microseconds), 1),
                or_dash(run.map(waits)),
                number(allowed.map(microseconds), 1),
            ]);
            let note = run.and_then(|run| workload.basis.note_on(run.reserved, run.cost));
            notes.extend(note.map(|note| paragraph(&format!("{name}, {label}: {note}"), "")));
        }
    }
    let mut text = format!(
        "Tuned for {}.\n\n{}\n",
        goal.describe(),
        table::plain(&without_empty_columns(&rows))
    );
    text += &notes;
    if workloads.len() > 1 {
        let [before, after] = [before, after].map(|trial| number(mean_ratio(workloads, trial), 4));
        text += &format!("The geometric mean of the ratios goes from {before} to {after}.\n");
    }
    if !goal.is_fitted_by(before) && after.config != before.config {
        text += "The settings before do not fit. These do, at the price in driver time above.\n";
    }
    if !after.fits() {
        text +=
            "They fit only the steps that were recorded, so leave more room for a longer run.\n";
    }
    let (old, new) = (&before.config, &after.config);
    if (old.source, old.cross_stream) != (new.source, new.cross_stream) {
        let warning = "No config that was tried fits with the same source and cross_stream, so \
                       these come from a preset. They change when the pool waits; try them on a GPU.";
        text += &paragraph(warning, "");
    }
    if after.config == before.config {
        text += "No config that was tried does better than the one before.\n";
    }
    text + &format!("Changed: {}", printable(&changes(workloads, after)))
}

/// A warning if the history began with more memory than the result was tuned for.
fn earlier_work(workload: &Workload, run: &Result<RunFigures, String>) -> Option<String> {
    let start = AsRecorded::of(&workload.trace)?.at_start?;
    (start > run.as_ref().ok()?.reserved).then(|| {
        format!(
            "{}: Its allocator began with {}, for work that the file does not show. That work may \
             need more than the figures here.",
            workload.name,
            size(start)
        )
    })
}

fn without_empty_columns(rows: &Rows) -> Rows {
    let is_used = |column: &usize| rows[1..].iter().any(|row| row[*column] != or_dash(None));
    let used: Vec<_> = (0..rows[0].len()).filter(is_used).collect();
    rows.iter().map(|row| used.iter().map(|column| row[*column].clone()).collect()).collect()
}

/// A trial in a few words.
pub fn brief(workloads: &[Workload], trial: &Trial) -> String {
    let time: Duration = trial.runs.iter().flatten().map(|run| run.step_cost).sum();
    let time = microseconds(time) / workloads.len() as f64;
    let ratio = number(mean_ratio(workloads, trial), 4);
    format!("reserved / live {ratio}, and {time:.1} µs {}", span(workloads))
}

fn mean_ratio(workloads: &[Workload], trial: &Trial) -> Option<f64> {
    let mut logarithms = Vec::new();
    for (workload, run) in workloads.iter().zip(&trial.runs) {
        logarithms.extend(workload.over_live(run.as_ref().ok()?.reserved).map(f64::ln));
    }
    let count = logarithms.len();
    (count > 0).then(|| (logarithms.iter().sum::<f64>() / count as f64).exp())
}

/// The settings that a trial changes, as a list that `PAGEPOOL_CONF` takes.
pub fn changes(workloads: &[Workload], trial: &Trial) -> String {
    let list = trial.config.list_of_changes_from(&workloads[0].settings);
    if list.is_empty() { "nothing".into() } else { list }
}

/// The TOML file. It has only the keys that changed, so that it leaves the user's others alone.
pub fn document(workloads: &[Workload], goal: &Goal, found: &Trial) -> String {
    let mut comments = vec![format!("Written by pagepool tune, for {}.", goal.describe())];
    for Workload { name, settings, .. } in workloads {
        comments.push(match &*settings.list_of_changes_from(&Config::default()) {
            "" => format!("Trace {name}, over the default settings"),
            list => format!("Trace {name}, over {list}"),
        });
    }
    let comments = comments.iter().map(|comment| format!("# {}\n", printable(comment)));
    comments.chain(found.changes.iter().map(|line| format!("{line}\n"))).collect()
}
