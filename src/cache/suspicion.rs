//! Suspicion: how likely it is that idle memory will not be wanted again.

/// A sweep raises it for a page or a chunk that has lain idle since the sweep before, and reuse
/// lowers it. At `suspect_threshold` the memory goes back to its source.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Suspicion(u8);

/// The terms of one sweep.
#[derive(Debug)]
pub(crate) struct Aging {
    pub threshold: u8,
    /// The bytes that are yet to be spared, as the program [wants that much back](crate::policy).
    pub spared: usize,
}

impl Suspicion {
    /// New memory starts one idle sweep from release, so that a one-off request leaves soon.
    #[inline(always)]
    pub fn of_new(threshold: u8) -> Self {
        Self(threshold - 1)
    }

    #[inline(always)]
    pub fn lower(&mut self) {
        self.0 = self.0.saturating_sub(1);
    }

    /// Ages `bytes` of idle memory, and says whether they are now to be released.
    pub fn raise(&mut self, aging: &mut Aging, bytes: usize) -> bool {
        if self.0 + 1 < aging.threshold {
            self.0 += 1;
            return false;
        }
        // Pages and chunks are larger than what is live in them, so half will do.
        let is_spared = aging.spared > bytes / 2;
        aging.spared = aging.spared.saturating_sub(if is_spared { bytes } else { 0 });
        !is_spared
    }
}
