//! The arena's choices: how large new chunks are, and when idle chunks move instead.

use std::ops::RangeInclusive;

use crate::backing::Properties;
use crate::config::Config;
use crate::heap::RESOLUTION;

/// New chunks are this small a part of a small pool, which bounds the waste at their edges.
const CHUNKS_AT_PEAK: usize = 8;

pub(super) struct ChunkPolicy {
    /// Chunks, their addresses and the gaps between them are multiples of this power of two.
    pub unit: usize,
    sizes: RangeInclusive<usize>,
    pub move_chunks: bool,
}

/// The terms on which one attempt may put chunks under gaps.
#[derive(Clone, Copy, Debug)]
pub(super) struct Growth {
    /// The bytes of new chunks that are preferred to moving idle ones.
    pub preferred: usize,
    /// The most bytes of new chunks. A plan that needs more is not carried out.
    pub most: usize,
    pub chunk_size: usize,
    /// Whether to make just the bytes that are lacking, rather than whole chunks.
    pub exact: bool,
    pub may_move: bool,
}

impl ChunkPolicy {
    pub fn new(config: &Config, properties: &Properties) -> Self {
        let unit = properties.granule.max(config.alignment).max(RESOLUTION);
        let sizes = unit..=config.chunk_size.next_multiple_of(unit);
        Self { unit, sizes, move_chunks: config.move_chunks }
    }

    /// New chunks up to `allowance` bytes, then moves, for a recent `peak` of live bytes.
    pub fn growth(&self, peak: usize, allowance: usize) -> Growth {
        let share = 1_usize << (peak / CHUNKS_AT_PEAK).max(1).ilog2();
        let chunk_size = share.clamp(*self.sizes.start(), *self.sizes.end());
        let may_move = self.move_chunks;
        Growth { preferred: allowance, most: allowance, chunk_size, exact: false, may_move }
    }
}
