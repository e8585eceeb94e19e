//! The host memory of a pool with many live buffers.

use pagepool::backing::sim::SimDevice;
use pagepool::{Backing, Config, Pool, Result, Source};

use super::heap;

pub struct Case {
    pub name: &'static str,
    source: Source,
    bytes: usize,
    /// Whether a buffer is dropped beside each that stays, which leaves the most records.
    holes: bool,
}

pub const CASES: &[Case] = &[
    Case { name: "Arena, 512 B", source: Source::Arena, bytes: 512, holes: false },
    Case { name: "Arena, 128 KiB", source: Source::Arena, bytes: 128 << 10, holes: false },
    Case {
        name: "Arena, 128 KiB, between holes",
        source: Source::Arena,
        bytes: 128 << 10,
        holes: true,
    },
    Case { name: "Direct, 128 KiB", source: Source::Direct, bytes: 128 << 10, holes: false },
];

/// The most over the second half of the way to `count` buffers, in which every table grows. It
/// includes the handle.
pub fn bytes_per_live_buffer(case: &Case, count: usize) -> Result<usize> {
    let (device, mut config) = (SimDevice::default(), Config::default());
    config.source = case.source;
    let (mut live, mut to_drop) = (Vec::with_capacity(count), Vec::with_capacity(count));
    let before = heap::so_far().bytes;
    let pool = Pool::new(device.clone(), &config)?;
    let stream = pool.stream(device.new_stream())?;
    let per_buffer =
        |live: &[_]| ((heap::so_far().bytes - before) as usize + size_of_val(live)) / live.len();
    let mut most = 0;
    while live.len() < count {
        live.push(pool.allocate(case.bytes, &stream)?);
        if case.holes {
            to_drop.push(pool.allocate(case.bytes, &stream)?);
        }
        if live.len() > count / 2 {
            most = most.max(per_buffer(&live));
        }
    }
    to_drop.clear();
    most = most.max(per_buffer(&live));
    let stats = pool.stats().total;
    Ok(most - drivers_share(case, stats.driver_allocations as usize)? / count)
}

/// What the simulated driver itself keeps for so many allocations, or mapped chunks.
fn drivers_share(case: &Case, count: usize) -> Result<usize> {
    let device = SimDevice::default();
    let before = heap::so_far().bytes;
    let (mapping, granule) = (device.mapping().unwrap(), device.properties().granule);
    let start = mapping.reserve_addresses(count * granule)?;
    for address in (start..).step_by(granule).take(count) {
        if case.source == Source::Direct {
            device.allocate(case.bytes)?;
        } else {
            // SAFETY: the chunk is new, and each part of the reservation is mapped once.
            unsafe { mapping.map(address, mapping.create_chunk(granule)?, granule) }?;
        }
    }
    Ok((heap::so_far().bytes - before) as usize)
}
