//! A comparison for scripts. They depend on these keys: add to them, but rename none.

use serde_json::{Value, json};

use super::results::{Comparison, METRICS, Row, Section, is_from_recording};
use super::verdict::Verdict;
use crate::input::traces::{Workload, notes};
use crate::output::text::microseconds;

pub fn render(comparison: &Comparison) -> String {
    let means = |name| {
        let mut means = json!({ "name": name });
        for metric in &METRICS {
            means[metric.key] = comparison.mean(metric, name).into();
        }
        means
    };
    let mut names = comparison.row_names();
    names.sort_by_key(|name| is_from_recording(name));
    let all = json!({
        "traces": comparison.sections.iter().map(section).collect::<Value>(),
        "means": names.into_iter().map(means).collect::<Value>(),
        "device": comparison.device,
        "simulated": comparison.simulated,
    });
    format!("{all:#}")
}

fn verdict(verdict: &Verdict) -> Value {
    json!({
        "answer": verdict.answer.key(),
        "summary": verdict.summary,
        "cause": verdict.cause,
        "caveats": verdict.caveats,
        "recorded_bytes": verdict.recorded,
        "recorded_at_start_bytes": verdict.recorded_at_start,
        "predicted_bytes": verdict.predicted,
        "smallest_device_bytes": verdict.smallest_device,
    })
}

fn section(section @ Section { workload, .. }: &Section) -> Value {
    // Rows that only some traces have come last, so that the others keep their places.
    let mut rows: Vec<_> = section.rows.iter().collect();
    rows.sort_by_key(|row| is_from_recording(&row.name));
    json!({
        "verdict": verdict(&section.verdict),
        "name": workload.name,
        "notes": notes(&workload.trace).into_iter().chain(workload.basis.note()).collect::<Value>(),
        "allocations": workload.outline.allocations,
        "steps": workload.outline.steps,
        "unsynchronised_steps": workload.outline.unsynchronised_steps,
        "step_us": workload.trace.step_time().map(microseconds),
        "steady_basis": workload.basis.key(),
        "peak_live_bytes": workload.outline.peak_live,
        "rows": rows.iter().map(|one| row(workload, one)).collect::<Value>(),
    })
}

fn row(workload: &Workload, row: &Row) -> Value {
    let run = row.profile();
    let waste = run.and_then(|run| run.waste).map(|waste| {
        json!({
            "live_bytes": waste.live,
            "rounding_bytes": waste.rounding,
            "idle_page_bytes": waste.idle_pages,
            "chunk_edge_bytes": waste.chunk_edges,
            "pending_bytes": waste.pending,
        })
    });
    let (stream_waits, host_waits) = run.and_then(|run| run.waits).unzip();
    let mut all = json!({
        "name": row.name,
        "status": row.status(),
        "error": row.error(),
        "source": row.source(),
        "capped": row.is_capped(workload),
        "peak_reserved_bytes": row.peak_reserved(),
        "at_peak": waste,
        "driver_calls": run.map(|run| run.driver_calls),
        "driver_us": run.map(|run| microseconds(run.driver_time)),
        "warm_up_driver_us": row.cost.map(|cost| microseconds(cost.warm_up)),
        "steady_driver_us_per_step": row.cost.map(|cost| microseconds(cost.steady)),
        "steady_peak_reserved_bytes": row.cost.map(|cost| cost.peak_reserved),
        "stream_waits": stream_waits,
        "host_waits": host_waits,
        "ns_per_op": run.and_then(|run| run.ns_per_op).map(|ns| (ns * 10.0).round() / 10.0),
        "smallest_device_bytes": row.smallest_device,
    });
    for metric in &METRICS {
        all[metric.key] = (metric.of)(workload, row).into();
    }
    all
}
