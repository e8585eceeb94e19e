//! Which parts of the arena have held a page since the last sweep.

use std::ops::Range;

/// A bit stands for 2 MiB, and no chunk is smaller. A word covers 128 MiB, so marking a page costs
/// next to nothing, where visiting its chunks would not.
const SHIFT: u32 = 21;
pub(super) const RESOLUTION: usize = 1 << SHIFT;

#[derive(Default)]
pub(super) struct Touched(Vec<u64>);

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

impl Touched {
    #[inline]
    pub fn mark(&mut self, range: Range<usize>) {
        for (word, mask) in words(range) {
            if self.0.len() <= word {
                self.0.resize(word + 1, 0);
            }
            self.0[word] |= mask;
        }
    }

    pub fn any(&self, range: Range<usize>) -> bool {
        words(range).any(|(word, mask)| self.0.get(word).is_some_and(|bits| bits & mask != 0))
    }

    pub fn clear(&mut self) {
        self.0.fill(0);
    }
}
