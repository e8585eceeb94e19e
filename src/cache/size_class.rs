//! Size classes: how a request is rounded, and which bucket it belongs to.

use crate::region::RegionId;
use crate::size::MIB;

/// Far above any device, and low enough that nothing here can overflow.
pub(crate) const MAX_REQUEST: usize = 1 << 56;

/// A request for at least one byte.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Request {
    /// The bytes that the caller asked for.
    pub bytes: usize,
    /// The smallest page that serves it: `bytes` and any guards, rounded up.
    pub size: usize,
    pub bucket: u16,
    pub region: RegionId,
}

/// Bucket 0 takes sizes up to `min_page`. Each doubling above has `per_doubling` equal steps.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SizeClasses {
    min_page: usize,
    per_doubling: usize,
    pub alignment: usize,
    /// Sizes above half of the granule are rounded up to it. The source would do so anyway, and
    /// rounding first lets requests that cost the same share a bucket.
    half_granule: usize,
    /// The bits to round away, up to that size and above it.
    masks: [usize; 2],
    /// The steps from size 1 up to `min_page`, which `request` subtracts to get a bucket.
    steps_below: usize,
}

impl SizeClasses {
    /// All arguments but `per_doubling` are powers of two.
    pub fn new(min_page: usize, per_doubling: usize, alignment: usize, granule: usize) -> Self {
        Self {
            min_page,
            per_doubling,
            alignment,
            half_granule: granule / 2,
            masks: [alignment - 1, alignment.max(granule) - 1],
            steps_below: (min_page.ilog2() as usize + 1) * per_doubling - 1,
        }
    }

    /// `bytes` is from 1 to [`MAX_REQUEST`].
    #[inline(always)]
    pub fn request(&self, bytes: usize) -> Request {
        let size = self.round(bytes.max(self.min_page));
        // Doublings above the smallest page, and steps in the last of them. The smallest page
        // itself comes out as the last step of doubling -1, which is bucket 0, with no branch.
        let (last, log) = (size - 1, (size - 1).ilog2() as usize);
        let steps = log * self.per_doubling + ((last * self.per_doubling) >> log);
        Request { bytes, size, bucket: (steps - self.steps_below) as u16, region: RegionId::REST }
    }

    #[inline(always)]
    fn round(&self, bytes: usize) -> usize {
        let mask = self.masks[usize::from(bytes > self.half_granule)];
        (bytes + mask) & !mask
    }

    /// The size of a new page that should hold `bytes`. Pages come in few sizes for each bucket,
    /// which bounds the search among idle ones.
    pub fn page_size(&self, bytes: usize) -> usize {
        let step = (bytes.next_power_of_two() / 128).clamp(1, 2 * MIB);
        self.round(bytes.next_multiple_of(step))
    }

    /// The largest rounded size that falls in `bucket`.
    pub fn top(&self, bucket: usize) -> usize {
        let Some(index) = bucket.checked_sub(1) else { return self.min_page };
        let base = self.min_page << (index / self.per_doubling);
        base + (base * (index % self.per_doubling + 1)).div_ceil(self.per_doubling)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn a_request_lies_within_its_bucket(
            bits in 0..=56_u32,
            seed: usize,
            per_doubling in 1..=64_usize,
            logs in [8..=30_u32, 8..=30, 0..=30],
        ) {
            let [min_page, alignment, granule] = logs.map(|log| 1 << log);
            let classes = SizeClasses::new(min_page, per_doubling, alignment, granule);
            let bytes = seed % (1 << bits) + 1;
            let Request { size, bucket, .. } = classes.request(bytes);
            prop_assert!(size >= bytes && size % alignment == 0);
            prop_assert!(size <= classes.top(bucket.into()));
            prop_assert!(bucket == 0 || size > classes.top(usize::from(bucket) - 1));
            prop_assert!(classes.page_size(size) >= size);
        }
    }
}
