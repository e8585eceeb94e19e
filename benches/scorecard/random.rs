//! Repeatable random numbers, from SplitMix64.

use std::ops::Range;

pub struct Random(u64);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(seed)
    }

    /// A number from 0 up to 1.
    fn fraction(&mut self) -> f64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mut bits = self.0;
        bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((bits ^ (bits >> 31)) >> 11) as f64 / (1_u64 << 53) as f64
    }

    pub fn real(&mut self, range: Range<f64>) -> f64 {
        range.start + self.fraction() * (range.end - range.start)
    }

    pub fn number(&mut self, range: Range<usize>) -> usize {
        range.start + (self.fraction() * range.len() as f64) as usize
    }

    /// A number for which each order of magnitude is as likely as any other.
    pub fn magnitude(&mut self, range: Range<usize>) -> usize {
        let number = self.real((range.start as f64).ln()..(range.end as f64).ln()).exp();
        (number as usize).clamp(range.start, range.end - 1)
    }

    pub fn one_in(&mut self, times: usize) -> bool {
        self.number(0..times) == 0
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.number(0..choices.len())]
    }

    /// `amount` times a factor from the range.
    pub fn scale(&mut self, amount: usize, factors: Range<f64>) -> usize {
        (amount as f64 * self.real(factors)) as usize
    }
}
