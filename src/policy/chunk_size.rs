//! The size of the arena's chunks.
//!
//! A driver call costs much the same at any size, so large chunks save time. But only a wholly idle
//! chunk can move or be released, so a live page may *strand* the rest of a chunk. Two things bound
//! the size: what is usually stranded must fit the allowance, and the worst must fit the room.
//!
//! The second bound puts fit before time. Buffers of a few MiB that outlive their neighbours can
//! each strand a large chunk, whatever the budget, and the program would then need a far larger
//! device than with plain driver allocations. The price is more driver calls, and for some programs
//! a higher peak where there is room. Chunks of one unit are always allowed, as the driver rounds
//! to that too.
//!
//! One case can still need more than the driver would: a cache of buffers of 4 MiB or less that
//! evicts most of them at random. Pages lie across the edges of chunks, so a survivor may hold two
//! in place.

use super::Allowance;
use super::tuning::{
    FEW_HOLES, MOST_WASTE, PAGES_FOR_A_HOLE, PARTS_OF_MEMORY, PARTS_OF_PAGE, PARTS_OF_ROOM,
};

/// What the size of chunks follows.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Situation {
    /// The bytes of the page to be served.
    pub len: usize,
    /// How many pages its zone has with it, and the most that it has lately had.
    pub pages: usize,
    pub most_pages: usize,
    /// The recent peak of live bytes, and the bytes between that and the end of memory.
    pub peak: usize,
    pub room: usize,
    pub allowance: Allowance,
}

/// The range that the device and the config allow.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ChunkRange {
    /// Chunks, their addresses and the gaps between them are multiples of this power of two.
    pub unit: usize,
    pub largest: usize,
}

/// The sizes for one miss, from the smallest up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ChunkSizes {
    /// Smaller chunks cost too many moves, and are traded for usual ones.
    pub worth_moving: usize,
    /// New chunks are multiples of this.
    pub usual: usize,
    /// The largest new chunk.
    pub for_page: usize,
    /// Larger chunks could strand too much. They take no new page, and are traded for usual ones.
    pub tolerated: usize,
}

impl Situation {
    /// The bytes that a zone's pages may strand in all, beyond what driver allocations would. However
    /// large the room, that is no more than the highest allowance.
    pub fn may_strand(&self) -> usize {
        let memory = self.peak + self.room;
        (self.room / PARTS_OF_ROOM)
            .min(memory / PARTS_OF_MEMORY)
            .min((self.peak as f64 * MOST_WASTE) as usize)
    }
}

impl ChunkRange {
    /// The largest chunk that a page gets for having it to itself.
    pub fn for_lone_page(self) -> usize {
        self.largest / FEW_HOLES
    }

    pub fn sizes(self, at: Situation) -> ChunkSizes {
        let Allowance { bytes: allowance, easing } = at.allowance;
        let for_each_page = at.may_strand() / at.most_pages;
        let bounded = |bytes: usize| {
            let bytes = bytes.min(for_each_page).max(self.unit);
            self.largest.min(1 << bytes.ilog2())
        };
        // Larger chunks take fewer moves, so all that the governor adds for lost time may go to
        // them. With small ones the debt, and so the pool, would have to rise further to meet the
        // goal.
        let with_few_holes = (allowance / FEW_HOLES).max(easing);
        let with_many_holes = (allowance / at.most_pages).saturating_mul(PAGES_FOR_A_HOLE);
        let usual = bounded(with_few_holes.min(with_many_holes));
        // A page with few neighbours or none can do with fewer chunks than others.
        let among_few = (at.len / at.pages.saturating_pow(2)).min(self.for_lone_page());
        ChunkSizes {
            // A slight debt trades nothing, as a step of fixed shapes settles by itself.
            worth_moving: usual.min(easing / FEW_HOLES) / 2,
            usual,
            for_page: usual.max(bounded(among_few.max(at.len / PARTS_OF_PAGE))),
            tolerated: self.unit + for_each_page,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::size::{GIB, MIB};

    const RANGE: ChunkRange = ChunkRange { unit: 2 * MIB, largest: 128 * MIB };
    const CALM: Situation = Situation {
        len: 64 * MIB,
        pages: 100,
        most_pages: 100,
        peak: 80 * GIB,
        room: 1024 * GIB,
        allowance: Allowance { bytes: 80 * MIB, easing: 0 },
    };

    #[test]
    fn a_few_chunks_fit_the_allowance_and_more_among_many_pages() {
        assert_eq!(RANGE.sizes(CALM).usual, 16 * MIB);
        assert_eq!(RANGE.sizes(Situation { most_pages: 900, ..CALM }).usual, 4 * MIB);
    }

    #[test]
    fn only_lost_time_makes_chunks_too_small_to_keep() {
        let allowance = Allowance { bytes: 160 * MIB, easing: 80 * MIB };
        let eased = RANGE.sizes(Situation { allowance, ..CALM });
        assert_eq!((eased.usual, eased.worth_moving), (64 * MIB, 10 * MIB));
        assert_eq!(RANGE.sizes(CALM).worth_moving, 0);
    }

    #[test]
    fn near_the_end_of_memory_only_a_few_pages_get_large_chunks() {
        let near = Situation { len: 70 * GIB, room: 4 * GIB, ..CALM };
        assert_eq!(RANGE.sizes(Situation { pages: 1, most_pages: 1, ..near }).for_page, 128 * MIB);
        let crowded = RANGE.sizes(Situation { most_pages: 512, ..near });
        assert_eq!((crowded.for_page, crowded.tolerated), (2 * MIB, 3 * MIB));
    }
}
