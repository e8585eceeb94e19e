//! What the page plots for each trace.

use pagepool::{BucketStats, Usage};

use super::results::{Row, Section};
use super::svg::{BLUE, ORANGE, Panel, Sheet};
use crate::output::text::size;

pub fn over_time(Section { workload, rows }: &Section) -> String {
    let panel = |row: &Row| {
        let history =
            row.profile().iter().flat_map(|run| &run.history).copied().collect::<Vec<_>>();
        let remark = row.profile().map_or(row.status().into(), |run| {
            workload
                .over_live(run.peak_reserved)
                .map_or(String::new(), |ratio| format!("{ratio:.3}×"))
        });
        Panel {
            name: row.name.clone(),
            remark,
            columns: history.iter().map(|slice| [slice.reserved, slice.live]).collect(),
            tips: Vec::new(),
            labels: vec![(0.0, "0".into()), (1.0, format!("{} events", workload.outline.events))],
        }
    };
    let title = format!("{}: memory over time, each allocator on its own scale", workload.name);
    reserved_and_live(title, rows.iter().map(panel).collect())
}

pub fn bucket_memory(section: &Section) -> String {
    let title = format!("{}: peak memory of each bucket, by page size", section.workload.name);
    reserved_and_live(title, by_bucket(section, |usage| [usage.reserved.peak, usage.live.peak]))
}

fn reserved_and_live(title: String, panels: Vec<Panel>) -> String {
    let series = [("reserved", ORANGE), ("live", BLUE)];
    Sheet { title, series, label: size, ceiling: round_size, panels }.render()
}

pub fn bucket_requests(section: &Section) -> String {
    let pair = |usage: &Usage| [usage.hits + usage.misses, usage.hits].map(|n| n as usize);
    Sheet {
        title: format!("{}: requests to each bucket, by page size", section.workload.name),
        series: [("misses", ORANGE), ("hits", BLUE)],
        label: |count| count.to_string(),
        ceiling: round_count,
        panels: by_bucket(section, pair),
    }
    .render()
}

/// A panel for each of our pools, with a column for each bucket that had a request.
fn by_bucket(section: &Section, pair: fn(&Usage) -> [usize; 2]) -> Vec<Panel> {
    let panel = |row: &Row| {
        let buckets = &row.profile()?.stats.as_ref()?.buckets;
        let (count, last) = (buckets.len(), buckets.len().checked_sub(1)?);
        let label = |index: usize| {
            ((index as f64 + 0.5) / count as f64, short_size(buckets[index].max_bytes))
        };
        let mut labelled = vec![0, last / 2, last];
        labelled.dedup();
        Some(Panel {
            name: row.name.clone(),
            remark: format!("{count} in use"),
            columns: buckets.iter().map(|bucket| pair(&bucket.usage)).collect(),
            tips: buckets.iter().map(tip).collect(),
            labels: labelled.into_iter().map(label).collect(),
        })
    };
    section.rows.iter().filter_map(panel).collect()
}

fn tip(BucketStats { max_bytes, usage, .. }: &BucketStats) -> String {
    let [top, live, reserved] = [*max_bytes, usage.live.peak, usage.reserved.peak].map(size);
    let Usage { hits, misses, .. } = usage;
    format!("up to {top}: {live} live, {reserved} reserved, {hits} hits, {misses} misses")
}

/// As in `1.5G`.
fn short_size(bytes: usize) -> String {
    size(bytes).replace("iB", "").replace(' ', "")
}

fn round_size(bytes: usize) -> usize {
    let unit = 1 << ((bytes / 2).max(1).ilog2() / 10 * 10);
    round_count(bytes.div_ceil(unit)) * unit
}

fn round_count(count: usize) -> usize {
    let step = 10_usize.pow((count / 2).max(1).ilog10());
    count.max(1).next_multiple_of(2 * step)
}
