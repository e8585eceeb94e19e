//! A range of elements that a caller asks for.

use std::ops::{Bound, Range, RangeBounds};

use crate::error::{Error, Result};

/// `range` with both its ends, if it lies within `len` elements.
pub(crate) fn checked_range(range: impl RangeBounds<usize>, len: usize) -> Result<Range<usize>> {
    // In 128 bits, so that one past the largest index does not overflow.
    let start = match range.start_bound() {
        Bound::Included(&first) => first as u128,
        Bound::Excluded(&before) => before as u128 + 1,
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&last) => last as u128 + 1,
        Bound::Excluded(&end) => end as u128,
        Bound::Unbounded => len as u128,
    };
    let narrow = |index| usize::try_from(index).unwrap_or(usize::MAX);
    let range = narrow(start)..narrow(end);
    if start <= end && end <= len as u128 {
        Ok(range)
    } else {
        Err(Error::OutOfRange { range, len })
    }
}
