//! The swing: memory that a program drops for some sweep periods, and then wants again.
//!
//! If a step has more allocations than a sweep period, memory that each step needs looks idle to
//! the sweeps in between. The peaks of the last periods show such a step as a dip:
//!
//! ```text
//! peak of each period   #     #     #          the swing is the depth of the
//!                       #  .  #  .  #  .  .    deepest dip between two peaks
//! ```
//!
//! A sweep spares that many bytes of what it would release. Otherwise each step would release the
//! same memory and make it again. A buffer that comes only once makes no dip, and so is not spared.

use std::collections::VecDeque;

use super::tuning::PERIODS_REMEMBERED;

/// The peak of live bytes in each of the last sweep periods, oldest first.
pub(crate) struct Peaks(VecDeque<usize>);

impl Default for Peaks {
    /// It has room for all, so that no sweep of a warm pool allocates on the host.
    fn default() -> Self {
        Self(VecDeque::with_capacity(PERIODS_REMEMBERED))
    }
}

impl Peaks {
    pub fn push(&mut self, peak: usize) {
        if self.0.len() == PERIODS_REMEMBERED {
            self.0.pop_front();
        }
        self.0.push_back(peak);
    }

    pub fn highest(&self) -> usize {
        self.0.iter().copied().max().unwrap_or(0)
    }

    /// The most bytes that have gone for at least a period, and come back.
    pub fn swing(&self) -> usize {
        let depth = |(index, peak): (usize, &usize)| {
            let before = self.0.range(..index).max()?;
            let after = self.0.range(index + 1..).max()?;
            before.min(after).checked_sub(*peak)
        };
        self.0.iter().enumerate().filter_map(depth).max().unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn swing(peaks: impl IntoIterator<Item = usize>) -> usize {
        let mut history = Peaks::default();
        peaks.into_iter().for_each(|peak| history.push(peak));
        history.swing()
    }

    #[test]
    fn only_what_has_gone_and_come_back_counts() {
        assert_eq!(swing([9, 1, 1, 7, 1]), 6);
        assert_eq!(swing([1, 1, 9, 1, 1]), 0);
        assert_eq!(swing([9, 9, 9, 1, 1]), 0);
        assert_eq!(swing([1, 3, 5, 7, 9]), 0);
    }

    #[test]
    fn a_return_after_too_long_teaches_nothing() {
        let after = |absence| swing([9].into_iter().chain(vec![1; absence]).chain([9]));
        assert_eq!([after(30), after(31)], [8, 0]);
    }
}
