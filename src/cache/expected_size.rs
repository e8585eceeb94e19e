//! The expected size: what a bucket's next requests will likely ask for.
//!
//! It matters mostly in a direct pool, whose pages cannot be cut or joined.

/// The moving average of a bucket's requests; zero before the first. A new page is made at least
/// this large, so that the slightly larger requests that follow can reuse it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ExpectedSize(f64);

impl ExpectedSize {
    /// The average after one more request.
    #[inline(always)]
    pub fn with(self, bytes: usize, weight: f64) -> Self {
        // Through `i64`, which converts in one instruction.
        let bytes = bytes as i64 as f64;
        if self.0.to_bits() == 0 {
            std::hint::cold_path();
            return Self(bytes);
        }
        Self(self.0 + (bytes - self.0) * weight)
    }

    pub fn bytes(self) -> usize {
        (self.0 + 0.5) as usize
    }
}
