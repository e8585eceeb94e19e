//! Which parts of the arena have held a page since the last sweep.

use std::ops::Range;

use super::PerZone;

/// A bit stands for 2 MiB, and no chunk is smaller.
const SHIFT: u32 = 21;
pub(crate) const RESOLUTION: usize = 1 << SHIFT;

/// Bounds `Touched::reach` to 128 KiB, which covers the first 128 GiB of addresses.
const MAX_REACH: usize = 1 << 16;

/// The bitmap wraps around after the length of its zone's first range. In a zone that has more,
/// an idle chunk can thus look used, but never the other way round.
#[derive(Clone)]
pub(crate) struct Touched {
    bits: Vec<u64>,
    /// Marks that are not in `bits` yet: for each bit, the longest run that starts there. A drop
    /// thus costs the same whatever the size of its page.
    reach: Vec<u16>,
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
        (word, (u64::MAX << from) & (u64::MAX >> (63 - to)))
    })
}

/// For the zones of a region, which get their addresses later.
impl Default for Touched {
    fn default() -> Self {
        Self::new(&(0..MAX_REACH << SHIFT))
    }
}

impl Touched {
    pub fn new(addresses: &Range<usize>) -> Self {
        let word_mask = ((addresses.len() >> SHIFT) / 64 + 2).next_power_of_two() - 1;
        let first_word = (addresses.start >> SHIFT) / 64;
        Self { bits: Vec::new(), reach: Vec::new(), first_word, word_mask }
    }

    #[inline]
    fn index(&self, word: usize) -> usize {
        word.wrapping_sub(self.first_word) & self.word_mask
    }

    #[inline(always)]
    pub fn mark(&mut self, range: Range<usize>) {
        let first = range.start >> SHIFT;
        let run = u16::try_from(((range.end - 1) >> SHIFT) + 1 - first);
        match (self.reach.get_mut(first.wrapping_sub(self.first_word * 64)), run) {
            (Some(reach), Ok(run)) => *reach = run.max(*reach),
            _ => self.mark_beyond_reach(range),
        }
    }

    #[cold]
    fn mark_beyond_reach(&mut self, range: Range<usize>) {
        let bit = (range.start >> SHIFT).wrapping_sub(self.first_word * 64);
        if (self.reach.len()..MAX_REACH).contains(&bit) {
            self.reach.resize(bit + 1, 0);
        }
        self.set(range);
    }

    fn set(&mut self, range: Range<usize>) {
        for (word, mask) in words(range) {
            let index = self.index(word);
            if self.bits.len() <= index {
                self.bits.resize(index + 1, 0);
            }
            self.bits[index] |= mask;
        }
    }

    /// Whether any of `range` is marked. It sees only marks that came by
    /// [`take_from`](Self::take_from).
    pub fn any(&self, range: Range<usize>) -> bool {
        words(range).any(|(word, mask)| {
            self.bits.get(self.index(word)).is_some_and(|bits| bits & mask != 0)
        })
    }

    pub fn clear(&mut self) {
        self.bits.fill(0);
    }

    /// Keeps the marks in as little memory as can be.
    pub fn shrink(&mut self) {
        let mut marks = Self { bits: Vec::new(), reach: Vec::new(), ..*self };
        marks.take_from(self);
        *self = marks;
    }

    /// Adds the marks of another bitmap of the same arena, and clears them there.
    pub fn take_from(&mut self, other: &mut Self) {
        self.bits.resize(self.bits.len().max(other.bits.len()), 0);
        self.bits.iter_mut().zip(&mut other.bits).for_each(|(a, b)| *a |= std::mem::take(b));
        let (base, mut set_up_to) = (self.first_word * 64, 0);
        // Most are zero, and a group is looked at in a few instructions.
        for (group, runs) in other.reach.chunks_mut(16).enumerate() {
            if runs.iter().fold(0, |any, run| any | run) == 0 {
                continue;
            }
            for (first, run) in (base + 16 * group..).zip(runs) {
                let bits = first.max(set_up_to)..first + usize::from(std::mem::take(run));
                if !bits.is_empty() {
                    set_up_to = bits.end;
                    self.set(bits.start << SHIFT..bits.end << SHIFT);
                }
            }
        }
    }
}

impl PerZone<Touched> {
    pub fn take_from(&mut self, other: &mut Self) {
        other.zones().for_each(|zone| self[zone].take_from(&mut other[zone]));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn a_sweep_sees_just_the_parts_that_were_marked(
            pages in prop::collection::vec((8..39_u32, any::<usize>(), 8..39_u32), 1..12),
        ) {
            let addresses = 0x7f00_0060_0000..0x7f00_0060_0000 + (1 << 40);
            let (mut marked, mut seen) = (Touched::new(&addresses), Touched::new(&addresses));
            let page = |(log, seed, len): (u32, usize, u32)| {
                let start = addresses.start + seed % (1 << log);
                start..start + 1 + seed.swap_bytes() % (1 << len)
            };
            let pages: Vec<_> = pages.into_iter().map(page).collect();
            // The second time round they are within reach.
            for _ in 0..2 {
                pages.iter().for_each(|page| marked.mark(page.clone()));
                seen.clear();
                seen.take_from(&mut marked);
                let bits = |page: &Range<usize>| page.start >> SHIFT..((page.end - 1) >> SHIFT) + 1;
                let expected: rangemap::RangeSet<_> = pages.iter().map(bits).collect();
                let ones: u32 = seen.bits.iter().map(|word| word.count_ones()).sum();
                prop_assert_eq!(ones as usize, expected.iter().map(Range::len).sum::<usize>());
                for bit in expected.iter().flat_map(|run| [run.start, run.end - 1]) {
                    prop_assert!(seen.any(bit << SHIFT..(bit << SHIFT) + 1));
                }
            }
            seen.clear();
            seen.take_from(&mut marked);
            prop_assert!(!seen.any(addresses));
        }
    }
}
