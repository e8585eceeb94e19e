//! What a comparison found, and its means over several traces.

use pagepool::trace::measure::{Profile, Stop};

use crate::input::traces::Workload;

pub struct Comparison {
    pub device: String,
    pub simulated: bool,
    /// One section for each trace. There is at least one, and all have the same rows.
    pub sections: Vec<Section>,
}

pub struct Section {
    pub workload: Workload,
    pub rows: Vec<Row>,
}

pub struct Row {
    pub name: String,
    pub outcome: Result<Profile, Stop>,
    pub smallest_device: Option<usize>,
}

impl Row {
    pub fn profile(&self) -> Option<&Profile> {
        self.outcome.as_ref().ok()
    }

    pub fn status(&self) -> &'static str {
        match self.outcome {
            Ok(_) => "ok",
            Err(Stop::OutOfMemory(_)) => "out of memory",
            Err(Stop::Unavailable(_)) => "unavailable",
            Err(_) => "failed",
        }
    }

    pub fn error(&self) -> Option<String> {
        self.outcome.as_ref().err().map(Stop::to_string)
    }

    pub fn source(&self) -> Option<String> {
        Some(self.profile()?.stats.as_ref()?.source.to_string())
    }

    /// Whether the run came within one request of all its memory, which may have lowered its peak.
    pub fn is_capped(&self, workload: &Workload) -> Option<bool> {
        self.profile().map(|run| run.peak_reserved + workload.outline.largest > run.room)
    }
}

/// A figure that can be set side by side across traces.
pub struct Metric {
    pub key: &'static str,
    pub title: &'static str,
    /// A ratio has a geometric mean. Any other figure is a share, with a plain one.
    pub is_ratio: bool,
    /// Whether a trace has what the figure is relative to.
    applies: fn(&Workload) -> bool,
    pub of: fn(&Workload, &Row) -> Option<f64>,
}

pub const METRICS: [Metric; 4] = [
    Metric {
        key: "reserved_over_live",
        title: "Peak reserved / peak live",
        is_ratio: true,
        applies: |workload| workload.outline.peak_live > 0,
        of: |workload, row| workload.over_live(row.profile()?.peak_reserved),
    },
    Metric {
        key: "smallest_device_over_live",
        title: "Smallest device / peak live",
        is_ratio: true,
        applies: |workload| workload.outline.peak_live > 0,
        of: |workload, row| workload.over_live(row.smallest_device?),
    },
    Metric {
        key: "driver_share",
        title: "Steady driver time, % of the recorded step",
        is_ratio: false,
        applies: |workload| workload.trace.step_time().is_some(),
        of: |workload, row| workload.share_of_step(row.profile()?.steady_driver_time),
    },
    Metric {
        key: "miss_rate",
        title: "Requests that reach the driver, %",
        is_ratio: false,
        applies: |_| true,
        of: |workload, row| {
            Some(row.profile()?.misses as f64 / workload.outline.allocations.max(1) as f64)
        },
    },
];

impl Comparison {
    pub fn row_names(&self) -> impl Iterator<Item = &String> {
        self.sections[0].rows.iter().map(|row| &row.name)
    }

    /// The mean of a metric over the traces. A row that stopped on any trace has no mean, since
    /// leaving that trace out would make the row look better.
    pub fn mean(&self, metric: &Metric, row: usize) -> Option<f64> {
        let sections = self.sections.iter().filter(|section| (metric.applies)(&section.workload));
        let value = |section: &Section| (metric.of)(&section.workload, &section.rows[row]);
        let values: Vec<_> = sections.map(value).collect::<Option<_>>()?;
        let count = (!values.is_empty()).then_some(values.len() as f64)?;
        Some(if metric.is_ratio {
            (values.iter().map(|value| value.ln()).sum::<f64>() / count).exp()
        } else {
            values.iter().sum::<f64>() / count
        })
    }
}
