//! The figures of one workload.

use pagepool::Config;
use pagepool::backing::sim::SimDevice;
use pagepool::trace::measure::{Allocator, Outline, smallest_device};
use pagepool::trace::{Replay, Trace};
use rayon::prelude::*;

use crate::Result;
use crate::workload::Workload;

/// The simulated device's bytes: so many that no workload runs short.
const CAPACITY: usize = 256 << 30;
/// The factors on all sizes over which the spread is taken.
const SCALES: [f64; 4] = [0.99, 0.995, 1.005, 1.01];
/// The settings that the default is compared with.
const FIXED: [&str; 4] = ["max_waste=1%", "max_waste=3%", "max_waste=8%", "move_chunks=false"];
/// To beat the default, a config must lower reserved / live by this much.
const LEAST_SAVING: f64 = 0.03;
/// Driver times count as equal within this share of the step.
const TIME_TOLERANCE: f64 = 0.002;

/// What one config costs on one trace.
#[derive(Clone, Copy)]
pub struct Cost {
    /// Peak reserved over peak live.
    pub reserved: f64,
    /// Steady driver time as a share of the step.
    pub driver_share: f64,
}

impl Cost {
    fn of(trace: &Trace, config: &Config) -> Result<Self> {
        let step = trace.step_time().ok_or("the trace gives no step time")?;
        let report = Replay::new(trace, config).on_sim(&SimDevice::new(CAPACITY))?;
        Ok(Self {
            reserved: over_live(report.stats.total.reserved.peak, trace),
            driver_share: report.steady_driver_time.div_duration_f64(step),
        })
    }

    fn beats(self, other: Self) -> bool {
        self.reserved <= other.reserved - LEAST_SAVING
            && self.driver_share <= other.driver_share + TIME_TOLERANCE
    }
}

pub struct Score {
    pub name: String,
    pub default: Cost,
    /// The smallest device that the default config fits, over peak live.
    pub fit: f64,
    /// The same with one driver allocation for each buffer.
    pub unpooled_fit: f64,
    /// The range of reserved / live when all sizes change by up to 1%.
    pub spread: f64,
    /// Of the fixed configs that beat the default, the one that reserves least.
    pub beaten_by: Option<(&'static str, Cost)>,
}

impl Score {
    pub fn of(workload: &Workload) -> Result<Self> {
        let trace = workload.trace()?;
        let default = Cost::of(&trace, &Config::default())?;
        let (pooled, unpooled) = rayon::join(
            || fit(&trace, &Allocator::Pool(Box::default())),
            || fit(&trace, &Allocator::NoPooling),
        );
        Ok(Self {
            name: workload.name.clone(),
            default,
            fit: pooled?,
            unpooled_fit: unpooled?,
            spread: spread(workload, default)?,
            beaten_by: best_rival(&trace, default)?,
        })
    }
}

fn over_live(bytes: usize, trace: &Trace) -> f64 {
    bytes as f64 / Outline::of(trace).peak_live as f64
}

fn fit(trace: &Trace, allocator: &Allocator) -> Result<f64> {
    let bytes = smallest_device(trace, allocator, None).ok_or("the trace fits no device")?;
    Ok(over_live(bytes, trace))
}

fn spread(workload: &Workload, default: Cost) -> Result<f64> {
    let costs = SCALES.into_par_iter().map(|factor| {
        let trace = workload.scaled(factor)?;
        Ok(Cost::of(&trace, &Config::default())?.reserved)
    });
    let ratios = costs.collect::<Result<Vec<_>>>()?;
    let highest = ratios.iter().copied().fold(default.reserved, f64::max);
    let lowest = ratios.iter().copied().fold(default.reserved, f64::min);
    Ok(highest - lowest)
}

fn best_rival(trace: &Trace, default: Cost) -> Result<Option<(&'static str, Cost)>> {
    let rivals = FIXED.into_par_iter().map(|setting| {
        let mut config = Config::default();
        config.apply_list(setting)?;
        Ok((setting, Cost::of(trace, &config)?))
    });
    let rivals = rivals.collect::<Result<Vec<_>>>()?;
    let winners = rivals.into_iter().filter(|(_, cost)| cost.beats(default));
    Ok(winners.min_by(|(_, a), (_, b)| a.reserved.total_cmp(&b.reserved)))
}
