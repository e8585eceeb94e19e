//! What the driver's memory calls cost, as measured on an idle H200 with driver API 13.0.

use std::time::Duration;

use crate::size::{GIB, KIB, MIB};

/// Microseconds by size. Sizes between two rows are interpolated; past the last, time grows in
/// proportion to size.
pub(super) struct Price(&'static [(usize, f64)]);

pub(super) const ALLOCATE: Price = Price(&[
    (4 * KIB, 2.3),
    (68 * KIB, 5.3),
    (586 * KIB, 20.9),
    (MIB, 27.4),
    (2 * MIB, 36.0),
    (32 * MIB, 45.0),
    (512 * MIB, 62.0),
    (4 * GIB, 296.0),
]);

pub(super) const FREE: Price = Price(&[
    (4 * KIB, 3.0),
    (68 * KIB, 4.6),
    (586 * KIB, 19.0),
    (MIB, 23.0),
    (2 * MIB, 30.0),
    (32 * MIB, 40.0),
    (512 * MIB, 172.0),
    (4 * GIB, 1797.0),
]);

/// The driver packs small pinned allocations as it does device memory. Their price is not measured:
/// they are charged for their share of a block.
pub(super) const PIN: Price =
    Price(&[(0, 0.0), (2 * MIB, 1030.0), (32 * MIB, 12_406.0), (256 * MIB, 96_420.0)]);
pub(super) const UNPIN: Price =
    Price(&[(0, 0.0), (2 * MIB, 388.0), (32 * MIB, 3336.0), (256 * MIB, 24_305.0)]);

pub(super) const FREE_BYTES: Price = Price(&[(0, 5.0)]);
pub(super) const RESERVE_ADDRESSES: Price = Price(&[(0, 17.0)]);
pub(super) const CREATE_CHUNK: Price = Price(&[(32 * MIB, 10.0), (128 * MIB, 10.7), (GIB, 18.0)]);
pub(super) const RELEASE_CHUNK: Price =
    Price(&[(2 * MIB, 10.0), (32 * MIB, 20.0), (128 * MIB, 53.3), (GIB, 290.6)]);
/// The price of a mapping includes the call that grants access to it.
pub(super) const MAP: Price = Price(&[(32 * MIB, 25.0), (128 * MIB, 30.5), (GIB, 62.9)]);
pub(super) const UNMAP: Price = Price(&[(128 * MIB, 17.0), (GIB, 27.5)]);
/// Each way.
pub(super) const BACK_UP: Price = Price(&[(0, 0.0), (GIB, 23_000.0)]);

impl Price {
    pub fn of(&self, bytes: usize) -> Duration {
        let above = self.0.partition_point(|(size, _)| *size < bytes);
        let below = self.0[above.saturating_sub(1)];
        let microseconds = match self.0.get(above) {
            Some(&(_, first)) if above == 0 => first,
            Some(&(size, time)) => {
                below.1 + (time - below.1) * (bytes - below.0) as f64 / (size - below.0) as f64
            }
            None => below.1 * bytes as f64 / below.0 as f64,
        };
        Duration::from_nanos((microseconds * 1e3).round() as u64)
    }
}
