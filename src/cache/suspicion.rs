//! Suspicion: how likely it is that idle memory will not be wanted again.

/// A sweep raises it for a page or a chunk that has lain idle since the sweep before, and reuse
/// lowers it. At `suspect_threshold` the memory goes back to its source.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Suspicion(u8);

/// The terms of one sweep.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Aging {
    pub threshold: u8,
    /// Whether only memory that is one sweep from release ages, as new memory is until its reuse.
    pub spares_reused: bool,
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

    /// Ages idle memory, and says whether it is now to be released.
    pub fn raise(&mut self, Aging { threshold, spares_reused }: Aging) -> bool {
        if !spares_reused || *self >= Self::of_new(threshold) {
            self.0 = self.0.saturating_add(1);
        }
        self.0 >= threshold
    }
}
