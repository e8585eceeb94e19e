//! Suspicion: how likely it is that idle memory will not be wanted again.

/// A sweep raises it for a page or a chunk that has lain idle since the sweep before, and reuse
/// lowers it. At `suspect_threshold` the memory goes back to its source.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Suspicion(u8);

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

    /// Raises it by one, and says whether the memory is now to be released.
    pub fn raise(&mut self, threshold: u8) -> bool {
        self.0 = self.0.saturating_add(1);
        self.0 >= threshold
    }
}
