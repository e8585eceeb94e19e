//! A two-level segregated-fit index: free blocks listed in bins by size, with bitmaps of the bins
//! that have any. Bins are finer than the cache's size classes, and no setting changes them.

use super::blocks::BlockId;

/// Bins for each doubling of size, as a power of two.
const STEPS_LOG: u32 = 5;
const BINS: usize = (usize::BITS as usize) << STEPS_LOG;
const WORD: usize = u64::BITS as usize;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Bin(u16);

impl Bin {
    /// Larger sizes never have a lower bin.
    #[inline(always)]
    pub fn of(bytes: usize) -> Self {
        // A float's exponent is the doubling and its first mantissa bits are the step within it,
        // and one instruction finds both. The exponent's bias puts the number two in bin zero.
        let bits = ((bytes + 2) as i64 as f64).to_bits() >> (f64::MANTISSA_DIGITS - 1 - STEPS_LOG);
        Self((bits as usize % BINS) as u16)
    }

    #[inline(always)]
    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }

    /// A bin is always below `BINS`. The remainder tells the compiler, and saves a bounds check.
    #[inline(always)]
    fn index(self) -> usize {
        usize::from(self.0) % BINS
    }
}

pub(super) struct Index {
    /// The words of `filled` that are not zero.
    words: u64,
    filled: [u64; BINS / WORD],
    /// Only as long as the bins in use need, so that a heap with no free block can be small.
    heads: Vec<Option<BlockId>>,
}

impl Default for Index {
    fn default() -> Self {
        Self { words: 0, filled: [0; _], heads: Vec::new() }
    }
}

impl Index {
    #[inline(always)]
    pub fn head(&self, bin: Bin) -> Option<BlockId> {
        *self.heads.get(bin.index())?
    }

    /// Makes `id` the head of a bin, and gives the one before.
    #[inline(always)]
    pub fn push(&mut self, bin: Bin, id: BlockId) -> Option<BlockId> {
        let index = bin.index();
        self.filled[index / WORD] |= 1 << (index % WORD);
        self.words |= 1 << (index / WORD);
        if index >= self.heads.len() {
            self.lengthen(index);
        }
        self.heads[index].replace(id)
    }

    #[cold]
    fn lengthen(&mut self, index: usize) {
        self.heads.resize((index + 1).next_multiple_of(4 * WORD), None);
    }

    /// Replaces the head of a bin that has one with the next in its list.
    #[inline(always)]
    pub fn pop(&mut self, bin: Bin, next: Option<BlockId>) {
        let index = bin.index();
        self.heads[index] = next;
        let word = &mut self.filled[index / WORD];
        *word ^= u64::from(next.is_none()) << (index % WORD);
        self.words ^= u64::from(*word == 0) << (index / WORD);
    }

    /// The first bin with a block, from `bin` up.
    #[inline(always)]
    pub fn first_from(&self, bin: Bin) -> Option<Bin> {
        let (word, bit) = (bin.index() / WORD, bin.index() % WORD);
        let here = self.filled[word] & (u64::MAX << bit);
        let (word, bits) = if here != 0 {
            (word, here)
        } else {
            let above = (self.words & (u64::MAX << 1 << word)).trailing_zeros() as usize;
            (above, *self.filled.get(above)?)
        };
        Some(Bin((word * WORD) as u16 + bits.trailing_zeros() as u16))
    }

    /// The bins that have a block, from the highest down.
    pub fn descending(&self) -> impl Iterator<Item = Bin> {
        let ones = |bits: u64| {
            let without_top = |bits: &u64| Some(bits ^ 1 << bits.checked_ilog2()?);
            let rests = std::iter::successors(Some(bits), without_top);
            rests.map_while(|bits| Some(bits.checked_ilog2()? as usize))
        };
        let bins =
            move |word| ones(self.filled[word]).map(move |bit| Bin((word * WORD + bit) as u16));
        ones(self.words).flat_map(bins)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn bins_rise_with_size_by_32_for_each_doubling(bits in 8..=52_u32, seed: usize) {
            let bytes = ((1 << bits) + seed % (1 << bits)) & !255;
            prop_assert!(Bin::of(0) < Bin::of(bytes));
            prop_assert!(Bin::of(bytes - 256) <= Bin::of(bytes));
            prop_assert_eq!(Bin::of(2 * bytes).0, Bin::of(bytes).0 + 32);
        }
    }
}
