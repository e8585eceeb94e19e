//! The size of new chunks.
//!
//! A driver call costs much the same at any size, so large chunks save time. But only a wholly idle
//! chunk can move or be released, so each hole between live buffers strands about a chunk.

use std::ops::RangeInclusive;

use crate::backing::Properties;
use crate::config::Config;
use crate::heap::{RESOLUTION, Zone};
use crate::size::{KIB, MIB};

/// Waste rises with the size of chunks and time with their number, so the best size goes with the
/// square root of the pool's. It is the geometric mean of the peak and this: 64 MiB for 16 GiB.
const BALANCE: usize = 256 * KIB;
/// The fewest chunks of that size in a pool, a request, and a zone of small pages.
const IN_POOL: usize = 32;
const IN_REQUEST: usize = 4;
const IN_SMALL_ZONE: usize = 64;
/// How many times smaller the chunks for lesser requests, and for the ends of others, may be.
const SPREAD: usize = 16;
/// However tight the budget, chunks that keep moving get this large, if the pool has so many.
const FOR_MOVES: usize = 16 * MIB;
const IN_BUSY_POOL: usize = 8;
/// The fewest chunks in the room above the peak, while the arena is calm and while it is busy.
const IN_SLACK: usize = 512;
const IN_SLACK_IF_BUSY: usize = 128;

pub(super) struct ChunkPolicy {
    /// Chunks, their addresses and the gaps between them are multiples of this power of two.
    pub unit: usize,
    largest: usize,
    pub move_chunks: bool,
}

/// What the size of new chunks follows. All figures are bytes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Situation {
    /// The page to be served, its zone, and the chunks that are there.
    pub len: usize,
    pub zone: Zone,
    pub zone_bytes: usize,
    /// The recent peak of live bytes, and how far the limit or the device's end lies above it.
    pub peak: usize,
    pub slack: usize,
    /// While the arena is busy with moves: the most waste that its budget can come to allow.
    pub busy_waste: Option<usize>,
}

impl ChunkPolicy {
    pub fn new(config: &Config, properties: &Properties) -> Self {
        let unit = properties.granule.max(config.alignment).max(RESOLUTION);
        let largest = config.chunk_size.next_multiple_of(unit);
        Self { unit, largest, move_chunks: config.move_chunks }
    }

    /// From the size of a page's last new chunk to that of its others.
    pub fn sizes(&self, at: Situation) -> RangeInclusive<usize> {
        let balanced = at.peak.saturating_mul(BALANCE).isqrt().min(at.peak / IN_POOL);
        let near_ceiling = at.slack / IN_SLACK;
        let (least, most) = if at.zone.is_small() {
            (at.zone_bytes / IN_SMALL_ZONE, at.zone_bytes / IN_SMALL_ZONE)
        } else {
            let least = balanced / SPREAD;
            (least, (at.len / IN_REQUEST).clamp(least, balanced))
        };
        // Chunks that keep moving are all of one size, so that each fits the gap of any other.
        let for_moves = at.busy_waste.filter(|_| !at.zone.is_small()).map_or(0, |waste| {
            (waste / 2)
                .max(FOR_MOVES.min(at.peak / IN_BUSY_POOL))
                .max(balanced)
                .min(at.slack / IN_SLACK_IF_BUSY)
        });
        let size = |bytes: usize| {
            let bytes = bytes.min(near_ceiling).max(for_moves).max(self.unit);
            self.largest.min(1 << bytes.ilog2())
        };
        size(least)..=size(most)
    }
}
