//! A two-level segregated-fit index: free blocks listed by size class, with bitmaps of the classes
//! that have any.

use super::ranges::BlockId;

/// Classes for each doubling of size, as a power of two.
const STEPS_LOG: u32 = 5;
const STEPS: usize = 1 << STEPS_LOG;
const LEVELS: usize = usize::BITS as usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Class(usize);

impl Class {
    /// Larger sizes never have a lower class.
    #[inline]
    pub fn of(bytes: usize) -> Self {
        let bytes = bytes.max(STEPS);
        let level = bytes.ilog2();
        Self(level as usize * STEPS + ((bytes >> (level - STEPS_LOG)) - STEPS))
    }

    #[inline]
    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

pub(super) struct Index {
    levels: u64,
    steps: [u32; LEVELS],
    heads: [Option<BlockId>; LEVELS * STEPS],
}

impl Index {
    pub fn new() -> Self {
        Self { levels: 0, steps: [0; LEVELS], heads: [None; LEVELS * STEPS] }
    }

    #[inline]
    pub fn head(&self, class: Class) -> Option<BlockId> {
        self.heads[class.0]
    }

    #[inline]
    pub fn set_head(&mut self, class: Class, head: Option<BlockId>) {
        let (level, step) = (class.0 / STEPS, class.0 % STEPS);
        self.heads[class.0] = head;
        if head.is_some() {
            self.steps[level] |= 1 << step;
            self.levels |= 1 << level;
        } else {
            self.steps[level] &= !(1 << step);
            self.levels &= !(u64::from(self.steps[level] == 0) << level);
        }
    }

    /// The first class with a block, from `class` up.
    #[inline]
    pub fn first_from(&self, class: Class) -> Option<Class> {
        let mut level = class.0 / STEPS;
        let mut steps = self.steps[level] & (u32::MAX << (class.0 % STEPS));
        if steps == 0 {
            level = (self.levels & (u64::MAX << 1 << level)).trailing_zeros() as usize;
            steps = *self.steps.get(level)?;
        }
        Some(Class(level * STEPS + steps.trailing_zeros() as usize))
    }
}
