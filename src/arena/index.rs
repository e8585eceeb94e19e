//! A two-level segregated-fit index: free blocks listed by size class, with bitmaps of the classes
//! that have any.

use super::blocks::BlockId;

/// Classes for each doubling of size, as a power of two.
const STEPS_LOG: u32 = 5;
const CLASSES: usize = (usize::BITS as usize) << STEPS_LOG;
const WORD: usize = u64::BITS as usize;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Class(u16);

impl Class {
    /// Larger sizes never have a lower class.
    #[inline(always)]
    pub fn of(bytes: usize) -> Self {
        // A float's exponent and first bits are just this, and one instruction finds them. Its bias
        // puts two at class zero.
        let bits = ((bytes + 2) as i64 as f64).to_bits() >> (f64::MANTISSA_DIGITS - 1 - STEPS_LOG);
        Self((bits as usize % CLASSES) as u16)
    }

    #[inline(always)]
    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }

    /// The remainder changes nothing, and saves a check of bounds.
    #[inline(always)]
    fn index(self) -> usize {
        usize::from(self.0) % CLASSES
    }
}

pub(super) struct Index {
    /// The words of `filled` that are not zero.
    words: u64,
    filled: [u64; CLASSES / WORD],
    heads: [Option<BlockId>; CLASSES],
}

impl Index {
    pub fn new() -> Self {
        Self { words: 0, filled: [0; _], heads: [None; _] }
    }

    #[inline(always)]
    pub fn head(&self, class: Class) -> Option<BlockId> {
        self.heads[class.index()]
    }

    /// Makes `id` the head of a class, and gives the one before.
    #[inline(always)]
    pub fn push(&mut self, class: Class, id: BlockId) -> Option<BlockId> {
        let index = class.index();
        self.filled[index / WORD] |= 1 << (index % WORD);
        self.words |= 1 << (index / WORD);
        self.heads[index].replace(id)
    }

    /// Replaces the head of a class that has one with the next in its list.
    #[inline(always)]
    pub fn pop(&mut self, class: Class, next: Option<BlockId>) {
        let index = class.index();
        self.heads[index] = next;
        let word = &mut self.filled[index / WORD];
        *word ^= u64::from(next.is_none()) << (index % WORD);
        self.words ^= u64::from(*word == 0) << (index / WORD);
    }

    /// The first class with a block, from `class` up.
    #[inline(always)]
    pub fn first_from(&self, class: Class) -> Option<Class> {
        let (word, bit) = (class.index() / WORD, class.index() % WORD);
        let here = self.filled[word] & (u64::MAX << bit);
        let (word, bits) = if here != 0 {
            (word, here)
        } else {
            let above = (self.words & (u64::MAX << 1 << word)).trailing_zeros() as usize;
            (above, *self.filled.get(above)?)
        };
        Some(Class((word * WORD) as u16 + bits.trailing_zeros() as u16))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn classes_rise_with_size_by_32_for_each_doubling(bits in 8..=52_u32, seed: usize) {
            let bytes = ((1 << bits) + seed % (1 << bits)) & !255;
            prop_assert!(Class::of(0) < Class::of(bytes));
            prop_assert!(Class::of(bytes - 256) <= Class::of(bytes));
            prop_assert_eq!(Class::of(2 * bytes).0, Class::of(bytes).0 + 32);
        }
    }
}
