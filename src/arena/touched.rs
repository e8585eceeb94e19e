//! Which parts of the arena have held a page since the last sweep.

use std::ops::Range;

/// A bit stands for 2 MiB, and no chunk is smaller. A word covers 128 MiB, so marking a page costs
/// next to nothing, where visiting its chunks would not.
const SHIFT: u32 = 21;
pub(super) const RESOLUTION: usize = 1 << SHIFT;

/// The bitmap wraps around after the length of the first range. In an arena that has more ranges,
/// an idle chunk can thus look used, but never the other way round.
#[derive(Clone)]
pub(super) struct Touched {
    bits: Vec<u64>,
    first_word: usize,
    word_mask: usize,
}

/// The words that cover a range, each with the mask of the range's bits.
#[inline]
fn words(range: Range<usize>) -> impl Iterator<Item = (usize, u64)> {
    let (first, last) = (range.start >> SHIFT, (range.end - 1) >> SHIFT);
    (first / 64..last / 64 + 1).map(move |word| {
        let from = if word == first / 64 { first % 64 } else { 0 };
        let to = if word == last / 64 { last % 64 } else { 63 };
        (word, mask(from, to))
    })
}

#[inline(always)]
fn mask(first: usize, last: usize) -> u64 {
    (2_u64 << last).wrapping_sub(1 << first)
}

impl Touched {
    pub fn new(addresses: &Range<usize>) -> Self {
        let word_mask = ((addresses.len() >> SHIFT) / 64 + 2).next_power_of_two() - 1;
        Self { bits: Vec::new(), first_word: (addresses.start >> SHIFT) / 64, word_mask }
    }

    #[inline]
    fn index(&self, word: usize) -> usize {
        word.wrapping_sub(self.first_word) & self.word_mask
    }

    #[inline(always)]
    pub fn mark(&mut self, range: Range<usize>) {
        let (first, last) = (range.start >> SHIFT, (range.end - 1) >> SHIFT);
        let index = self.index(first / 64);
        match self.bits.get_mut(index) {
            Some(bits) if first / 64 == last / 64 => *bits |= mask(first % 64, last % 64),
            _ => self.mark_words(range),
        }
    }

    #[inline(never)]
    fn mark_words(&mut self, range: Range<usize>) {
        for (word, mask) in words(range) {
            let index = self.index(word);
            if self.bits.len() <= index {
                self.bits.resize(index + 1, 0);
            }
            self.bits[index] |= mask;
        }
    }

    pub fn any(&self, range: Range<usize>) -> bool {
        words(range).any(|(word, mask)| {
            self.bits.get(self.index(word)).is_some_and(|bits| bits & mask != 0)
        })
    }

    pub fn clear(&mut self) {
        self.bits.fill(0);
    }

    /// Adds the marks of another bitmap of the same arena, and clears them there.
    pub fn take_from(&mut self, other: &mut Self) {
        self.bits.resize(self.bits.len().max(other.bits.len()), 0);
        self.bits.iter_mut().zip(&mut other.bits).for_each(|(a, b)| *a |= std::mem::take(b));
    }
}
