//! What a comparison found, and its means over several traces.

use pagepool::trace::measure::{AsRecorded, DriverCost, Profile, Slice, SteadyBasis, Stop};

use super::verdict::Verdict;
use crate::input::traces::Workload;

pub struct Comparison {
    pub device: String,
    pub simulated: bool,
    /// One section for each trace. There is at least one.
    pub sections: Vec<Section>,
}

pub struct Section {
    pub workload: Workload,
    pub verdict: Verdict,
    pub rows: Vec<Row>,
}

/// The row of the allocator that the trace was recorded with.
pub const AS_RECORDED: &str = "as recorded";
/// The row of a pool with the recording's own settings, where `default` would reset some.
pub const RECORDED_SETTINGS: &str = "recorded settings";

pub fn is_from_recording(row: &str) -> bool {
    [AS_RECORDED, RECORDED_SETTINGS].contains(&row)
}

pub struct Row {
    pub name: String,
    pub outcome: Outcome,
    pub cost: Option<DriverCost>,
    pub smallest_device: Option<usize>,
}

pub enum Outcome {
    Replayed(Box<Profile>),
    Stopped(Stop),
    Recorded(AsRecorded),
}

impl From<Result<Profile, Stop>> for Outcome {
    fn from(run: Result<Profile, Stop>) -> Self {
        run.map_or_else(Self::Stopped, |profile| Self::Replayed(Box::new(profile)))
    }
}

impl Section {
    pub fn row(&self, name: &str) -> Option<&Row> {
        self.rows.iter().find(|row| row.name == name)
    }
}

impl Row {
    pub fn profile(&self) -> Option<&Profile> {
        if let Outcome::Replayed(profile) = &self.outcome { Some(profile) } else { None }
    }

    /// Its peak of reserved bytes, and its memory over time.
    pub fn memory(&self) -> Option<(usize, &[Slice])> {
        match &self.outcome {
            Outcome::Replayed(run) => Some((run.peak_reserved, &run.history)),
            Outcome::Recorded(run) => Some((run.peak_reserved, &run.history)),
            Outcome::Stopped(_) => None,
        }
    }

    pub fn peak_reserved(&self) -> Option<usize> {
        self.memory().map(|(peak, _)| peak)
    }

    pub fn status(&self) -> &'static str {
        match self.outcome {
            Outcome::Replayed(_) | Outcome::Recorded(_) => "ok",
            Outcome::Stopped(Stop::OutOfMemory(_)) => "out of memory",
            Outcome::Stopped(Stop::Unavailable(_)) => "unavailable",
            Outcome::Stopped(_) => "failed",
        }
    }

    pub fn error(&self) -> Option<String> {
        if let Outcome::Stopped(stop) = &self.outcome { Some(stop.to_string()) } else { None }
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
        of: |workload, row| workload.over_live(row.peak_reserved()?),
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
        applies: |workload| {
            workload.step_time().is_some() && !matches!(workload.basis, SteadyBasis::Unknown(_))
        },
        of: |workload, row| workload.share_of_step(row.cost?.steady),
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
    /// The name of each row that any trace has, with those that come from a recording first.
    pub fn row_names(&self) -> Vec<&str> {
        let is_used = |name: &&str| self.sections.iter().any(|section| section.row(name).is_some());
        let common = self.sections[0].rows.iter().map(|row| row.name.as_str());
        let common = common.filter(|name| !is_from_recording(name));
        [AS_RECORDED, RECORDED_SETTINGS].into_iter().filter(is_used).chain(common).collect()
    }

    /// The mean of a metric over the traces. A row that stopped on any trace, or that one lacks, has
    /// no mean, since leaving that trace out could make the row look better.
    pub fn mean(&self, metric: &Metric, row: &str) -> Option<f64> {
        let sections = self.sections.iter().filter(|section| (metric.applies)(&section.workload));
        let value = |section: &Section| (metric.of)(&section.workload, section.row(row)?);
        let values: Vec<_> = sections.map(value).collect::<Option<_>>()?;
        let count = (!values.is_empty()).then_some(values.len() as f64)?;
        Some(if metric.is_ratio {
            (values.iter().map(|value| value.ln()).sum::<f64>() / count).exp()
        } else {
            values.iter().sum::<f64>() / count
        })
    }
}
