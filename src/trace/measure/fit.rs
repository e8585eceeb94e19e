//! The smallest simulated device that a trace completes on.

use super::{Allocator, Outline, Stop};
use crate::backing::sim::{GRANULE, MAX_CAPACITY, SimDevice};
use crate::trace::{Replay, Trace};

/// A device size that the trace fits, within about 0.1% of one that it does not. A trace can fit a
/// size and fail on a larger one, so a smaller answer may exist. `None` if no size was found.
///
/// `likely` is a size to try as well, such as what the allocator reserved with room to spare.
pub fn smallest_device(
    trace: &Trace,
    allocator: &Allocator,
    likely: Option<usize>,
) -> Option<usize> {
    let fits = |granules: usize| {
        let outcome = match allocator {
            // A plain replay is quicker than `Allocator::on_sim`, which also reads statistics.
            Allocator::Pool(config) => {
                let device = SimDevice::new(granules * GRANULE);
                Replay::new(trace, config).on_sim(&device).map(drop).map_err(Stop::from)
            }
            other => other.on_sim(trace, granules * GRANULE).map(drop),
        };
        match outcome {
            Ok(()) => Some(true),
            Err(Stop::OutOfMemory(_)) => Some(false),
            Err(_) => None,
        }
    };
    let least = Outline::of(trace).peak_live.div_ceil(GRANULE).max(1);
    let (most, tolerance) = (MAX_CAPACITY / GRANULE, (least / 1000).max(1));

    // Search upwards from the live peak. The answer is usually near it, since a pool that runs
    // short of memory gives up what is idle.
    let (mut too_small, mut stride) = (least - 1, 8 * tolerance);
    let mut enough = loop {
        let size = (too_small + stride).min(most);
        match size > too_small && fits(size)? {
            true => break size,
            false if size == most => return None,
            false => (too_small, stride) = (size, 4 * stride),
        }
    };
    while enough - too_small > tolerance {
        let size = too_small.midpoint(enough);
        if fits(size)? { enough = size } else { too_small = size }
    }
    let likely = likely.map(|bytes| bytes.div_ceil(GRANULE));
    let smaller = likely.filter(|size| (least..enough).contains(size) && fits(*size) == Some(true));
    Some(smaller.unwrap_or(enough) * GRANULE)
}
